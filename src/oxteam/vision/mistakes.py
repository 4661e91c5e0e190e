"""A model's answers beside the labels, and mistakes.csv, the table of those that differ."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from oxteam import storage
from oxteam.tables import csv_text
from oxteam.vision import metrics
from oxteam.vision.calibration import Calibration
from oxteam.vision.data.splits import Split


class Answer(NamedTuple):
    path: Path
    label: str
    predicted: str
    confidence: float
    right: bool


def label_text(target: Any, names: Sequence[str]) -> str:
    """A class's name; or several as a label table has them, with semicolons between."""
    if isinstance(target, int):
        return names[target]
    return ";".join(name for name, present in zip(names, target, strict=True) if present)


def answers(logits: torch.Tensor, split: Split, names: Sequence[str], calibration: Calibration) -> list[Answer]:
    predicted = (logits > 0 if calibration.multi_label else logits.argmax(1)).tolist()
    confidences = calibration.confidence(logits).tolist()
    right = metrics.right_answers(logits, torch.tensor(split.targets)).tolist()
    return [
        Answer(path, label_text(target, names), label_text(predicted[at], names), confidences[at], right[at])
        for at, (path, target) in enumerate(zip(split.paths, split.targets, strict=True))
    ]


def among(given: Iterable[Answer]) -> list[Answer]:
    """The wrong answers, the surest first."""
    return sorted((answer for answer in given if not answer.right), key=lambda answer: -answer.confidence)


def write(path: Path, by_split: Mapping[str, Sequence[Answer]]) -> None:
    rows = (
        (str(each.path), each.label, each.predicted, f"{each.confidence:.4f}", split)
        for split, wrong in by_split.items()
        for each in wrong
    )
    storage.write_text(path, csv_text([("file", "true_label", "predicted_label", "confidence", "split"), *rows]))
