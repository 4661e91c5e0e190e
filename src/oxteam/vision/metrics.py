"""How good a model's answers are.

Targets are class numbers, (images,). With several labels to an image they are 0.0 or 1.0, (images, classes).
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

DASH = "-"
_BINS = 15


def right_answers(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each image, whether its class is right; with several labels, whether the whole set is."""
    return logits.argmax(1) == targets if targets.ndim == 1 else ((logits > 0) == targets.bool()).all(1)


def accuracy(logits: torch.Tensor, targets: torch.Tensor) -> float:
    return int(right_answers(logits, targets).sum()) / len(targets)


def log_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """One for each image."""
    if targets.ndim == 1:
        return F.cross_entropy(logits, targets, reduction="none")
    return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none").mean(1)


def ece(logits: torch.Tensor, targets: torch.Tensor) -> float:
    """Expected calibration error: the gap between confidence and accuracy, averaged over 15 bins of equal width.

    With several labels, each class of each image counts as one answer of yes or no.
    """
    if targets.ndim == 1:
        confidence, right = logits.softmax(1).amax(1).double(), right_answers(logits, targets)
    else:
        confidence, right = logits.abs().sigmoid().double().flatten(), ((logits > 0) == targets.bool()).flatten()
    bins = torch.bucketize(confidence, torch.linspace(0, 1, _BINS + 1, dtype=torch.float64)[1:-1])
    return float(torch.bincount(bins, confidence - right.double()).abs().sum() / len(right))


def commonest(targets: Sequence[Any]) -> Any:
    """The commonest class, or the commonest set of labels. A tie does not depend on the order of the images."""
    counts = Counter(targets)
    return max(sorted(counts), key=counts.__getitem__)


def baseline(training_targets: Sequence[Any], targets: Sequence[Any]) -> float:
    """The accuracy on `targets` of always giving the answer that was commonest in training."""
    return targets.count(commonest(training_targets)) / len(targets)


def summarise(logits: torch.Tensor, targets: Sequence[Any] | torch.Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Figures as JSON. Macro-F1 averages over the classes that occur or are predicted, as scikit-learn's does.

    Every figure is a number: those of a class with no images are 0, and `class_cells` shows them as dashes.
    """
    truth = torch.as_tensor(targets)
    if truth.ndim == 1:
        confusion = np.zeros((len(names), len(names)), dtype=np.int64)  # (true, predicted)
        np.add.at(confusion, (truth.numpy(), logits.argmax(1).numpy()), 1)
        right, present, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    else:
        labelled, answered = truth.bool().numpy(), (logits > 0).numpy()
        right, present, predicted = (labelled & answered).sum(0), labelled.sum(0), answered.sum(0)
    precision, recall = right / np.maximum(predicted, 1), right / np.maximum(present, 1)
    f1 = 2 * right / np.maximum(present + predicted, 1)
    by_class = zip(names, present.tolist(), precision.tolist(), recall.tolist(), f1.tolist(), strict=True)
    classes = [dict(zip(("name", "images", "precision", "recall", "f1"), row, strict=True)) for row in by_class]
    figures = {
        "images": len(truth),
        "accuracy": accuracy(logits, truth),
        "macro_f1": float(f1.sum() / max(1, np.count_nonzero(present + predicted))),
        "log_loss": float(log_losses(logits, truth).mean()),
        "classes": classes,
    }
    if truth.ndim == 1:
        return figures | {"confusion": confusion.tolist()}
    areas = [_average_precision(*columns) for columns in zip(logits.T, truth.T, strict=True)]
    return figures | {
        "classes": [each | {"average_precision": area} for each, area in zip(classes, areas, strict=True)],
        "mean_average_precision": sum(areas) / max(1, int(np.count_nonzero(present))),
    }


def class_cells(figures: Mapping[str, Any], form: str = ".3f") -> dict[str, str]:
    """The scores of one entry of `classes` as text, by heading. A class with no images was not measured."""
    headings = {"precision": "precision", "recall": "recall", "f1": "F1", "average_precision": "average precision"}
    return {
        heading: format(figures[key], form) if figures["images"] else DASH
        for key, heading in headings.items()
        if key in figures
    }


def _average_precision(scores: torch.Tensor, labelled: torch.Tensor) -> float:
    """The area under the curve of precision against recall. Images with equal scores are taken together."""
    ranked, order = scores.sort(descending=True)
    taken = ranked.unique_consecutive(return_counts=True)[1].cumsum(0)
    found = labelled[order].double().cumsum(0)[taken - 1]
    return float((found.diff(prepend=found.new_zeros(1)) * found / taken).sum() / found[-1].clamp(min=1))
