"""A run's folder: the names of its files, and the lock that keeps two runs out of it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from oxteam import storage
from oxteam.errors import UserError

CHECKPOINT = "checkpoint.safetensors"
STEPS = "steps.jsonl"
MODEL = "model.safetensors"
RESULT = "result.json"
RESULT_VERSION = 1
REPORT = "report.html"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other processes' runs out of it. The system frees the lock if we are killed."""
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / ".lock", is_singleton=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is training into {folder}. Wait for it, or choose another.") from None
    try:
        yield
    finally:
        lock.release()


def holds_any(folder: Path, names: Iterable[str]) -> bool:
    return any((folder / name).is_file() and (folder / name).stat().st_size for name in names)
