"""What the leader keeps on disk."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

import oxteam
from oxteam.team.jobs.records import JobPart, JobRecord, JobSpec, JobState, Resources
from oxteam.team.jobs.store import JobStore
from oxteam.team.transfer.blob_store import BlobStore, digest_of


def test_a_job_is_stored_under_the_keys_of_its_format(tmp_path):
    part = JobPart("ann", "agent", Resources(2), rendezvous=["127.0.0.1", 1])
    job = JobRecord(1, JobSpec(["true"], []), 0.0, JobState.running, parts=[part], next_state=JobState.failed)
    with closing(JobStore(tmp_path)) as store:
        store.save(job)
        assert store.job(1) == job
    with closing(sqlite3.connect(tmp_path / "queue.sqlite")) as database:
        stored = json.loads(database.execute("SELECT record FROM jobs").fetchone()[0])
    assert (
        " ".join(stored)
        == "id spec submitted state attempt parts verdict reason exit_code started ended cancelled_by checkpoint"
    )
    of_version_1 = "command files ask launch requirements priority retries name submitter"
    assert " ".join(stored["spec"]) == f"{of_version_1} owner array_index after"
    assert " ".join(stored["parts"][0]) == "machine agent room runs meeting exit_code written"


def test_a_queue_from_a_newer_release_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "queue.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(oxteam.UserError, match="format version 3"):
        JobStore(tmp_path)


def test_a_damaged_blob_counts_as_missing_so_that_it_is_sent_again(tmp_path):
    store, digest = BlobStore(tmp_path), digest_of(b"whole")
    store.put(digest, b"whole")
    assert store.get(digest) == b"whole"
    (tmp_path / digest).write_bytes(b"torn")
    assert store.get(digest) is None and not store.touch(digest)


def test_only_blobs_that_are_neither_needed_nor_lately_used_are_deleted(tmp_path):
    store, digests = BlobStore(tmp_path), {name: digest_of(name) for name in (b"needed", b"used", b"old")}
    for content, digest in digests.items():
        store.put(digest, content)
        os.utime(tmp_path / digest, (0, 0))
    assert store.touch(digests[b"used"])
    store.delete_unused(3600, keep={digests[b"needed"]})
    assert {file.read_bytes() for file in tmp_path.iterdir()} == {b"needed", b"used"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:-4096] + bytes(4096),
        lambda whole: whole.replace(b'"spec"', bytes(6), 1),
    ],
    ids=["emptied", "cut short", "a zeroed page", "a spoilt record"],
)
def test_a_damaged_queue_is_named_and_left_as_it_is(tmp_path, damage):
    with closing(JobStore(tmp_path)) as store:
        for number in range(1, 60):
            store.save(JobRecord(number, JobSpec(["true"], []), 0.0, JobState.done))
    (file := tmp_path / "queue.sqlite").write_bytes(damaged := damage(file.read_bytes()))
    with pytest.raises(oxteam.UserError, match=r"queue\.sqlite: it is damaged.*move it away"):
        JobStore(tmp_path)
    assert file.read_bytes() == damaged
    file.unlink()
    with closing(JobStore(tmp_path)) as store:
        assert store.next_id() == 1


def test_a_gap_in_a_jobs_output_is_marked_and_a_repeat_is_not(tmp_path):
    with closing(JobStore(tmp_path)) as store:
        for start, text in [(0, b"ab"), (0, b"ab"), (2, b"c"), (10, b"d"), (10, b"d"), (11, b"e")]:
            store.add_output(1, 1, 0, start, text)
        before, gap, after = store.output(1, 0)[1].splitlines()
    assert (before, after) == (b"abc", b"de") and b"7 bytes of output are missing" in gap
