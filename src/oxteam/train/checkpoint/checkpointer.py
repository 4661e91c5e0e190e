"""What the engine writes into a run's folder: the checkpoint, the log of steps, and TensorBoard's."""

import itertools
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from oxteam import storage
from oxteam.train.checkpoint import state_dict
from oxteam.train.checkpoint.frozen_files import FrozenFiles
from oxteam.train.checkpoint.run_folder import CHECKPOINT, STEPS
from oxteam.train.checkpoint.tensorboard import EventLog

CHECKPOINT_VERSION = 2
STEPS_VERSION = 1


class Checkpointer:
    def __init__(self, folder: Path) -> None:
        self._checkpoint = folder / CHECKPOINT
        self._steps = folder / STEPS
        self._frozen = FrozenFiles(folder)

    def load_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        tensors, header = storage.read_tensors(self._checkpoint, CHECKPOINT_VERSION)
        return dict(state_dict.unflatten(header["content"], tensors | self._frozen.read(header.get("frozen", {}))))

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
        storage.write_tensors(self._checkpoint, tensors, {"version": CHECKPOINT_VERSION if is_newer else 1, **header})
        self._frozen.keep_only(header["frozen"])

    def rewind_log(self, steps: int) -> None:
        """Drop the lines of steps after the checkpoint, which are about to be taken again."""
        with storage.writing(self._steps), self._steps.open("ab+") as log:
            log.seek(0)
            log.truncate(sum(len(line) for line in itertools.islice(log, steps) if line.endswith(b"\n")))
        self.events = EventLog(self._steps.parent, steps + 1)

    def log_step(self, **line: object) -> None:
        with storage.writing(self._steps), self._steps.open("ab") as log:
            log.write(json.dumps({**line, "version": STEPS_VERSION}).encode() + b"\n")
