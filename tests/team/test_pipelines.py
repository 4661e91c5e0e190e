"""Arrays of jobs, jobs that follow others, and fetching from a job that still runs."""

import getpass
import json
import os
from pathlib import Path

import pytest
from labs import FOR_EVER

import oxteam
from oxteam.team.jobs import working_dir


@pytest.fixture
def typed(lab, jobs):
    return lambda *words: lab.invoke("boss", *words).strip()


def test_an_array_feeds_a_chain_of_jobs(typed, jobs):
    script = "echo $OXTEAM_ARRAY_INDEX > own-$OXTEAM_ARRAY_INDEX; echo $OXTEAM_ARRAY_INDEX > shared; echo 0 > same"
    array = typed("submit", "--array", "0,4-8:4", "--", "sh", "-c", script)
    first, last = map(int, array.split("-"))
    second = typed("submit", "--after", array, "--", "sh", "-c", "cat own-* job-*/shared > joined; echo 1 > same")
    third = typed("submit", "--after", second, "--", "cat", "joined", "same", "own-8")
    assert sorted(jobs.finish(int(third))[1].split()) == [*"00144888"] and last == first + 2
    fetched = typed("fetch", array, "--out", "back").split()
    apart = [f"job-{job}/shared" for job in range(first, last + 1)]
    assert sorted(fetched) == [f"back/{name}" for name in (*sorted(apart), "own-0", "own-4", "own-8", "same")]
    assert Path(f"back/job-{last}/shared").read_text() == "8\n"


def test_what_follows_a_cancelled_job_never_runs_and_all_say_why(typed, jobs):
    array = typed("submit", "--array", "1-3", "--", *FOR_EVER)
    first = int(array.partition("-")[0])
    later = jobs.add("true", after=[first])
    last = jobs.add("true", after=[later])
    assert jobs.shown(later)["reason"] == f"waits for job {first} to end"
    assert typed("cancel", array).count("is cancelled") == 3
    shown = json.loads(typed("jobs", "--json", array, last))
    assert [(job["state"], job["array_index"]) for job in shown] == [("cancelled", index) for index in (1, 2, 3, None)]
    assert (shown[0]["owner"], shown[0]["cancelled_by"]) == (getpass.getuser(), f"{getpass.getuser()} on boss")
    assert (shown[2]["attempts"], shown[3]["attempts"]) == (0, 0) and f"job {first}, which" in shown[3]["reason"]
    assert f"{first}: sh -c '{FOR_EVER[2]}'" in typed("jobs", first)
    with pytest.raises(oxteam.UserError, match="nothing can run after it"):
        jobs.add("true", after=[first])


@pytest.mark.parametrize("array", ["", "5-1", "x", "1-", "1-9:0", "0-10000", "-1"])
def test_a_bad_array_queues_nothing(typed, jobs, array):
    before = len(jobs.jobs())
    with pytest.raises(oxteam.UserError, match=r"is not a number|the limit"):
        typed("submit", f"--array={array}", "--", "true")
    assert len(jobs.jobs()) == before


def test_a_running_job_gives_what_it_has_written_so_far(jobs, tmp_path):
    os.mkfifo(go := tmp_path / "go")
    job = jobs.add("sh", "-c", f'echo 1 > log; echo started; cat "{go}"; echo 2 >> log')
    jobs.wait_for_output(job, "started")
    assert [file.read_text() for file in jobs.fetch(job, tmp_path, False)] == ["1\n"]
    go.write_text("")
    jobs.finish(job)
    assert [file.read_text() for file in jobs.fetch(job, tmp_path, True)] == ["1\n2\n"]


def test_runs_are_left_out_only_of_a_folder_that_is_too_large_and_unless_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("job.py", "runs/a/steps.jsonl", "runs/b/steps.jsonl"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()

    def sent(*command):
        return sorted(working_dir.pack(tmp_path, [], ["python", *command])[0].files)

    assert len(sent()) == 3
    os.truncate("runs/a/steps.jsonl", 2 * working_dir.WORKING_FOLDER.size)
    assert sent() == ["job.py"] and "runs/b is not sent" in capsys.readouterr().err
    assert sent("--model=runs/a") == ["job.py", "runs/a/steps.jsonl"]
