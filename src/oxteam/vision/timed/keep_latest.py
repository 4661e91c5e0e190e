"""Which of a timed run's models is kept."""

import math
from collections.abc import Callable
from typing import Any

from oxteam.train.callbacks import Callback, Run
from oxteam.vision.timed.deadline import Deadline

HEAD, TUNING = "head on frozen features", "tuning"


class KeepLatest(Callback):
    """Saves each model unless its accuracy is over a standard error below the best.

    The rate falls to nothing, so the last is usually the best, and an earlier one that scores a little more is lucky.
    """

    def __init__(self, save: Callable[[], None], images: int, patience: int | None, deadline: Deadline) -> None:
        self._save, self._images, self._patience, self._deadline = save, images, patience, deadline
        self.timeline: list[dict[str, Any]] = []
        self.epoch: int | None = None  # of the saved model; None for the head

    def consider(self, accuracy: float, epoch: int | None, fetch_weights: Callable[[], object] = lambda: None) -> None:
        stage = HEAD if epoch is None else TUNING
        self.timeline.append({"seconds": round(self._deadline.used, 1), "stage": stage, "val_accuracy": accuracy})
        best = max(entry["val_accuracy"] for entry in self.timeline)
        if accuracy >= best - math.sqrt(best * (1 - best) / self._images):
            fetch_weights()
            self._save()
            self.epoch = epoch

    def on_epoch(self, run: Run) -> None:
        # Weights that have overflowed answer the first class every time, which may pass for an accuracy.
        is_sound = math.isfinite(run.metrics["val_loss"])
        self.consider(run.metrics["val_accuracy"] if is_sound else 0.0, run.epoch, lambda: run.model)
        scores = [entry["val_accuracy"] for entry in self.timeline]
        if self._patience and len(scores) - 1 - scores.index(max(scores)) >= self._patience:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"timeline": self.timeline, "epoch": self.epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.timeline, self.epoch = state["timeline"], state["epoch"]
