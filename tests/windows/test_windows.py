"""Windows' Python under Wine, beside Linux's. `make test-windows` runs these."""

import csv
import json
import os
import sys
import textwrap
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE

import numpy as np
import psutil
import pytest
from commands import run, started, wait_until
from labs import Lab

WINDOWS, LINUX = os.environ.get("OXTEAM_WINDOWS_PYTHON"), sys.executable
pytestmark = [pytest.mark.skipif(not WINDOWS, reason="`make test-windows` runs it"), pytest.mark.timeout(300)]

_WAITING = "import sys, time; print('started', sys.platform); time.sleep(600)"


@pytest.fixture(scope="module", autouse=True)
def wine():
    """Wine's own servers start with its first program, and would count as what that had left behind."""
    with started([WINDOWS, "-c", "print(flush=True); input()"], 30, stdin=PIPE) as first:
        first.stdout.readline()
        yield
        first.communicate("\n")


def python(which, *words, **options):
    done = run([which, *words], grace=30, stdin=DEVNULL, encoding="utf-8", errors="replace", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def script(which, folder, code, **options):
    (folder / "script.py").write_text(textwrap.dedent(code), "utf-8")
    return python(which, "script.py", cwd=folder, **options)


class Mixed(Lab):
    """The leader "boss" runs one system, and the member "ann" the other."""

    def __init__(self, folder, leaders_python):
        super().__init__(folder, link_probe=0.02)
        self.pythons = {"boss": leaders_python, "ann": LINUX if leaders_python == WINDOWS else WINDOWS}
        self.windows, self.linux = ("boss", "ann") if leaders_python == WINDOWS else ("ann", "boss")

    def start(self, name, *words, **options):
        # Through a pipe, as Windows' Python cannot take one of Linux's files for its output.
        piped = ["bash", "-c", 'shift; exec "$0" "$@" < /dev/null > >(cat) 2>&1', self.pythons[name]]
        return super().start(name, *words, prefix=piped, **options)

    def oxteam(self, name, *words, **options):
        return python(self.pythons[name], "-m", "oxteam", *words, env=self.home(name), **options)

    @contextmanager
    def only(self, name):
        """Another job holds the other machine meanwhile."""
        jobs = self.queue()
        held = [jobs.add("python", "-c", _WAITING) for _ in self.pythons]
        for job in held:
            jobs.wait_for_output(job, "started")
        held.sort(key=lambda job: jobs.shown(job)["machines"] != [name])
        assert jobs.cancel(held[0])
        try:
            yield jobs
        finally:
            jobs.cancel(held[1])

    def runner_on(self, name):
        found = (
            each
            for each in psutil.process_iter(["cmdline"], ad_value=[])
            if "oxteam.team.jobs.runner" in each.info["cmdline"]
        )
        return next(each for each in found if each.environ().get("OXTEAM_HOME") == self.home(name)["OXTEAM_HOME"])


@pytest.fixture(scope="module", params=["linux-leads", "windows-leads"])
def mixed(request, tmp_path_factory):
    with Mixed(tmp_path_factory.mktemp("mixed"), WINDOWS if "windows" in request.param else LINUX) as lab:
        lab.lead()
        lab.join("ann")
        yield lab


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def test_both_train_on_photographs(mixed, photos, tmp_path):
    recipe = ["--model", "test_resnet", "--no-pretrained", "--image-size", 64, "--batch-size", 48, "--slice-size", 4]
    mixed.oxteam("boss", "train", photos, *recipe, "--epochs", 12, "--out", tmp_path / "run")
    steps = [json.loads(line) for line in (tmp_path / "run" / "steps.jsonl").read_text().splitlines()]
    assert {name for step in steps for name, samples in step["samples"].items() if samples} == {"ann", "boss"}
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert len(mixed.oxteam("ann", "predict", tmp_path / "run", photos).splitlines()) == 61


def test_both_compute_a_kernel_and_take_each_others_paths(mixed, work):
    code = """
        import math, pathlib, sys, numpy as np, oxteam
        @oxteam.kernel
        def length(i, x):
            return math.hypot(x[i], x[i])
        x, cells = np.arange(100_000, dtype=np.float32), {}
        with oxteam.Team.connect() as team:
            call = length.over(x.shape, team, "cpu", spread=True, on_progress=lambda now: cells.update(now.cells))
            np.testing.assert_allclose(call(x), np.hypot(x, x), rtol=1e-6)
            assert len([*filter(None, cells.values())]) == 2, cells
            def step_into(path):
                __import__("time").sleep(0.5)
                return sys.platform, path / "c"
            while len({*(answers := team.map(step_into, [pathlib.Path("a/b")] * 8))}) < 2:
                pass
        assert {path for _, path in answers} == {pathlib.Path("a/b/c")}
    """
    script(mixed.pythons["boss"], work, code, env=mixed.home("boss"))


@pytest.mark.parametrize("command", [["hi.py"], ["python3", "hi.py"]], ids=" ".join)
def test_a_job_from_linux_runs_on_windows(mixed, work, command):
    (work / "hi.py").write_text("import sys; print(sys.platform, '≤'); open('made', 'w')", "utf-8")
    with mixed.only(mixed.windows) as jobs:
        shown, output = jobs.finish(jobs.add(*command))
    assert (shown["state"], output.split()) == ("done", ["win32", "≤"])
    assert jobs.fetch(shown["id"], work, False) == [work / "made"]


def test_a_job_from_windows_runs_on_linux(mixed, work):
    (work / "hi.py").write_text("import sys; print(sys.platform); open('made', 'w')")
    with mixed.only(mixed.linux):
        job = mixed.oxteam(mixed.windows, "submit", "--", "python.exe", ".\\hi.py").strip()
        assert mixed.oxteam(mixed.windows, "logs", job, "--follow").split() == ["linux"]
    mixed.oxteam(mixed.windows, "fetch", job, "--out", "back")
    assert (work / "back" / "made").exists()


@pytest.mark.parametrize(
    "names, reason",
    [
        (["A.txt", "a.txt"], "would be one file"),
        (["X/1", "x/2"], "would be one"),
        (["a:b"], "cannot hold"),
        (["aux.c"], "cannot hold"),
    ],
)
def test_names_that_windows_cannot_hold_fail_the_job(mixed, work, names, reason):
    with mixed.only(mixed.windows) as jobs:
        for name in names:
            (work / name).parent.mkdir(exist_ok=True)
            (work / name).write_text(name)
        shown, _ = jobs.finish(jobs.add("python", "-c", "pass"))
    assert shown["state"] == "failed" and reason in shown["reason"]


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_job_ends_whole_when_it_is_cancelled_or_its_runner_is_killed(mixed, work, ending):
    with mixed.only(mixed.windows) as jobs:
        jobs.wait_for_output(job := jobs.add("python", "-c", _WAITING, work.parent.name), "started win32")
        own = [
            each for each in psutil.process_iter(["cmdline"], ad_value=[]) if work.parent.name in each.info["cmdline"]
        ]
        assert len(own) == 1
        if ending == "cancelled":
            mixed.oxteam(mixed.windows, "cancel", job)
        else:
            mixed.runner_on(mixed.windows).kill()
        assert jobs.finish(job)[0]["state"] == ending
        wait_until(lambda: not own[0].is_running() or own[0].status() == psutil.STATUS_ZOMBIE)


def test_a_killed_daemon_is_started_again(mixed):
    before, home = mixed.log(mixed.windows).count("Working in"), mixed.home(mixed.windows)["OXTEAM_HOME"]
    daemons = (
        each for each in psutil.process_iter(["cmdline"], ad_value=[]) if "oxteam.team.node" in each.info["cmdline"]
    )
    next(each for each in daemons if each.environ().get("OXTEAM_HOME") == home).kill()
    wait_until(lambda: mixed.log(mixed.windows).count("Working in") > before, mixed.processes[mixed.windows])
    assert mixed.workers() == ["ann", "boss"]


def test_the_doctor_examines_both(mixed):
    found = json.loads(mixed.oxteam("boss", "doctor", "--json"))
    systems = {machine["name"]: (machine["system"], machine["devices"]["cpu"]) for machine in found["machines"]}
    assert systems == {mixed.windows: ("Windows", None), mixed.linux: ("Linux", None)}
    assert len([link for link in found["links"] if link["megabits"]]) == 2
    assert ("netsh" in found["firewall"]) == (mixed.windows == "boss")


def write_parties(folder):
    x = np.random.default_rng(0).normal(size=(400, 3))
    y = (x[:, 0] + x[:, 1] + 0.3 * x[:, 2] > 0).astype(int)
    for name, rows in (("one", slice(200)), ("two", slice(200, None))):
        with (folder / f"{name}.csv").open("w") as file:
            csv.writer(file).writerows([("a", "b", "y"), *zip(x[rows, 0], x[rows, 1], y[rows], strict=True)])


@pytest.mark.parametrize("coordinators", [LINUX, WINDOWS], ids=["linux coordinates", "windows coordinates"])
def test_a_federation_of_both(work, coordinators):
    write_parties(work)
    serve = ["serve", "one", "two", "--out", "run", "--label-column", "y", "--listen", "127.0.0.1:0"]
    with started([coordinators, "-m", "oxteam", "federate", *serve], 30, stdin=DEVNULL) as coordinator:
        joins = [
            ["-m", "oxteam", "federate", "join", coordinator.stdout.readline().split()[-2], f"{name}.csv", "--yes"]
            for name in ("one", "two")
        ]
        with started([LINUX, *joins[0]]) as first:
            python(WINDOWS, *joins[1])
            assert (
                first.communicate()
                and coordinator.communicate()
                and (first.returncode, coordinator.returncode) == (0, 0)
            )
    figures = json.loads((work / "run" / "result.json").read_text())["figures"]
    assert [each["joint"]["auc"] > 0.9 for each in figures] == [True, True]


def test_a_federation_on_one_windows_machine(work):
    write_parties(work)
    assert "auc" in python(
        WINDOWS, "-m", "oxteam", "federate", "run", "one.csv", "two.csv", "--label-column", "y", "--out", "run"
    )


def test_a_file_is_replaced_once_its_reader_has_closed_it(work):
    code = """
        import pathlib, time
        from oxteam import storage
        (path := pathlib.Path("file")).write_text("old")
        reader, waits = path.open(), []
        time.sleep = lambda seconds: waits.append(reader.close())
        storage.write_text(path, "new")
        assert waits and path.read_text() == "new"
    """
    script(WINDOWS, work, code)


def test_ctrl_c_stops_an_endless_kernel(work):
    code = """
        import signal, threading, numpy as np, oxteam
        @oxteam.kernel
        def endless(i, x):
            while x[i] > 0:
                pass
            return 0
        call = endless.over(4, backend="cpu")
        call(np.zeros(4))
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
        try:
            call(np.ones(4))
        except KeyboardInterrupt:
            print("stopped")
    """
    assert script(WINDOWS, work, code).strip() == "stopped"
