"""A run's folder: its lock, its checkpoint and its log of steps."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from oxteam import storage
from oxteam.errors import UserError
from oxteam.train import tensor_files

CHECKPOINT = "checkpoint.safetensors"
STEPS = "steps.jsonl"
CHECKPOINT_VERSION = 1
STEPS_VERSION = 1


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


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self._checkpoint = folder / CHECKPOINT
        self._steps = folder / STEPS

    def load_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        tensors, header = tensor_files.read(self._checkpoint, CHECKPOINT_VERSION)
        return dict(tensor_files.unflatten(header["content"], tensors))

    def save_checkpoint(self, content: Mapping[str, Any]) -> None:
        with storage.writing(self._steps), self._steps.open("ab") as log:
            os.fsync(log.fileno())  # the log must never be shorter than the checkpoint
        tensors: dict[str, torch.Tensor] = {}
        header = {"version": CHECKPOINT_VERSION, "content": tensor_files.flatten(content, tensors)}
        tensor_files.write(self._checkpoint, tensors, header)

    def rewind_log(self, steps: int) -> None:
        """Drop the lines of steps after the checkpoint, which are about to be taken again."""
        with storage.writing(self._steps), self._steps.open("ab+") as log:
            log.seek(0)
            log.truncate(sum(len(line) for line in itertools.islice(log, steps) if line.endswith(b"\n")))

    def log_step(self, **line: object) -> None:
        with storage.writing(self._steps), self._steps.open("ab") as log:
            log.write(json.dumps({**line, "version": STEPS_VERSION}).encode() + b"\n")
