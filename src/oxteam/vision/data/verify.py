"""Reading every image once before the work begins: which can be decoded, and which are copies of each other."""

import hashlib
import itertools
import os
import sqlite3
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from oxteam import storage
from oxteam.report.progress import Progress
from oxteam.vision.data import images
from oxteam.vision.data.problems import ImageProblem, ProblemKind

_CHUNK = 32  # images a task
_CACHE_BYTES = 200_000_000  # about two million images


def scan(paths: Iterable[Path]) -> tuple[dict[Path, bytes], list[ImageProblem]]:
    """The hash of each image that can be read, and a fault for each that cannot."""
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
    _write_cache(new := {keys[path]: digest for path, digest in found.items() if isinstance(digest, bytes)})
    cached |= new
    digests = {path: cached[key] for path, key in keys.items() if key in cached}
    return digests, [fault for fault in found.values() if isinstance(fault, ImageProblem)]


def _examine(paths: Sequence[Path]) -> list[bytes | ImageProblem]:
    found: list[bytes | ImageProblem] = []
    for path in paths:
        try:
            if path.exists() and not path.is_file():  # opening a pipe would wait for ever
                raise images.UnreadableImage(path, "it is not a file")
            images.check(path)
            with path.open("rb") as file:
                found.append(hashlib.file_digest(file, "sha256").digest())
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
    file = storage.cache_folder() / "scanned-1.sqlite"
    file.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        if file.stat().st_size > _CACHE_BYTES:
            file.unlink()
    database = sqlite3.connect(file, timeout=1)
    database.execute("CREATE TABLE IF NOT EXISTS sound (key BLOB PRIMARY KEY, digest BLOB) WITHOUT ROWID")
    return database


def _read_cache(keys: Iterable[bytes]) -> dict[bytes, bytes]:
    # Without the cache, images are just checked again.
    with suppress(OSError, sqlite3.Error), closing(_open_cache()) as database:
        database.execute("BEGIN")
        return dict(row for key in keys for row in database.execute("SELECT * FROM sound WHERE key = ?", (key,)))
    return {}


def _write_cache(digests: dict[bytes, bytes]) -> None:
    with suppress(OSError, sqlite3.Error), closing(_open_cache()) as database, database:
        database.executemany("INSERT OR REPLACE INTO sound VALUES (?, ?)", digests.items())
