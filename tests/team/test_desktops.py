"""Members that are somebody's desktop."""

import plistlib
import shlex
import subprocess
import sys
from contextlib import ExitStack
from xml.etree import ElementTree

import psutil
import pytest
import torch.nn.functional as F
from commands import run, started, succeed
from labs import Lab
from toys import mlp
from workloads import Heavy

import oxteam
from oxteam.team.jobs import runner
from oxteam.team.node.autostart import service_file
from oxteam.team.system import idle_detection
from oxteam.team.system.limits import parse_duration, parse_size

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's priorities")


@pytest.fixture
def empty_lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.lead("--no-work")
        yield lab


def test_the_service_file_joins_again_with_its_caps_and_at_low_priority(empty_lab, tmp_path, monkeypatch):
    lab, flags = empty_lab, ["--name", "desk", "--cores", 1, "--memory", "2GB", "--service"]
    unit = succeed("join", lab.invite, *flags, env=lab.home("desk")).stdout
    assert lab.invite.read_text().strip() not in unit
    settings = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    home = dict([shlex.split(settings["Environment"])[0].split("=")])
    monkeypatch.chdir(tmp_path)
    with started(shlex.split(settings["ExecStart"]), 20, home, stdout=None, stderr=None):
        jobs = lab.queue()
        code = "import os; print(os.nice(0), len(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS'])"
        assert jobs.finish(jobs.add("python", "-c", code))[1] == "19 1 1\n"
        job = jobs.add("true", cores=2)
        assert "the most on one is 1 core, 2.0 GB" in jobs.shown(job)["reason"]
        jobs.cancel(job)


@pytest.mark.slow
def test_a_machine_steps_aside_for_its_owner_in_the_middle_of_a_training(lab, team, tmp_path, capsys):
    """The owner's use is read from a file: the other tests' load would pass for an owner's."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from oxteam.team.system.idle_detection import IdleDetector\n"
        f"IdleDetector.measure = lambda self: self.record(999 * os.path.exists({str(tmp_path / 'owner')!r}))\n"
    )
    env = {"PYTHONPATH": str(tmp_path), "OXTEAM_TIMEOUTS": "owner_check=0.05"}
    before, phases = {}, []

    def watch(run):
        nonlocal before
        working = run.result.samples.get("shy", 0) > before.get("shy", 0)
        before = dict(run.result.samples)
        if working != (len(phases) % 2 == 1):
            phases.append(working)
            (tmp_path / "owner").touch() if working else (tmp_path / "owner").unlink()
        if len(phases) == 3:
            run.stop()

    with lab.joined("shy", words=(), env=env):
        team.wait_for(3)
        settings = {"epochs": 10_000, "batch_size": 24, "slice_size": 8, "callbacks": [watch], "progress": False}
        result = oxteam.fit(mlp(), Heavy(24, 0.03), loss=F.cross_entropy, team=team, **settings)
    assert phases == [True, False, True] and sum(result.samples.values()) == 24 * len(result.losses)
    assert "shy is needed by its owner" in capsys.readouterr().err and "Stepping aside" in lab.log("shy")


def test_the_owners_programs_are_counted_and_oxteams_are_not():
    with ExitStack() as stack:
        code = "import sys; sum(range(10**7)); print(flush=True); sys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        theirs, ours = (
            stack.enter_context(subprocess.Popen([sys.executable, "-c", code, name], **pipes))
            for name in ("x", "oxteam")
        )
        theirs.stdout.readline()
        counted = {process.pid: seconds for process, seconds in idle_detection._owners_seconds().items()}
    assert counted[theirs.pid] > 0 and ours.pid not in counted


def test_stepping_aside_needs_a_lasting_load_and_coming_back_a_lasting_calm():
    watch, seen = idle_detection.IdleDetector(cores_offered=4, cores_in_all=6), []
    for cores in [6, 6, 0, 2.5, 2.5, 2.5, 2.5, 2.5, 5, 5, 5, 5, 5, 3, 0, 0, 0, 0, 0]:
        watch.record(cores)
        seen.append(watch.owner_is_active)
    assert seen == [False] * 12 + [True] * 6 + [False]


def test_service_files_keep_arguments_whole(monkeypatch):
    for name in ("OXTEAM_HOME", "OXTEAM_CACHE_GB", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    command = ["/a b/python", 'x"<%&$']
    assert plistlib.loads(service_file("darwin", command)[0].encode())["ProgramArguments"] == command
    task = ElementTree.fromstring(service_file("win32", command)[0])
    assert [part.text for part in task.find(".//{*}Exec")] == ["/a b/python", 'x\\"<%&$']
    assert 'ExecStart="/a b/python" "x\\"<%%&$$"' in service_file("linux", command)[0]


def test_service_files_keep_working_on_battery_with_their_home_and_at_full_speed(monkeypatch, tmp_path):
    monkeypatch.setenv("OXTEAM_HOME", str(home := tmp_path / "100% łan's"))
    command = [sys.executable, "-m", "oxteam", "join", "lab", "--dedicated"]
    assert plistlib.loads(service_file("darwin", command)[0].encode())["ProcessType"] == "Interactive"
    task = ElementTree.fromstring(service_file("win32", command)[0])
    assert {task.findtext(f".//{{*}}{name}") for name in ("DisallowStartIfOnBatteries", "StopIfGoingOnBatteries")} == {
        "false"
    }
    (home / "teams" / "x").mkdir(parents=True)
    (home / "teams" / "x" / "y.json").touch()
    monkeypatch.delenv("OXTEAM_HOME")
    arguments = task.findtext(".//{*}Arguments")
    assert "%" not in arguments and f"Cannot read {home}" in run([sys.executable, *shlex.split(arguments)]).stderr


def test_a_jobs_memory_counts_where_only_root_may_look_closely(monkeypatch):
    def denied(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "memory_full_info", denied)
    assert runner._own_memory(psutil.Process()) > 10**7


def test_a_child_that_waits_on_its_pipe_leaves_standard_input_free():
    code = (
        "import subprocess; from oxteam.team.system.processes import take_standard_input\n"
        "pipe = take_standard_input(); subprocess.run('cat'); print(pipe.read().upper().decode())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], input=b"mine") == b"MINE\n"


def test_sizes_and_times_as_people_write_them():
    assert [*map(parse_size, ["512M", "4 GB", "1.5gib", 10**9])] == [512e6, 4e9, 1.5 * 2**30, 1e9]
    assert [*map(parse_duration, ["90s", "1h30m", "30 min", "01:30:00", "1-00:00:01"])] == [
        90,
        5400,
        1800,
        5400,
        86_401,
    ]
    for parse, text in [(parse_size, "4"), (parse_size, "lots"), (parse_duration, "0s"), (parse_duration, "1:30")]:
        with pytest.raises(oxteam.UserError, match=f"'{text}' is not"):
            parse(text)
