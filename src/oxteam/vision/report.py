"""A run's report.html."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from oxteam.report import plots
from oxteam.report.page import data_uri, write_page
from oxteam.report.progress import clock
from oxteam.vision.data import images
from oxteam.vision.data.splits import DataSplits, Split
from oxteam.vision.outcome import Outcome

_MISTAKES = 18
_THUMBNAIL_PIXELS = 192
_MOST_CLASSES_IN_MATRIX = 40
_MOST_POINTS = 1000


def write(path: Path, summary: Mapping[str, Any], splits: DataSplits, tuned: Outcome) -> None:
    """The detail is of the test images, or of the validation images where there are none."""
    if tuned.test is None:
        kind, figures, split, logits = "validation", summary["val"], splits.val, tuned.val.logits
    else:
        kind, figures, split, logits = "test", summary["test"], splits.test, tuned.test.logits
    details = _details(path, summary, figures, logits, split)
    curves, duration = _curves(tuned.result.losses, summary["history"]), clock(summary["seconds"])
    write_page(path, __package__, "report.html", kind=kind, duration=duration, curves=curves, **details)


def write_folds(path: Path, summary: Mapping[str, Any], logits: torch.Tensor, all_images: Split) -> None:
    details = _details(path, summary, summary["out_of_fold"], logits, all_images)
    write_page(path, __package__, "folds.html", kind="held-out", **details)


def _details(path: Path, run: Mapping[str, Any], figures: Any, logits: torch.Tensor, split: Split) -> dict[str, Any]:
    return {
        "title": f"{path.resolve().parent.name}: {run['recipe']['model']}",
        "run": run,
        "figures": figures,
        "matrix": _matrix(np.array(figures["confusion"]), run["classes"]),
        "mistakes": _worst_mistakes(logits, split, run["classes"]),
    }


def _curves(losses: Sequence[float], history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    steps_per_epoch = history[0]["step"]
    ends = [entry["step"] / steps_per_epoch for entry in history]
    shown = range(0, len(losses), 1 + len(losses) // _MOST_POINTS)

    def by_epoch(label: str, key: str, colour: str) -> plots.Curve:
        return plots.Curve(label, ends, [entry[key] for entry in history], colour)

    epochs = [(at + 1) / steps_per_epoch for at in shown]
    by_step = plots.Curve("each step", epochs, [losses[at] for at in shown], plots.PALE_BLUE, dots=False)
    curves = {
        "loss": [by_step, by_epoch("training", "loss", plots.BLUE), by_epoch("validation", "val_loss", plots.ORANGE)],
        "accuracy": [by_epoch("validation", "val_accuracy", plots.ORANGE)],
    }
    return {f"{name.capitalize()} by epoch": plots.line_plot(lines, "epoch", name) for name, lines in curves.items()}


def _matrix(confusion: Any, names: Sequence[str]) -> dict[str, Any]:
    """The confusion matrix; of many classes, the part with the most mistakes."""
    mistakes = confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_IN_MATRIX])
    shares = confusion / np.maximum(1, confusion.sum(1, keepdims=True))
    rows = [[(int(confusion[row, at]), shares[row, at]) for at in shown] for row in shown]
    return {"names": [names[at] for at in shown], "rows": rows}


def _worst_mistakes(logits: torch.Tensor, split: Split, names: Sequence[str]) -> list[dict[str, Any]]:
    confidences, answers = logits.softmax(1).max(1)
    wrong = [row for row in confidences.argsort(descending=True).tolist() if answers[row] != split.targets[row]]
    return [
        {
            "file": split.paths[row].name,
            "picture": _thumbnail(split.paths[row]),
            "label": names[split.targets[row]],
            "answer": names[int(answers[row])],
            "confidence": float(confidences[row]),
        }
        for row in wrong[:_MISTAKES]
    ]


def _thumbnail(path: Path) -> str:
    picture = io.BytesIO()
    Image.fromarray(images.load(path, _THUMBNAIL_PIXELS)).save(picture, "JPEG", quality=85)
    return data_uri(picture.getvalue(), "image/jpeg")
