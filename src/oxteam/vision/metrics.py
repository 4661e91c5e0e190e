"""How good a model's answers are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F


def accuracy(logits: torch.Tensor, targets: torch.Tensor) -> float:
    return int((logits.argmax(1) == targets).sum()) / len(targets)


def summarise(logits: torch.Tensor, targets: Sequence[int], names: Sequence[str]) -> dict[str, Any]:
    """Figures as JSON. Macro-F1 averages over the classes that occur or are predicted, as scikit-learn's does."""
    truth = torch.tensor(targets)
    confusion = np.zeros((len(names), len(names)), dtype=np.int64)  # (true, predicted)
    np.add.at(confusion, (truth.numpy(), logits.argmax(1).numpy()), 1)
    right, present, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    precision, recall = right / np.maximum(predicted, 1), right / np.maximum(present, 1)
    f1 = 2 * right / np.maximum(present + predicted, 1)
    by_class = zip(names, present.tolist(), precision.tolist(), recall.tolist(), f1.tolist(), strict=True)
    return {
        "images": len(targets),
        "accuracy": accuracy(logits, truth),
        "macro_f1": float(f1[present + predicted > 0].mean()),
        "log_loss": float(F.cross_entropy(logits, truth)),
        "classes": [dict(zip(("name", "images", "precision", "recall", "f1"), row, strict=True)) for row in by_class],
        "confusion": confusion.tolist(),
    }
