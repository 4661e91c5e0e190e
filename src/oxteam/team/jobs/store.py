"""The queue on the leader's disk: jobs and their output, in SQLite."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.team.jobs.records import JobRecord

QUEUE_VERSION = 2  # its records have more fields than those of version 1, which get their defaults
_TABLES = f"""
BEGIN;
CREATE TABLE jobs (id INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT, record TEXT);
CREATE TABLE output (id INTEGER PRIMARY KEY, job INTEGER, attempt INTEGER, node INTEGER, start INTEGER, text BLOB,
                     UNIQUE (job, attempt, node, start));
PRAGMA user_version = {QUEUE_VERSION};
COMMIT;
"""
_OUTPUT_AT_ONCE = 2 << 20
# Fields that the format stores under other keys.
_KEY_OF = {"request": "ask", "resources": "room", "rendezvous": "meeting", "next_state": "verdict"}
_FIELD_OF = {key: name for name, key in _KEY_OF.items()}


class JobStore:
    """A job is on disk when `save` returns. Output is not waited for, so a power cut may leave a marked gap."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "queue.sqlite"
        if not self._path.exists():
            self._create()
        with ExitStack() as unless_sound:
            try:
                if not self._path.stat().st_size:  # SQLite would take it for a new one
                    raise ValueError("it is empty")
                self._database = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
                unless_sound.callback(self.close)
                self._run("PRAGMA locking_mode = EXCLUSIVE")  # the log then needs no shared memory, as on NFS
                storage.check_version(self._path, version := self._run("PRAGMA user_version")[0][0], QUEUE_VERSION)
                self._run("PRAGMA journal_mode = WAL")
                if (verdict := self._run("PRAGMA quick_check(1)")[0][0]) != "ok":
                    raise ValueError(verdict.splitlines()[-1])
                self._jobs("true")  # SQLite checks its pages' structure, and not what they hold
                if version < QUEUE_VERSION:
                    self._run(f"PRAGMA user_version = {QUEUE_VERSION}")
            except (OSError, sqlite3.Error, ValueError, KeyError, TypeError) as error:
                cure = "Or move it away, to start with an empty queue; the team and its members stay."
                raise UserError(f"{storage.damaged(self._path, error)} {cure}") from error
            unless_sound.pop_all()

    def _create(self) -> None:
        with storage.replacing(self._path, private=True) as draft, closing(sqlite3.connect(draft)) as database:
            Path(f"{self._path}-wal").unlink(missing_ok=True)  # the log of one that was moved away
            try:
                database.executescript(_TABLES)
            except sqlite3.Error as error:
                raise OSError(str(error)) from error

    def close(self) -> None:
        self._database.close()

    def next_id(self) -> int:
        return int(self._run("SELECT coalesce(max(id), 0) + 1 FROM jobs")[0][0])

    def save(self, *jobs: JobRecord) -> None:
        """All or none."""
        with self._writing(synchronous="FULL"), self._database:
            self._run("BEGIN")
            for job in jobs:
                record = json.dumps(asdict(job, dict_factory=partial(_renamed, _KEY_OF)))
                self._run("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?)", job.id, job.state, record)

    def job(self, number: int) -> JobRecord:
        if not 0 < number < 2**63 or not (found := self._jobs("id = ?", number)):
            raise UserError(f"There is no job {number}. `oxteam jobs` lists them.")
        return found[0]

    def unfinished(self) -> list[JobRecord]:
        return self._jobs("state IN ('queued', 'running')")

    def finished(self) -> list[JobRecord]:
        return self._jobs("state NOT IN ('queued', 'running')")

    def add_output(self, job: int, attempt: int, node: int, start: int, text: bytes) -> None:
        """Output that comes twice, as its first answer was lost, is kept once."""
        source, insert = (job, attempt, node), "INSERT OR IGNORE INTO output VALUES (NULL, ?, ?, ?, ?, ?)"
        latest = "SELECT start + length(text) FROM output WHERE (job, attempt, node) = (?, ?, ?) ORDER BY start DESC"
        with self._writing(synchronous="NORMAL"):
            if (end := next(iter(self._run(f"{latest} LIMIT 1", *source)), [0])[0]) < start:
                gap = f"\noxteam: {start - end:,} bytes of output are missing here, lost when the leader stopped.\n"
                self._run(insert, *source, end, gap.encode())
            self._run(insert, *source, start, text)

    def output(self, job: int, after: int) -> tuple[int, bytes]:
        """Some of what came after the cursor `after`, and the next cursor."""
        text = b""
        for (row,) in self._run("SELECT id FROM output WHERE job = ? AND id > ? ORDER BY id", job, after):
            after, text = row, text + self._run("SELECT text FROM output WHERE id = ?", row)[0][0]
            if len(text) > _OUTPUT_AT_ONCE:
                break
        return after, text

    def _jobs(self, condition: str, *values: object) -> list[JobRecord]:
        rows = self._run(f"SELECT record FROM jobs WHERE {condition}", *values)
        decode = partial(json.loads, object_pairs_hook=partial(_renamed, _FIELD_OF))
        return [JobRecord.from_json(decode(record)) for (record,) in rows]

    def _run(self, statement: str, *values: object) -> list[sqlite3.Row]:
        return self._database.execute(statement, values).fetchall()

    @contextmanager
    def _writing(self, synchronous: str) -> Iterator[None]:
        try:
            self._run(f"PRAGMA synchronous = {synchronous}")
            yield
        except sqlite3.OperationalError as error:
            raise UserError(f"The leader cannot write {self._path}: {error}. Free some space there.") from error


def _renamed(names: Mapping[str, str], pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in pairs}
