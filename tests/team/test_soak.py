"""Three hundred jobs, while any machine is killed, restarted, or has its disk filled."""

import hashlib
import random
import re
from pathlib import Path

import pytest
from commands import wait_until
from labs import Lab, full, small_disk

JOBS, MEMBERS = 300, ("ann", "bob")
# It notes each of its starts and ends where no fault reaches, and its result names the start that made it.
SCRIPT = """
set -e
echo start $$ >> "$0/$OXTEAM_ARRAY_INDEX"
seq 300 | sed "s/^/$$ /"
yes "$OXTEAM_ARRAY_INDEX $$" | head -n 2000 > result-$OXTEAM_ARRAY_INDEX
sha256sum result-$OXTEAM_ARRAY_INDEX > sum-$OXTEAM_ARRAY_INDEX
echo end $$ >> "$0/$OXTEAM_ARRAY_INDEX"
"""


def disturb(lab, jobs, draws):
    """One fault after every few jobs. Returns the faults."""

    def ended():
        return sum(bool(job["ended"]) for job in jobs.jobs())

    faults = []
    while (before := ended()) < JOBS - 30:
        if len(faults) % 6 == 0:
            kinds = draws.sample([(kind, name) for kind in ("kill", "fill") for name in ("boss", *MEMBERS)], 6)
        faults.append(kind_and_name := kinds[len(faults) % 6])
        match kind_and_name:
            case "kill", "boss":
                lab.kill("boss")
                lab.lead("--no-work")
            case "kill", name:
                lab.kill(name)
                lab.join(name, words=("--dedicated", "--threads", 2))
            case "fill", "boss":
                with full(lab.folder / "boss", but=draws.choice([0, 50_000])):
                    wait_until(lambda: ended() > before + 12 or any("can store" in j["reason"] for j in jobs.jobs()))
            case "fill", name:
                with full(lab.folder / name, but=draws.choice([0, 30_000])):
                    wait_until(lambda: ended() > before + 6)
        goal = min(JOBS, ended() + draws.randint(4, 16))
        wait_until(lambda: ended() >= goal)  # noqa: B023
    return faults


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_each_result_arrives_once_and_whole_or_the_job_says_why(tmp_path, monkeypatch):
    for name in ("work", "truth"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with Lab(tmp_path, long_poll=0.5, declined_job=0.5, retry=0.3) as lab:
        for name in ("boss", *MEMBERS):
            lab.enter_context(small_disk(tmp_path / name, megabytes=64))
        lab.lead("--no-work")
        for name in MEMBERS:
            lab.join(name, words=("--dedicated", "--threads", 2))
        for array, retries in (("1-150", 0), ("151-300", 9)):
            lab.invoke(
                "boss", "submit", "--array", array, "--retries", retries, "--", "sh", "-c", SCRIPT, tmp_path / "truth"
            )
        jobs = lab.queue()
        assert len(set(disturb(lab, jobs, random.Random(0)))) == 6

        failures = []
        for number in range(1, JOBS + 1):
            job, output = jobs.finish(number)
            log = tmp_path / "truth" / str(number)
            starts, ends = (
                re.findall(rf"{word} (\d+)", log.read_text()) if log.exists() else [] for word in ("start", "end")
            )
            assert len(starts) <= 1 or number > 150
            if job["state"] == "done":
                result, checksum = (Path(f"{name}-{number}") for name in ("result", "sum"))
                assert sorted(jobs.fetch(number, Path(), False)) == [result, checksum]
                assert result.read_text() == f"{number} {ends[-1]}\n" * 2000
                assert checksum.read_text().split()[0] == hashlib.sha256(result.read_bytes()).hexdigest()
                assert re.findall(rf"(?m)^{ends[-1]} (\d+)$", output) == [str(line) for line in range(1, 301)]
                continue
            failures.append(reason := job["reason"])
            (machine,) = job["machines"]
            if "before it had sent its files" in reason:
                assert job["exit_code"] or [*(tmp_path / machine).glob(f"cache/unsent/job-{number}-*")]
            elif "was lost" in reason:
                assert number <= 150 and f"{machine} was lost" in reason
            else:
                assert "No space left" in reason + output and starts and not ends, (job, output)
        print(f"{JOBS - len(failures)} done;", *failures, sep="\n")
        assert len(failures) < 60
