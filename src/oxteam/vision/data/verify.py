"""Reading every image once before the work begins: which can be decoded, and which are copies of each other."""

import hashlib
import itertools
import os
import sqlite3
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from oxteam import storage
from oxteam.report.progress import Progress
from oxteam.vision.data import images
from oxteam.vision.data.levels import Levels
from oxteam.vision.data.problems import ImageProblem, ProblemKind

_CHUNK = 32  # images a task
_CACHE_BYTES = 200_000_000  # about two million images
_LEVELS = struct.Struct("<dd?")

_Record = tuple[bytes, Levels | None]


@dataclass(frozen=True)
class Scan:
    digests: dict[Path, bytes]  # of each image that can be read
    levels: dict[Path, Levels | None]  # of the same images; None for eight bits
    unreadable: list[ImageProblem]


def scan(paths: Iterable[Path]) -> Scan:
    keys = {path: _key(path) for path in paths}
    cached = _read_cache(keys.values())
    waiting = [path for path, key in keys.items() if key not in cached]
    chunks = [waiting[at : at + _CHUNK] for at in range(0, len(waiting), _CHUNK)]
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, images.MOST_DECODERS))
    try:
        with Progress(shown=bool(chunks)) as progress:
            done = progress.track("checking images", threads.map(_examine, chunks), len(chunks))
            found = dict(zip(waiting, itertools.chain.from_iterable(done), strict=True))
    finally:
        threads.shutdown(cancel_futures=True)
    _write_cache(new := {keys[path]: record for path, record in found.items() if isinstance(record, tuple)})
    cached |= new
    sound = {path: cached[key] for path, key in keys.items() if key in cached}
    return Scan(
        {path: digest for path, (digest, _) in sound.items()},
        {path: levels for path, (_, levels) in sound.items()},
        [fault for fault in found.values() if isinstance(fault, ImageProblem)],
    )


def _examine(paths: Sequence[Path]) -> list[_Record | ImageProblem]:
    found: list[_Record | ImageProblem] = []
    for path in paths:
        try:
            if path.exists() and not path.is_file():  # opening a pipe would wait for ever
                raise images.UnreadableImage(path, "it is not a file")
            levels = images.check(path)
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            found.append((digest, levels if isinstance(levels, Levels) else None))
        except (images.UnreadableImage, OSError) as error:
            found.append(ImageProblem(ProblemKind.unreadable, str(path), getattr(error, "cause", str(error))))
    return found


def _key(path: Path) -> bytes:
    """Changes when the file does. The time of the last change of status is one that copying tools cannot set."""
    try:
        status = path.stat()
    except OSError:
        return os.urandom(16)
    stamp = str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(stamp).encode()).digest()[:16]


def _open_cache() -> sqlite3.Connection:
    file = storage.cache_folder() / "scanned-2.sqlite"
    file.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        if file.stat().st_size > _CACHE_BYTES:
            file.unlink()
    database = sqlite3.connect(file, timeout=1)
    database.execute("CREATE TABLE IF NOT EXISTS sound (key BLOB PRIMARY KEY, digest BLOB, levels BLOB) WITHOUT ROWID")
    return database


def _read_cache(keys: Iterable[bytes]) -> dict[bytes, _Record]:
    # Without the cache, images are just checked again.
    with suppress(OSError, sqlite3.Error), closing(_open_cache()) as database:
        database.execute("BEGIN")
        rows = (row for key in keys for row in database.execute("SELECT * FROM sound WHERE key = ?", (key,)))
        return {key: (digest, levels and Levels(*_LEVELS.unpack(levels))) for key, digest, levels in rows}
    return {}


def _write_cache(records: dict[bytes, _Record]) -> None:
    rows = ((key, digest, levels and _LEVELS.pack(*astuple(levels))) for key, (digest, levels) in records.items())
    with suppress(OSError, sqlite3.Error), closing(_open_cache()) as database, database:
        database.executemany("INSERT OR REPLACE INTO sound VALUES (?, ?, ?)", rows)
