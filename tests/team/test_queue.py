"""Jobs on a real team."""

import json
import os
import re
import sys
import zipfile
from collections import Counter
from pathlib import Path

import psutil
import pytest
from commands import refusal, succeed, wait_until
from labs import FOR_EVER, Lab

import oxteam
from oxteam.team.jobs import working_dir
from oxteam.team.jobs.output import FIRST_BYTES, LAST_BYTES


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Not the shared one: jobs must run on while this leader is killed, and nothing here imports torch."""
    with Lab(tmp_path_factory.mktemp("lab"), job_stop=2, machine_silence=10) as lab:
        lab.lead("--no-work")
        lab.join("ann")
        lab.join("bob")
        yield lab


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
    shown = json.loads(lab.invoke("boss", "jobs", "--json"))[-1]
    assert (shown["id"], shown["state"], shown["command"][4:]) == (int(job), "done", words)
    assert "\\x1b]0;x" in lab.invoke("boss", "jobs")
    write({"out/sum.txt": "mine"})
    assert "would replace out/sum.txt" in refusal("fetch", int(job), env=home)
    assert lab.invoke("boss", "fetch", int(job), "--overwrite") == "out/sum.txt\n"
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


@pytest.mark.parametrize("total", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_jobs_each_finish_once_though_the_leader_is_killed(lab, jobs, tmp_path, total):
    middle = total // 2
    os.mkfifo(fifo := tmp_path / "fifo")
    (ran := tmp_path / "ran").touch()
    script = f'if [ $0 = {middle} ]; then echo waiting; cat "{fifo}"; fi; echo $0 >> "{ran}"; echo $0'
    holders = [jobs.add(*FOR_EVER) for _ in range(2)]
    numbers = [jobs.add("sh", "-c", script, number) for number in range(total)]
    for holder in holders[: 1 if total < 100 else 2]:  # a second machine could empty a short queue before the kill
        jobs.cancel(holder)
    jobs.wait_for_output(numbers[middle], "waiting")
    lab.kill("boss")
    fifo.write_text("with no leader\n")
    wait_until(lambda: str(middle) in ran.read_text().split())
    assert len(ran.read_text().split()) < total

    lab.lead("--no-work")
    assert jobs.finish(numbers[middle])[1] == f"waiting\nwith no leader\n{middle}\n"
    assert [jobs.finish(job)[1] for job in numbers[middle + 1 :]] == [f"{n}\n" for n in range(middle + 1, total)]
    assert {(job["state"], job["attempts"]) for job in jobs.jobs() if job["id"] in numbers} == {("done", 1)}
    assert Counter(map(int, ran.read_text().split())) == Counter(range(total))


@pytest.mark.slow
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
