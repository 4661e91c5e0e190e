"""What training hands to the code that writes a run's results."""

from dataclasses import dataclass, field
from typing import Any

import torch

from oxteam.train.result import Result
from oxteam.vision.scores import Scores


@dataclass(frozen=True)
class Outcome:
    result: Result  # of the last stage that took steps; empty if there was none
    best_epoch: int | None  # None if the head that was fitted on frozen features was kept
    val: Scores
    test: Scores | None
    paused: bool = False  # --resume would take more steps
    # From the backbone before it was tuned, so that they know nothing of the labels.
    frozen_features: torch.Tensor | None = None
    frozen_rows: list[int] = field(default_factory=list)  # the training images that they are of
    record: dict[str, Any] = field(default_factory=dict)  # more entries for result.json
