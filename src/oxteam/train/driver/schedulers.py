"""Advancing a learning-rate scheduler as its own library's training loop would."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from oxteam.errors import UserError, some
from oxteam.train.core import optimizers

_FIGURE_NAMES = ("metrics", "metric")


class Schedule:
    def __init__(self, scheduler: Any, every: str, optimizer: Any) -> None:
        self.scheduler, self._every, self._optimizers = scheduler, every, optimizers.nested(optimizer)
        self._monitor: str | None = None
        if scheduler is not None and not callable(getattr(scheduler, "step", None)):
            raise UserError("scheduler must be an instance with a step method, such as StepLR(optimizer, 10).")
        if not any(getattr(scheduler, "optimizer", optimizer) is each for each in self._optimizers):
            raise UserError("The scheduler belongs to another optimizer.")
        parameters = inspect.signature(scheduler.step).parameters.values() if scheduler is not None else ()
        self._required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        self._is_timms = hasattr(scheduler, "step_update")
        self._watches = any(name in _FIGURE_NAMES for name in self._required) or hasattr(scheduler, "patience")
        self._watches |= self._is_timms and hasattr(scheduler, "lr_scheduler")  # its plateau wraps torch's

    def watch(self, monitor: str | None, figures: Collection[str], note: Callable[[str], None]) -> None:
        """Settle which of the `figures` in the history is given to a scheduler that waits for a plateau."""
        if monitor is not None and monitor not in figures:
            raise UserError(f"monitor is {monitor!r}, but this run has only {some(list(figures), 20)}.")
        self._monitor = monitor or ("val_loss" if "val_loss" in figures else "loss")
        if monitor is None and getattr(getattr(self.scheduler, "lr_scheduler", self.scheduler), "mode", None) == "max":
            metrics = [name for name in figures if not name.endswith("loss")]
            if self._watches and len(metrics) == 1:
                self._monitor = metrics[0]
            elif self._watches:
                note(
                    f"The scheduler has mode='max', but is given {self._monitor}, so it lowers the rate while the "
                    "model improves. Name the figure that it should watch, as in monitor='val_accuracy'."
                )

    def after_step(self, step: int) -> None:
        if self._is_timms:  # it knows whether it counts steps or epochs, and ignores the other call
            self.scheduler.step_update(step)
        elif self.scheduler is not None and self._every == "step" and not self._watches:
            self._advance(step)

    def after_epoch(self, entry: Mapping[str, Any]) -> None:
        figure = entry.get(self._monitor or "loss", entry["loss"])  # some models give no loss in validation
        if self._is_timms or self._watches:
            self._advance(entry["epoch"], figure)
        elif self.scheduler is not None and self._every == "epoch":
            self._advance(entry["epoch"])

    def _advance(self, count: int, figure: Any = None) -> None:
        for optimizer in self._optimizers:
            optimizer._opt_called = True  # or torch warns: the steps were the workers'
        if self._is_timms:
            self.scheduler.step(count, figure)
        elif self._watches and not any(name in _FIGURE_NAMES for name in self._required):
            self.scheduler.step(figure)
        else:
            self.scheduler.step(*(figure if name in _FIGURE_NAMES else count for name in self._required))
