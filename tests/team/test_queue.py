"""Jobs on a real team."""

import json
import os
import re
import sqlite3
import sys
import threading
import zipfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch.nn.functional as F
from commands import refusal, succeed, wait_until
from labs import Lab
from toys import mlp, points

import oxteam
from oxteam.team.jobs import working_dir
from oxteam.team.jobs.output import FIRST_BYTES, LAST_BYTES
from oxteam.team.jobs.store import JobStore

FOR_EVER = "sh", "-c", "echo started; exec tail -f /dev/null"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.lead("--no-work")
        lab.join("ann")
        lab.join("bob")
        yield lab


@pytest.fixture
def jobs(lab, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield (jobs := lab.queue())
    for job in jobs.jobs():
        if not job["ended"]:
            jobs.cancel(job["id"])


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_the_commands_as_a_user_types_them(lab, jobs):
    script = (
        "import os, sys\n"
        "print(ascii(sys.argv[3:]))\n"
        "print(sorted(os.path.join(at, name)[2:] for at, _, names in os.walk('.') for name in names))\n"
        "open('out/sum.txt', 'w').write(open(sys.argv[1]).read() + open(sys.argv[2][7:] + '/b').read())\n"
    )
    write({"job.py": script, ".gitignore": "*.log\n!kept.log\nlocal/", "a.log": "", "kept.log": "", "local/b": "2"})
    write({"sub/.gitignore": "x", "sub/x": "", "env/pyvenv.cfg": "", ".git/HEAD": "", "../far away/a": "1"})
    Path("out").mkdir()
    words, home = ["$(touch x); 'a b'", "--json", "'); DROP TABLE jobs; --", "\x1b[2J雑\udcff"], lab.home("boss")
    flags = ["--data", "../far away", "--data", "local", "--name", "\x1b]0;x\x07", "--time", "2m", "--memory", "1GB"]
    job = succeed(
        "submit", *flags, "--", sys.executable, "job.py", "../far away/a", "--from=local", *words, env=home
    ).stdout

    sent = [".gitignore", "far away/a", "job.py", "kept.log", "local/b", "sub/.gitignore"]
    assert succeed("logs", int(job), "--follow", env=home).stdout == f"{words!a}\n{sent}\n"
    shown = json.loads(succeed("jobs", "--json", env=home).stdout)[-1]
    assert (shown["id"], shown["state"], shown["command"][4:]) == (int(job), "done", words)
    assert "\\x1b]0;x" in succeed("jobs", env=home).stdout
    write({"out/sum.txt": "mine"})
    assert "would replace out/sum.txt" in refusal("fetch", int(job), env=home)
    assert succeed("fetch", int(job), "--overwrite", env=home).stdout == "out/sum.txt\n"
    assert Path("out/sum.txt").read_text() == "12"
    assert "already ended (done). There is no job 999" in refusal("cancel", int(job), 999, env=home)


def test_a_job_that_can_never_fit_says_so_and_others_pass_it(lab, jobs):
    done = succeed("submit", "--cores", 64, "--", "true", env=lab.home("boss"))
    assert "waits for 1 machine with 64 cores, and the team has none" in done.stderr
    assert jobs.finish(jobs.add("true"))[0]["state"] == "done"
    assert jobs.cancel(int(done.stdout)) and jobs.shown(int(done.stdout))["state"] == "cancelled"


def test_priority_decides_who_is_next(jobs):
    first, _ = jobs.add(*FOR_EVER), jobs.add(*FOR_EVER)
    low, high = jobs.add("true"), jobs.add("true", priority=1)
    jobs.cancel(first)
    assert jobs.finish(high)[0]["ended"] <= jobs.finish(low)[0]["started"]


def test_cancel_ends_the_whole_tree(jobs, tmp_path):
    stubborn = f"trap '' TERM; echo $$ > {tmp_path}/stubborn; echo ready; exec tail -f /dev/null"
    write({"stubborn.sh": stubborn})
    job = jobs.add("sh", "-c", "(setsid sh stubborn.sh &); echo kept > partial; exec tail -f /dev/null")
    jobs.wait_for_output(job, "ready")
    daemon = psutil.Process(int((tmp_path / "stubborn").read_text()))
    assert jobs.cancel(job) and not daemon.is_running()
    assert jobs.shown(job)["state"] == "cancelled" and jobs.fetch(job, Path(), False) == [Path("partial")]


@pytest.mark.parametrize(
    "words, choices, reason",
    [
        (["sh", "-c", "echo no such file >&2; exit 3"], {}, "exited with 3 on (ann|bob): no such file"),
        (["no-such-program"], {}, "'no-such-program' could not be started"),
        (["sh", "-c", "kill $PPID; exec tail -f /dev/null"], {}, "it was stopped on"),
        (FOR_EVER, {"seconds": 0.5}, "time limit of 0.5 s"),
        (
            ["python", "-c", "import signal; x = b'x' * 300_000_000; signal.pause()"],
            {"memory": 10**8},
            "over its 100 MB",
        ),
    ],
    ids=["exit code", "no program", "a shutdown", "time", "memory"],
)
def test_a_failure_gives_its_reason(jobs, words, choices, reason):
    shown = jobs.finish(jobs.add(*words, retries=1, **choices))[0]
    assert (shown["state"], shown["attempts"]) == ("failed", 1)
    assert re.search(reason, shown["reason"])


def test_a_flood_of_output_keeps_its_start_and_its_end(jobs):
    shown, output = jobs.finish(jobs.add("sh", "-c", "echo first; yes | head -c 100000000; echo last"))
    assert shown["state"] == "done" and output.startswith("first\n") and output.endswith("last\n")
    assert len(output) < FIRST_BYTES + 2 * LAST_BYTES and "92 MB of output were dropped" in output


def test_data_travels_once_and_whole(lab, jobs):
    Path("../large").write_bytes(content := os.urandom(9_000_000))
    pieces = lab.folder / "boss" / "leader" / "files"
    first = jobs.finish(jobs.add("cp", "large", "copy", data=[Path("../large")], nodes=1))[0]
    held = {file: file.stat().st_ino for file in pieces.iterdir() if file.stat().st_size > 10**5}
    jobs.finish(jobs.add("true", data=[Path("../large")]))
    assert held == {file: file.stat().st_ino for file in pieces.iterdir() if file.stat().st_size > 10**5}
    assert jobs.fetch(first["id"], Path("back"), False)[0].read_bytes() == content


def test_a_working_folder_past_the_limit_is_refused(jobs):
    with Path("video.mp4").open("wb") as file:
        file.truncate(working_dir.WORKING_FOLDER.size + 1)
    with pytest.raises(oxteam.UserError, match=r"over 200 MB.* video.mp4 .*\.gitignore"):
        jobs.add("true")


def test_requirements_are_installed_once(jobs):
    with zipfile.ZipFile("tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "ANSWER = 42")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    write({"needs.txt": "--no-index\n./tiny-1-py3-none-any.whl\n"})
    words = "python", "-c", "import psutil, tiny; print(tiny.ANSWER)"
    (first, installing), (second, cached) = (
        jobs.finish(jobs.add(*words, requirements=Path("needs.txt"))) for _ in "12"
    )
    assert first["machines"] == second["machines"]
    assert "Successfully installed tiny" in installing and cached == "42\n"
    assert jobs.finish(jobs.add(*words))[0]["state"] == "failed"


def test_a_training_keeps_off_the_cores_of_jobs_and_of_other_trainings(lab, jobs, capsys):
    jobs.wait_for_output(holder := jobs.add(*FOR_EVER), "started")
    order, second = [], None

    def train(name, on_step):
        with oxteam.Team.connect(lab.invite) as team:
            hooks = [lambda run: order.append(name), on_step]
            return oxteam.fit(mlp(), points(64), loss=F.cross_entropy, batch_size=32, callbacks=hooks, team=team)

    def meddle(run):
        nonlocal second
        if run.step == 1:
            assert jobs.shown(job := jobs.add("true"))["state"] == "queued" and jobs.cancel(job)
            (second := threading.Thread(target=train, args=("second", lambda run: None))).start()
            wait_until(lambda: "Every machine is busy" in capsys.readouterr().err)

    assert not train("first", meddle).samples.keys() & set(jobs.shown(holder)["machines"])
    second.join()
    assert order == ["first", "first", "second", "second"]


def test_a_submitted_training_works_on_the_machines_that_it_was_given(lab, jobs, photos):
    tiny = ["--model", "test_resnet", "--no-pretrained", "--image-size", 32, "--batch-size", 16, "--slice-size", 8]
    train = ["oxteam", "train", photos, *tiny, "--epochs", 1, "--out", "run"]
    job = int(succeed("submit", "--nodes", 2, "--data", photos, "--", *train, env=lab.home("boss")).stdout)
    shown, output = jobs.finish(job)
    assert shown["state"] == "done" and sorted(shown["machines"]) == ["ann", "bob"], output
    assert "ann" in output and "bob" in output  # as a worker, or as left out with the reason
    assert Path("run/model.safetensors") in jobs.fetch(job, Path(), False)


def test_200_jobs_each_finish_once_though_the_leader_is_killed(lab, jobs, tmp_path):
    os.mkfifo(fifo := tmp_path / "gate")
    (ran := tmp_path / "ran").touch()
    script = f'if [ $0 = 100 ]; then echo waiting; cat "{fifo}"; fi; echo $0 >> "{ran}"; echo $0'
    holders = [jobs.add(*FOR_EVER) for _ in range(2)]
    numbers = [jobs.add("sh", "-c", script, number) for number in range(200)]
    for holder in holders:
        jobs.cancel(holder)
    jobs.wait_for_output(numbers[100], "waiting")
    lab.kill("boss")
    fifo.write_text("with no leader\n")
    wait_until(lambda: "100" in ran.read_text().split())
    assert len(ran.read_text().split()) < 200

    lab.lead("--no-work")
    assert jobs.finish(numbers[100])[1] == "waiting\nwith no leader\n100\n"
    assert [jobs.finish(job)[1] for job in numbers[101:]] == [f"{number}\n" for number in range(101, 200)]
    assert {(job["state"], job["attempts"]) for job in jobs.jobs() if job["id"] in numbers} == {("done", 1)}
    assert Counter(map(int, ran.read_text().split())) == Counter(range(200))


def test_a_job_whose_machine_dies_fails_or_runs_again_if_it_asked(lab, jobs, tmp_path):
    lab.join("cy", words=("--dedicated", "--threads", 2))
    holders = [jobs.add(*FOR_EVER) for _ in range(2)]
    script = f'mkdir "{tmp_path}/$0" || exit 0; echo $$ > "{tmp_path}/$0/pid"; echo started; exec tail -f /dev/null'
    plain, retried = (jobs.add("sh", "-c", script, retries, retries=retries) for retries in (0, 1))
    for job in (plain, retried):
        jobs.wait_for_output(job, "started")
    orphans = [psutil.Process(int(file.read_text())) for file in tmp_path.glob("*/pid")]
    lab.kill("cy")
    assert not psutil.wait_procs(orphans, 20)[1]
    jobs.cancel(holders[0])
    assert "cy was lost" in (shown := jobs.finish(plain)[0])["reason"] and shown["state"] == "failed"
    assert ((shown := jobs.finish(retried)[0])["state"], shown["attempts"]) == ("done", 2)


def test_a_queue_from_a_newer_release_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "queue.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(oxteam.UserError, match="format version 2"):
        JobStore(tmp_path)
