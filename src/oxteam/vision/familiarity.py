"""Which photographs resemble nothing that a model was trained on, by the nearest neighbour of their features.

The neighbours are validation images. They are like the training images, but the model has not been fitted to them.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F

LEAST_IMAGES = 20  # with n, a familiar photograph is the least similar of all one time in n + 1
_MOST_IMAGES, _MOST_VALUES = 4096, 4_000_000  # 8 MB
_FALSE_ALARMS = 0.01
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Familiarity:
    references: torch.Tensor  # (images, width) in float16, each of length 1
    least_similarity: float

    @classmethod
    def fit(cls, features: torch.Tensor, targets: torch.Tensor) -> Self | None:
        """None if there are too few different images to say what is usual."""
        directions = F.normalize(features.detach().cpu().float()).half()
        # A copy of an image would be its nearest neighbour, and make the threshold too strict.
        rows = list({direction.numpy().tobytes(): row for row, direction in enumerate(directions)}.values())
        if len(rows) < LEAST_IMAGES or not directions.isfinite().all():
            return None
        directions = directions[_classes_in_turn(rows, targets)]
        references = directions[: min(_MOST_IMAGES, max(LEAST_IMAGES, _MOST_VALUES // directions.shape[1]))].clone()
        nearest = torch.cat(
            [_nearest(references, references, but_itself=True), _nearest(directions[len(references) :], references)]
        )
        return cls(references, float(nearest.quantile(_FALSE_ALARMS, interpolation="lower")))

    def unfamiliar(self, features: torch.Tensor) -> torch.Tensor:
        return _nearest(features, self.references) < self.least_similarity


def _classes_in_turn(rows: list[int], targets: torch.Tensor) -> list[int]:
    """An order in which a rare class keeps its images when the list is cut short."""
    seen: Counter[str] = Counter()
    turns = {}
    for at in torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).tolist():
        seen[target := str(targets[rows[at]].tolist())] += 1
        turns[rows[at]] = seen[target]
    return sorted(turns, key=turns.__getitem__)


def _nearest(features: torch.Tensor, references: torch.Tensor, but_itself: bool = False) -> torch.Tensor:
    """Each row's greatest cosine with a reference."""
    columns = F.normalize(references.to(features.device).float()).T
    nearest = columns.new_empty(len(features))
    for start in range(0, len(features), _ROWS_AT_ONCE):
        cosines = F.normalize(features[start : start + _ROWS_AT_ONCE].float()) @ columns
        if but_itself:
            cosines.diagonal(start).fill_(-1)
        nearest[start : start + _ROWS_AT_ONCE] = cosines.amax(1)
    return nearest
