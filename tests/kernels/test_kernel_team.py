"""Kernels across real workers, which come and go."""

import asyncio
import os
import signal
import time

import namespaces
import numpy as np
import psutil
import pytest
from commands import wait_until
from kernel_tools import churn, churned, example, needs_webgpu
from labs import Lab

import oxteam
from oxteam import UserError, kernel
from oxteam.kernels.distributed import devices, lineage
from oxteam.team.team import one_worker_of

SEEDS = np.arange(301) * 7


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.lead("--no-work")
        lab.join("ann")
        lab.join("bob")
        yield lab


@pytest.fixture(scope="module")
def team(lab):
    """Shared, so that its executors start once."""
    with oxteam.Team.connect(lab.invite) as team:
        yield team


@pytest.fixture
def own_team(lab, team):
    """For a test that needs a team with no executors yet, or that harms them."""
    if pool := devices.registry_of(team).pool:
        wait_until(lambda: not pool.is_leased)
    with oxteam.Team.connect(lab.invite) as team:
        yield team


def executor_of(team, name):
    pool = devices.registry_of(team).pool
    return psutil.Process(next(executor for executor in pool._entries if executor.name == name).started.result()[0])


def by_numpy(heat, steps):
    for _ in range(steps):
        around = sum(np.roll(heat, by, axis) for axis in range(3) for by in (1, -1))
        heat, inside = heat.copy(), (slice(1, -1),) * 3
        heat[inside] += 0.1 * (around - 6 * heat)[inside]
    return heat


def test_every_worker_takes_part_and_is_reported(team):
    joined, reports = [], []
    launch = churn.over((301, 37), team, spread=True, workers=2, on_join=joined.append, on_progress=reports.append)
    np.testing.assert_array_equal(launch(SEEDS, 3000), churned(SEEDS, 37, 3000))
    assert sorted(joined) == sorted(reports[-1].cells) == ["ann", "bob"]
    done = [report.done for report in reports]
    assert done == sorted(set(done)) and done[-1] == reports[-1].total == 301 * 37
    assert not any("torch" in mapped.path for mapped in executor_of(team, "ann").memory_maps())

    async def together():
        return await asyncio.gather(*(launch.run_async(SEEDS, turns) for turns in (100, 200, 300)))

    for turns, found in zip((100, 200, 300), asyncio.run(together()), strict=True):
        np.testing.assert_array_equal(found, churned(SEEDS, 37, turns))
    with pytest.raises(IndexError, match="index 300 is out of range for axis 0 of seeds"):
        launch(SEEDS[:300], 1)
    with pytest.raises(UserError, match="2 workers can compute this kernel, not 3"):
        churn.over((1, 1), team, workers=3, timeout=0.1)(SEEDS, 1)


def test_a_sum_and_a_histogram_do_not_depend_on_who_helped(team):
    @kernel
    def weighted(at, scales):
        return oxteam.random.integers(1, *at, high=9), oxteam.random.normal(1, *at) * scales[at[0]]

    for options in {"reduce": "sum"}, {"reduce": "max"}, {"bins": 9}:
        reports = []
        shared = weighted.over((301, 3001), team, "cpu", spread=True, workers=2, on_progress=reports.append, **options)
        np.testing.assert_array_equal(shared(SEEDS), weighted.over((301, 3001), backend="cpu", **options)(SEEDS))
        assert sorted(reports[-1].cells) == ["ann", "bob"]
        with pytest.raises(IndexError, match=r"at the cell \(300, "):
            shared(SEEDS[:300])


def test_small_work_stays_local(own_team, monkeypatch):
    # On a busy machine, the time that this thread waits for a core would make any tile look long.
    monkeypatch.setattr("oxteam.kernels.cpu.engine.perf_counter", time.thread_time)
    reports = []
    kernel(lambda at, a: a[at] + 1).over(301, own_team, on_progress=reports.append)(SEEDS)
    assert list(reports[-1].cells) == ["this machine"] and devices.registry_of(own_team).pool is None


def test_large_work_goes_to_the_team(team):
    def until_shared(report):
        if {"ann", "bob"} <= set(report.cells):
            raise StopIteration

    with pytest.raises(StopIteration):  # which is an hour before the end
        churn.over((10**6, 32), team, on_progress=until_shared)(np.arange(10**6), 10**5)


def test_a_machine_joins_mid_run(lab, team):
    def watch(report):
        if "cy" not in lab.processes:
            lab.join("cy")
        if "cy" in report.cells:
            raise StopIteration

    with pytest.raises(StopIteration):
        churn.over((10**6, 32), team, spread=True, on_progress=watch)(np.arange(10**6), 10**5)
    lab.kill("cy")
    wait_until(lambda: "cy" not in team.workers)


