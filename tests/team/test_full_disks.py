"""Jobs' results outlast full disks and limits. Each full disk is a small tmpfs."""

import os
import re
from pathlib import Path

import pytest
from commands import wait_until
from labs import FOR_EVER, Lab, full, small_disk


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The leader, "ann" and "bob", each with a home of 16 MB."""
    with Lab(tmp_path_factory.mktemp("lab"), long_poll=0.3, declined_job=0.5) as lab:
        for name in ("boss", "ann", "bob"):
            lab.enter_context(small_disk(lab.folder / name, megabytes=16))
        lab.lead("--no-work")
        lab.join("ann")
        lab.join("bob")
        yield lab


@pytest.mark.parametrize("room", [0, 1_000_000], ids=["for nothing", "for the output"])
def test_results_wait_until_the_leader_has_room(lab, jobs, tmp_path, room):
    os.mkfifo(go := tmp_path / "go")
    job = jobs.add("sh", "-c", f'echo started; cat "{go}"; head -c 3000000 /dev/urandom > model; seq 20000')
    jobs.wait_for_output(job, "started")
    with full(lab.folder / "boss", room):
        go.write_text("")
        wait_until(lambda: "until the leader can store them" in jobs.shown(job)["reason"])
    shown, output = jobs.finish(job)
    assert (shown["state"], shown["reason"]) == ("done", "") and output.split() == [
        "started",
        *map(str, range(1, 20001)),
    ]
    assert jobs.fetch(job, tmp_path, False)[0].stat().st_size == 3_000_000


def test_a_machine_with_a_full_disk_leaves_jobs_to_others_until_it_has_room(lab, jobs):
    Path("input").write_text("x" * 10_000)
    with full(lab.folder / "ann"):
        ended = [jobs.finish(job)[0] for job in [jobs.add("sleep", 0.2) for _ in range(6)]]
        assert {(job["state"], *job["machines"]) for job in ended} == {("done", "bob")}
        jobs.wait_for_output(jobs.add(*FOR_EVER), "started")
        assert "ann takes no jobs, as it cannot write" in jobs.shown(last := jobs.add("true"))["reason"]
    assert jobs.finish(last)[0]["machines"] == ["ann"]


def test_a_job_that_fills_its_disk_is_not_said_to_be_killed(jobs):
    shown, _ = jobs.finish(jobs.add("sh", "-c", "cat /dev/zero > ../scratch; exit 3"))
    assert shown["exit_code"] == 3 and "No space left" in shown["reason"]


def test_a_file_past_the_limit_stays_on_its_machine_and_the_others_arrive(jobs, tmp_path):
    Path("input").touch()
    shown, _ = jobs.finish(jobs.add("sh", "-c", "echo 42 > answer; truncate -s 21G scratch"))
    assert shown["state"] == "failed" and re.search(r"scratch \(.* GB\) would pass the limit", shown["reason"])
    assert [file.read_text() for file in jobs.fetch(shown["id"], tmp_path, False)] == ["42\n"]
    kept = Path(re.search(r"They are on \w+, in (.*)", shown["reason"])[1])
    assert sorted(file.name for file in kept.iterdir()) == ["answer", "scratch"]


def test_a_machine_that_is_restarted_keeps_the_results_that_it_could_not_send(lab, jobs, tmp_path):
    os.mkfifo(go := tmp_path / "go")
    job = jobs.add("sh", "-c", f'echo started; cat "{go}"; head -c 3000000 /dev/urandom > model', retries=3)
    jobs.wait_for_output(job, "started")
    (machine,) = jobs.shown(job)["machines"]
    with full(lab.folder / "boss", 1_000_000):
        go.write_text("")
        wait_until(lambda: "until the leader can store them" in jobs.shown(job)["reason"])
        lab.kill(machine)
    lab.join(machine)
    shown, _ = jobs.finish(job)
    assert (shown["state"], shown["attempts"]) == ("failed", 1)
    (kept,) = (lab.folder / machine / "cache").glob(shown["reason"].rpartition(" in ")[2])
    assert (kept / "model").stat().st_size == 3_000_000
