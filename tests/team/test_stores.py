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


def test_a_job_is_stored_under_the_keys_of_format_version_1(tmp_path):
    part = JobPart("ann", "agent", Resources(2), rendezvous=["127.0.0.1", 1])
    job = JobRecord(1, JobSpec(["true"], []), 0.0, JobState.running, parts=[part], next_state=JobState.failed)
    with closing(JobStore(tmp_path)) as store:
        store.save(job)
        assert store.job(1) == job
    with closing(sqlite3.connect(tmp_path / "queue.sqlite")) as database:
        stored = json.loads(database.execute("SELECT record FROM jobs").fetchone()[0])
    assert " ".join(stored) == "id spec submitted state attempt parts verdict reason exit_code started ended"
    assert " ".join(stored["spec"]) == "command files ask launch requirements priority retries name submitter"
    assert " ".join(stored["parts"][0]) == "machine agent room runs meeting exit_code written"


def test_a_queue_from_a_newer_release_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "queue.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(oxteam.UserError, match="format version 2"):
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
