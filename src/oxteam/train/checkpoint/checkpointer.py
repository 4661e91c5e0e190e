"""What the engine writes into a run's folder: the checkpoint, the log of steps, and TensorBoard's."""

import itertools
import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from oxteam import storage
from oxteam.errors import UserError
from oxteam.train.checkpoint import state_dict
from oxteam.train.checkpoint.frozen_files import FrozenFiles, References
from oxteam.train.checkpoint.run_folder import CHECKPOINT, PREVIOUS, STEPS
from oxteam.train.checkpoint.tensorboard import EventLog

CHECKPOINT_VERSION = 2
STEPS_VERSION = 1


class Checkpointer:
    def __init__(self, folder: Path) -> None:
        self._checkpoint = folder / CHECKPOINT
        self._steps = folder / STEPS
        self._previous = folder / PREVIOUS
        self._frozen = FrozenFiles(folder)
        self._references: References = {}  # of the checkpoint that was last read or written

    def load_checkpoint(self, notify: Callable[[str], None]) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            return self._read(self._checkpoint)
        except storage.Damaged as damage:
            try:
                content = self._read(self._previous)
            except UserError:
                raise damage from None
        with storage.writing(self._checkpoint):
            storage.replace(self._previous, self._checkpoint)
        notify(f"Warning: {self._checkpoint} was damaged, so the run goes on from the checkpoint before it.")
        return content

    def _read(self, path: Path) -> dict[str, Any]:
        tensors, header = storage.read_tensors(path, CHECKPOINT_VERSION)
        self._references = header.get("frozen", {})
        return dict(state_dict.unflatten(header["content"], tensors | self._frozen.read(self._references)))

    def save_checkpoint(self, content: Mapping[str, Any], frozen: Collection[str]) -> None:
        """`frozen` names the model's tensors that are not trained."""
        with storage.writing(self._steps), self._steps.open("ab") as log:
            os.fsync(log.fileno())  # the log must never be shorter than the checkpoint
        self.events.flush()
        tensors: dict[str, torch.Tensor] = {}
        header = {"content": state_dict.flatten(content, tensors), "frozen": self._frozen.take_from(tensors, frozen)}
        # Version 1 has no place for these, and a release that knows no other would resume without them.
        newer = header["frozen"], *map(content.get, ("written", "trained", "by_sample"))
        is_newer = any(newer) or len(content.get("optimizer_parts", ())) > 1
        with suppress(OSError):  # there is none yet, or this disk has no links; a copy would double the time
            self._previous.unlink(missing_ok=True)
            self._previous.hardlink_to(self._checkpoint)
        storage.write_tensors(self._checkpoint, tensors, {"version": CHECKPOINT_VERSION if is_newer else 1, **header})
        self._frozen.keep_only(self._references, header["frozen"])
        self._references = header["frozen"]

    def rewind_log(self, steps: int) -> None:
        """Drop the lines of steps after the checkpoint, which are about to be taken again."""
        with storage.writing(self._steps), self._steps.open("ab+") as log:
            log.seek(0)
            log.truncate(sum(len(line) for line in itertools.islice(log, steps) if line.endswith(b"\n")))
        self.events = EventLog(self._steps.parent, steps + 1)

    def log_step(self, **line: object) -> None:
        with storage.writing(self._steps), self._steps.open("ab") as log:
            log.write(json.dumps({**line, "version": STEPS_VERSION}).encode() + b"\n")
