"""`team.client()`: Dask's own collections and joblib, on a team's machines."""

import ctypes
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import dask.dataframe as dd
import distributed
import joblib
import namespaces
import numpy as np
import pandas as pd
import psutil
import pytest
from commands import wait_until
from labs import FOR_EVER, Lab
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import oxteam
from oxteam.team.system.idle_detection import IdleDetector
from oxteam.timeouts import TIMEOUTS


def names(client):
    return sorted(worker["name"] for worker in client.scheduler_info(n_workers=-1)["workers"].values())


def test_a_local_team_runs_arrays_and_the_users_own_modules(tmp_path, monkeypatch):
    (tmp_path / "my_formula.py").write_text("def triple(x):\n    return 3 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    from my_formula import triple

    with oxteam.Team.local(2, threads=1) as team:
        client = team.client()
        assert isinstance(client, distributed.Client) and client.scheduler.address.startswith("tls://127.0.0.1:")
        assert da.arange(1000, chunks=100).map_blocks(triple).sum().compute() == 3 * 499_500
        pids = [*client.run(os.getpid).values()]
        with pytest.raises(ZeroDivisionError):
            client.submit(divmod, 1, 0).result()
    assert client.status == "closed" and len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    del sys.modules["my_formula"]


def test_tasks_hold_cores_through_the_queue_and_only_while_they_run(team, jobs):
    with team.client() as client:
        assert names(client) == ["ann/1", "boss/1"]
        kept = client.scatter(np.arange(5), workers="ann/1")
        holders = [jobs.add(*FOR_EVER) for _ in range(2)]
        for holder in holders:
            jobs.wait_for_output(holder, "started")
        total = client.submit(np.sum, kept)
        with pytest.raises(TimeoutError):
            total.result(timeout=1)
        jobs.cancel(next(job for job in holders if jobs.shown(job)["machines"] == ["boss"]))
        assert total.result() == 10
        wait_until(lambda: names(client) == ["boss/1"])

        go = distributed.Event()
        waiting = client.submit(lambda: go.wait())
        wait_until(lambda: any(client.processing().values()))
        assert jobs.shown(last := jobs.add("true"))["state"] == "queued"
        go.set()
        assert waiting.result() and jobs.finish(last)[0]["state"] == "done"


def test_a_task_that_holds_the_gil_runs_once_and_evicts_nobody(team, tmp_path, monkeypatch):
    monkeypatch.setattr(TIMEOUTS, "executor_silence", 2)

    def hold(log):
        with log.open("a") as file:
            file.write("ran\n")
        ctypes.PyDLL(None).sleep(5)
        return os.getpid()

    with team.client() as client:
        before = client.run(os.getpid)
        assert client.submit(hold, tmp_path / "log").result() in before.values()
        assert client.run(os.getpid) == before and (tmp_path / "log").read_text() == "ran\n"


@pytest.mark.slow
def test_a_desktop_hands_its_data_over_when_its_owner_returns(tmp_path):
    owner = tmp_path / "owner"
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, {IdleDetector.__module__} as m\n"
        f"m.IdleDetector.measure = lambda self: setattr(self, 'owner_is_active', os.path.exists({str(owner)!r}))\n"
    )
    with Lab(tmp_path, owner_check=0.1, long_poll=0.3) as lab:
        lab.lead()
        lab.join("desk", words=(), env={"PYTHONPATH": str(tmp_path)})
        with oxteam.Team.connect(lab.invite) as team, team.client() as client:
            kept, go = client.scatter(np.arange(5), workers="desk/1"), distributed.Event()
            waiting = [client.submit(lambda: go.wait(), pure=False) for _ in range(2)]
            owner.touch()
            wait_until(lambda: names(client) == ["boss/1"])
            go.set()
            assert client.gather(waiting) == [True, True] and kept.result().sum() == 10


def killing_once(flag, lab):
    """An identity function that kills the whole machine "b" when it is first called there."""
    home, group = lab.home("b")["OXTEAM_HOME"], lab.processes["b"].pid

    def identity(value):
        if os.environ.get("OXTEAM_HOME") == home and not flag.exists():
            flag.touch()
            os.killpg(group, signal.SIGKILL)
        return value

    return identity


@pytest.mark.slow
@pytest.mark.parametrize("closed", [False, True], ids=["open", "firewalls"])
def test_a_search_and_a_sum_equal_one_machines_though_a_machine_is_killed(tmp_path, closed):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    x, y = load_digits(return_X_y=True)
    grid = {"C": [0.1, 1, 10], "gamma": [1e-4, 1e-3]}
    draws = np.random.default_rng(0)
    table = pd.DataFrame({"plot": draws.integers(9, size=200_000), "weeds": draws.integers(50, size=200_000)})
    with namespaces.Switch() as switch, ThreadPoolExecutor() as meanwhile:
        alone = meanwhile.submit(GridSearchCV(SVC(), grid).fit, x, y)
        switch.plug_in_this_process()
        machines = {name: switch.add_machine(name) for name in ("boss", "b")}
        with Lab(tmp_path, machines["boss"].address) as lab:
            if closed:
                machines["boss"].drop_inbound(but=lab.port)
                machines["b"].drop_inbound()
            lab.lead(prefix=machines["boss"].prefix)
            with oxteam.Team.connect(lab.invite) as team:
                lab.join("b", prefix=machines["b"].prefix)
                team.wait_for(2)
                kill = killing_once(flag := tmp_path / "in the search", lab)
                with team.client(), joblib.parallel_config(backend="dask"):
                    search = GridSearchCV(SVC(), grid, scoring=lambda model, x, y: kill(model.score(x, y))).fit(x, y)
                assert flag.exists()

                wait_until(lambda: team.workers == ["boss"])
                lab.join("b", prefix=machines["b"].prefix)
                team.wait_for(2)
                kill = killing_once(flag := tmp_path / "in the sum", lab)
                with team.client():
                    parts = dd.from_pandas(table, npartitions=16).map_partitions(kill, meta=table[:0])
                    sums = parts.groupby("plot").weeds.sum().compute()
                assert flag.exists()
    assert np.array_equal(search.cv_results_["mean_test_score"], alone.result().cv_results_["mean_test_score"])
    pd.testing.assert_series_equal(sums.sort_index(), table.groupby("plot").weeds.sum())
