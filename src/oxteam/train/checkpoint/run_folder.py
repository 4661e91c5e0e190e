"""A run's folder: the names of its files, who may write into it, and the lock that keeps two runs out of it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from oxteam import storage
from oxteam.errors import UserError

CHECKPOINT = "checkpoint.safetensors"
PREVIOUS = "checkpoint-previous.safetensors"
FROZEN = "frozen-{}.safetensors"  # the part of a checkpoint that is written only once
STEPS = "steps.jsonl"
EVENTS = "events.out.tfevents.{}.oxteam"  # TensorBoard's, one for each start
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


def check_usable(out: Path, worth_keeping: Iterable[str], resume: bool, overwrite: bool, has_checkpoint: bool) -> None:
    """Refuse a command's --out if training there would lose something."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder for the run.")
    if resume and overwrite:
        raise UserError("--resume carries a run on and --overwrite discards it. Pass one of them.")
    if overwrite or not holds_any(out, worth_keeping):
        return
    if not resume:
        raise UserError(
            f"{out} already holds a run. Pass --resume to carry it on, --overwrite to discard it, or another --out."
        )
    if (out / RESULT).exists() and not has_checkpoint:
        raise UserError(f"Cannot resume {out}: it is finished, and its {CHECKPOINT} is gone. Use another --out.")


def discard(folder: Path, names: Iterable[str]) -> None:
    with storage.writing(folder):
        for name in names:
            (folder / name).unlink(missing_ok=True)


def files_like(folder: Path, *patterns: str) -> list[str]:
    """For `EVENTS` and `FROZEN`."""
    return [path.name for pattern in patterns for path in folder.glob(pattern.format("*"))]


def require_same_flags(run: Path, saved: Mapping[str, Any], given: Mapping[str, Any], free: Collection[str]) -> None:
    for name, value in given.items():
        if name not in free and value != saved[name]:
            raise UserError(
                f"Cannot resume {run}: it was started with --{name.replace('_', '-')} {saved[name]}, not {value}. "
                "Leave the flag out, or start a new run with another --out."
            )
