"""The driver's half of a run: all that never goes to workers, and its form in a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from oxteam.errors import UserError
from oxteam.train.callbacks import Callback
from oxteam.train.core import precision
from oxteam.train.core.batches import Batches
from oxteam.train.core.spec import TrainSpec
from oxteam.train.driver.schedulers import Schedule
from oxteam.train.result import Result

UNKNOWN = 10**15


@dataclass
class TrainState:
    spec: TrainSpec
    batches: Batches
    last_step: int  # or `UNKNOWN`, while a stream has yet to end
    epochs: int | None
    schedule: Schedule
    validation_slice_size: int
    metrics: Mapping[str, Callable[[Any, Any], Any]]
    callbacks: Sequence[Callback]
    result: Result = field(default_factory=Result)
    changed: set[str] = field(default_factory=set)  # by callbacks, in words
    trained: dict[str, bool] = field(default_factory=dict)  # by parameter, once a callback has changed the model

    @property
    def scheduler(self) -> Any:
        return self.schedule.scheduler

    @property
    def step(self) -> int:
        return len(self.result.losses)

    def end_at(self, step: int) -> None:
        self.last_step, self.epochs = max(step, self.step), None

    def checkpoint(self) -> dict[str, Any]:
        return {
            "settings": self._settings(),
            **self.spec.state(),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "callbacks": [[type(callback).__name__, callback.state_dict()] for callback in self.callbacks],
            "changed": sorted(self.changed),
            "trained": self.trained,
            "by_sample": self.batches.by_sample,
            "result": asdict(self.result) | {"losses": np.array(self.result.losses, dtype=np.float64)},
        }

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        stored = {"precision": precision.FULL} | checkpoint["settings"]  # the first release had no other
        if self.spec.precision == precision.AUTO:
            self.spec.precision = stored["precision"]
        for name, now in self._settings().items():
            if (then := stored[name]) != now:
                raise UserError(
                    f"Cannot resume: the run was started with {name} {then}, and now has {now}. "
                    "Use the same data and settings, or start a new run in another folder."
                )
        try:
            self.spec.load_state(checkpoint)
        except (RuntimeError, ValueError, AttributeError) as error:
            raise UserError(f"Cannot resume: the checkpoint is of another model or optimizer. {error}") from error
        self.changed, self.trained = set(checkpoint.get("changed", [])), checkpoint.get("trained", {})
        for name, parameter in self.spec.named_parameters().items():
            parameter.requires_grad_(self.trained.get(name, parameter.requires_grad))
        if self.scheduler is not None:
            self.scheduler.load_state_dict(checkpoint["scheduler"])
        # Matched by class, so that a callback that only watches may be added or left out.
        saved = list(checkpoint["callbacks"])
        for callback in self.callbacks:
            if (at := next((at for at, (name, _) in enumerate(saved) if name == type(callback).__name__), -1)) >= 0:
                callback.load_state_dict(saved.pop(at)[1])
        self.result = Result(**checkpoint["result"] | {"losses": checkpoint["result"]["losses"].tolist()})
        self.batches.by_sample = checkpoint.get("by_sample", False)  # a run keeps the cut that it had
        self.batches.skip_to(self.step)

    def _settings(self) -> dict[str, Any]:
        """What decides a run's result, and so cannot change on resuming."""
        batches = self.batches
        return {
            "dataset length": batches.rows,
            "samples an epoch": batches.samples_per_epoch,
            "batch_size": batches.batch_size,
            "slice_size": batches.slice_size,
            "seed": batches.seed,
            "shuffle": batches.shuffle,
            "precision": self.spec.precision,
            "optimizer": type(self.spec.optimizer).__name__,
            "scheduler": None if self.scheduler is None else type(self.scheduler).__name__,
        }