def test_a_long_lineage_is_truncated_and_a_result_can_go_to_another_team(team, monkeypatch):
    step = example("heat").diffuse.over((20, 20, 20), team, keep=True, spread=True)
    remote = step(start := np.random.default_rng(0).random((20, 20, 20)))
    monkeypatch.setattr(lineage, "_MOST_SECONDS", 0)
    remote = step(remote)
    assert remote._array.lineage is None
    monkeypatch.undo()
    found = example("heat").diffuse.over(remote.shape, backend="python")(step(remote))
    np.testing.assert_allclose(found, by_numpy(start, 4), rtol=1e-12)


@needs_webgpu
def test_workers_gpus_compute_on_request(team):
    reports = []
    found = churn.over((301, 37), team, "webgpu", spread=True, on_progress=reports.append)(SEEDS, 100)
    np.testing.assert_array_equal(found, churned(SEEDS, 37, 100))
    assert sorted(reports[-1].cells) == ["ann (GPU)", "bob (GPU)"]


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_the_tiles_of_a_lost_or_late_worker_are_redone(own_team, signal_number):
    signalled = []

    def send_signal(report):
        if "bob" in report.cells and not signalled:
            signalled.append(executor_of(own_team, "bob"))
            signalled[0].send_signal(signal_number)

    found = churn.over((301, 37), own_team, spread=True, on_progress=send_signal)(SEEDS, 20_000)
    np.testing.assert_array_equal(found, churned(SEEDS, 37, 20_000))
    assert signalled


@pytest.mark.slow
def test_a_kept_stencil_survives_losing_one_worker_and_then_the_team(own_team):
    start = np.random.default_rng(0).random((41, 41, 41))
    step, heat = example("heat").diffuse.over(start.shape, own_team, keep=True, spread=True), start.copy()
    first = step(heat)
    heat[:], heat = 0, first  # the user's array is theirs again
    for turn in range(1, 30):
        heat = step(heat)
        assert not heat._array.held_by(None)
        if turn == 15:
            executor_of(own_team, "bob").kill()
    np.testing.assert_allclose(heat.numpy(), by_numpy(start, 30), rtol=1e-12)
    later = step(step(heat))
    own_team.close()
    np.testing.assert_allclose(later, by_numpy(start, 32), rtol=1e-12)
    np.testing.assert_allclose(first, by_numpy(start, 1), rtol=1e-12)


def test_a_local_team_and_a_leader_that_works(team_of):
    reports, expected = [], churned(SEEDS, 37, 100)
    with one_worker_of(team_of(2), "") as team:  # so that its executors end with this test
        found = churn.over((301, 37), team, spread=True, on_progress=reports.append)(SEEDS, 100)
    assert (found == expected).all() and sorted(reports[-1].cells) == ["worker-1", "worker-2"]
    with oxteam.Team.lead(host="127.0.0.1", port=0, name="solo", threads=1) as team:
        found = churn.over((301, 37), team, workers=1, on_progress=reports.append)(SEEDS, 100)
        assert (found == expected).all() and list(reports[-1].cells) == ["solo"]
        assert not devices.registry_of(team).pool._entries
    with one_worker_of(team_of(2), "") as team:
        launch = churn.over((301, 37), team, spread=True)
    assert (launch(SEEDS, 100) == expected).all() and team not in devices._registries


@pytest.mark.slow
def test_only_the_rows_that_are_read_travel_and_only_once(tmp_path):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.Switch() as switch, Lab(tmp_path, switch.plug_in_this_process()) as lab:
        lab.lead("--no-work")
        machines = {name: switch.add_machine(name) for name in "ab"}
        for name, machine in machines.items():
            lab.join(name, prefix=machine.prefix)

        def moved(work):
            """Megabytes that the driver sent and received."""
            counters = [psutil.net_io_counters(pernic=True)[f"ox{os.getpid()}"]]
            result = work()
            counters.append(psutil.net_io_counters(pernic=True, nowrap=False)[f"ox{os.getpid()}"])
            return result, *((after - before) / 1e6 for before, after, _ in zip(*counters, range(2), strict=False))

        a, b = np.random.default_rng(0).random((2, 1000, 1000), np.float32)
        with oxteam.Team.connect(lab.invite) as team:
            product = example("matmul").matmul.over((1000, 1000), team, spread=True)
            c, sent, received = moved(lambda: product(a, b))
            np.testing.assert_allclose(c, a @ b, rtol=1e-4)
            assert 12 < sent < 15 and 4 < received < 6  # b twice, and a once

            double = kernel(lambda at, x: 2 * x[at]).over((1000, 1000), team, spread=True, keep=True)
            remote, sent, received = moved(lambda: double(double(double(b))))
            assert sent < 1 and received < 1
            np.testing.assert_array_equal(remote, 8 * b)
        with oxteam.Team.connect(lab.invite) as team:  # new executors, which find b in their machines' caches
            _, sent, _ = moved(lambda: example("matmul").matmul.over((1000, 1000), team, spread=True)(b, b))
            assert sent < 1
