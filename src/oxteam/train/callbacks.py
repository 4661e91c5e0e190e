"""Users' hooks into a run. They are called in the driver's own process."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from oxteam.errors import UserError, require_positive, some
from oxteam.train.core.spec import TrainSpec
from oxteam.train.result import Result


class Run:
    """What a callback sees."""

    def __init__(
        self,
        spec: TrainSpec,
        result: Result,
        epoch_of: Callable[[int], int],
        update: Callable[[], None],
        end_at: Callable[[int], None],
    ) -> None:
        self.result = result
        self._spec, self._epoch_of, self._update, self._end_at = spec, epoch_of, update, end_at

    @property
    def step(self) -> int:
        """The last committed step, from 1."""
        return len(self.result.losses)

    @property
    def epoch(self) -> int:
        return self._epoch_of(self.step)

    @property
    def loss(self) -> float:
        return self.result.losses[-1]

    @property
    def metrics(self) -> dict[str, Any]:
        """The last finished epoch's entry in the history."""
        return self.result.history[-1] if self.result.history else {}

    @property
    def model(self) -> nn.Module:
        """The driver's model, with the current weights fetched from a worker. Changes to it reach the workers."""
        self._update()
        return self._spec.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The driver's optimizer. Changes to `param_groups`, such as `lr`, apply from the next step."""
        assert self._spec.optimizer is not None
        return self._spec.optimizer

    def stop(self) -> None:
        """Take no further step."""
        self.result.stopped_early = True

    def end_at(self, step: int) -> None:
        """Make `step` the last, whether sooner or later than was planned. A resume does not remember it."""
        self._end_at(step)


class Callback:
    """Override what you need. A plain function in `callbacks` is called as `on_step` is."""

    def on_step(self, run: Run) -> None:
        """After each committed step."""

    def on_epoch(self, run: Run) -> None:
        """After each epoch and its validation, and after the part of one that ends a run."""

    def on_end(self, run: Run) -> None:
        """After the last checkpoint. Changes to `run.model` stay in the driver's model."""

    def state_dict(self) -> dict[str, Any]:
        """Numbers, text and tensors for the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On resuming."""


class EachStep(Callback):
    def __init__(self, function: Callable[[Run], object]) -> None:
        self._function = function

    def on_step(self, run: Run) -> None:
        self._function(run)


class EarlyStopping(Callback):
    """Stop after `patience` epochs in which `monitor` did not improve, and end with the best epoch's weights.

    By default, less is better for a name that ends in "loss", and more is better for any other.
    """

    def __init__(
        self, monitor: str = "val_loss", *, patience: int | None = 3, mode: Literal["min", "max"] | None = None
    ) -> None:
        require_positive(patience=patience)
        if mode not in (None, "min", "max"):
            raise UserError(f"mode must be 'min' or 'max', not {mode!r}.")
        self._monitor, self._patience = monitor, patience
        self._sign = -1 if mode == "min" or (mode is None and monitor.endswith("loss")) else 1
        self._score, self._waited = -math.inf, 0
        self._weights: dict[str, Any] = {}
        self.best_epoch: int | None = None

    def on_epoch(self, run: Run) -> None:
        if self._monitor not in run.metrics:
            raise UserError(
                f"EarlyStopping watches {self._monitor!r}, but this run has only {some(list(run.metrics), 20)}. "
                "Pass validation and metrics to fit, or watch one of those."
            )
        score = self._sign * run.metrics[self._monitor]
        self._waited = 0 if score > self._score else self._waited + 1
        if score >= self._score:  # of equals, the longer trained
            self._score, self.best_epoch = score, run.epoch
            self._weights = {
                name: value.to("cpu", copy=True) if torch.is_tensor(value) else value
                for name, value in run.model.state_dict().items()
            }
        if self._patience is not None and self._waited >= self._patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        if self._weights:
            run.model.load_state_dict(self._weights)

    def state_dict(self) -> dict[str, Any]:
        return {"score": self._score, "waited": self._waited, "epoch": self.best_epoch, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score, self._waited = state["score"], state["waited"]
        self.best_epoch, self._weights = state["epoch"], state["weights"]
