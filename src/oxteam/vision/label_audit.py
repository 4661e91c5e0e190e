"""Which training labels are probably wrong, judged by a model that has seen every label but the one in question.

The model is ridge regression on frozen features, whose leave-one-out predictions have a closed form.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from oxteam import storage
from oxteam.tables import csv_text
from oxteam.vision.data.splits import Split
from oxteam.vision.mistakes import label_text

_PENALTIES = [10 ** (power / 2) for power in range(-6, 3)]  # for rows of length 1
_ROWS_TO_CHOOSE_PENALTY = 2000


class AuditedLabel(NamedTuple):
    path: Path
    given: str
    suggested: str
    score: float  # over 0 if another answer fits better than the given one
    differs: bool


def audit(features: torch.Tensor, images: Split, names: Sequence[str]) -> list[AuditedLabel]:
    """All of `images`, the most suspect first; or none, if there is nothing to compare."""
    if len(images) < 2 or not features.isfinite().all():
        return []
    targets = torch.tensor(images.targets)
    if targets.ndim == 2:
        predicted = leave_one_out(features, targets)
        suggested, scores = predicted > 0.5, ((2 * predicted - 1) * (1 - 2 * targets)).amax(1)
    else:
        wanted = F.one_hot(targets, len(names)).float()
        predicted = leave_one_out(features, wanted)
        best_other, other = predicted.masked_fill(wanted.bool(), -torch.inf).max(1)
        scores = best_other - predicted.gather(1, targets[:, None])[:, 0]
        suggested = torch.where(scores > 0, other, targets)
    rows = zip(images.paths, images.targets, suggested.tolist(), scores.tolist(), strict=True)
    audited = [
        AuditedLabel(path, label_text(given, names), label_text(instead, names), score, score > 0)
        for path, given, instead, score in rows
    ]
    return sorted(audited, key=lambda each: -each.score)


def leave_one_out(
    features: torch.Tensor, wanted: torch.Tensor, penalties: Sequence[float] = _PENALTIES
) -> torch.Tensor:
    """Each row's prediction from the others' `wanted`, with the penalty that gives the least squared error."""
    rows = F.normalize(features.float() - features.float().mean(0), dim=1)
    rows, residuals = rows - rows.mean(0), wanted - wanted.mean(0)
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    rows = rows @ axes.float()
    moments = rows.T @ residuals

    def errors(penalty: float, at: slice) -> torch.Tensor:
        shrunk = rows[at] / (variances.clamp(min=0) + penalty).float()
        leverage = (shrunk * rows[at]).sum(1, keepdim=True) + 1 / len(rows)  # the intercept is not penalised
        return torch.div(residuals[at] - shrunk @ moments, (1 - leverage).clamp(min=1e-6))

    some = slice(None, None, 1 + len(rows) // _ROWS_TO_CHOOSE_PENALTY)
    best = min(penalties, key=lambda penalty: float(errors(penalty, some).square().mean()))
    return wanted - errors(best, slice(None))


def write(path: Path, audited: Sequence[AuditedLabel]) -> None:
    rows = ((str(each.path), each.given, each.suggested, f"{each.score:.4f}") for each in audited)
    storage.write_text(path, csv_text([("file", "given_label", "suggested_label", "score"), *rows]))
