"""A run's report.html."""

import io
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oxteam.report import plots
from oxteam.report.page import data_uri, write_page
from oxteam.report.progress import clock
from oxteam.train.result import Result
from oxteam.vision import metrics
from oxteam.vision.data import images
from oxteam.vision.label_audit import AuditedLabel
from oxteam.vision.mistakes import Answer

Mistakes = Mapping[str, Sequence[Answer]]  # by the kind of images; the report's detail is of the first kind
Scale = list[float] | None

MOST_PICTURES = 24
_MOST_BYTES_DECODED = 100_000_000  # for one set of pictures, as the report is written within the run's time
_THUMBNAIL_PIXELS = 192
_MOST_CLASSES_IN_MATRIX = 40
_MOST_POINTS = 1000


def write(
    path: Path,
    summary: Mapping[str, Any],
    result: Result,
    mistakes: Mistakes,
    audited: Sequence[AuditedLabel],
    scale: Scale,
) -> None:
    plan = summary.get("plan") or {}
    repeat = plan.get("repeat") or ""
    write_page(
        path,
        __package__,
        "report.html",
        duration=clock(summary["seconds"]),
        plan=plan.get("text"),
        repeat=repeat if isinstance(repeat, str) else shlex.join(map(str, repeat)),
        curves=_accuracy_by_time(summary.get("timeline") or []) | _curves(result.losses, summary["history"]),
        training={"workers": summary["workers"], "seconds": result.elapsed},
        suspects=list(_pictured([each for each in audited if each.differs], scale)),
        **_details(path, summary, summary["test"] or summary["val"], mistakes, scale),
    )


def write_folds(path: Path, summary: Mapping[str, Any], mistakes: Mistakes, scale: Scale) -> None:
    write_page(path, __package__, "folds.html", **_details(path, summary, summary["out_of_fold"], mistakes, scale))


def _details(path: Path, run: Mapping[str, Any], figures: Any, mistakes: Mistakes, scale: Scale) -> dict[str, Any]:
    kind = next(iter(mistakes))
    return {
        "title": f"{path.resolve().parent.name}: {run['recipe']['model']}",
        "run": run,
        "kind": kind,
        "figures": figures,
        "cells": [metrics.class_cells(each) for each in figures["classes"]],
        "matrix": _matrix(np.array(figures["confusion"]), run["classes"]) if "confusion" in figures else None,
        "mistakes": mistakes,
        "worst": list(_pictured(mistakes[kind], scale)),
    }


def _accuracy_by_time(timeline: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    scored = [entry for entry in timeline if entry.get("val_accuracy") is not None]
    if not scored:
        return {}
    unit, seconds = ("minutes", 60) if scored[-1]["seconds"] >= 180 else ("seconds", 1)

    def curve(label: str, entries: Sequence[Mapping[str, Any]], colour: str) -> plots.Curve:
        times = [entry["seconds"] / seconds for entry in entries]
        return plots.Curve(label, times, [entry["val_accuracy"] for entry in entries], colour, dots=bool(label))

    colours = cycle((plots.BLUE, plots.ORANGE))
    stages = [curve(name, [*entries], next(colours)) for name, entries in groupby(scored, lambda each: each["stage"])]
    lines = [curve("", scored, plots.PALE_BLUE), *stages]
    return {"Accuracy against time": plots.line_plot(lines, unit, "validation accuracy")}


def _curves(losses: Sequence[float], history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    if not history:
        return {}
    steps_per_epoch = history[0]["step"]
    shown = range(0, len(losses), 1 + len(losses) // _MOST_POINTS)

    def by_epoch(label: str, key: str, colour: str) -> plots.Curve:
        entries = [entry for entry in history if key in entry]
        ends = [entry["step"] / steps_per_epoch for entry in entries]
        return plots.Curve(label, ends, [entry[key] for entry in entries], colour)

    epochs = [(at + 1) / steps_per_epoch for at in shown]
    by_step = plots.Curve("each step", epochs, [losses[at] for at in shown], plots.PALE_BLUE, dots=False)
    curves = {
        "loss": [by_step, by_epoch("training", "loss", plots.BLUE), by_epoch("validation", "val_loss", plots.ORANGE)],
        "accuracy": [by_epoch("validation", "val_accuracy", plots.ORANGE)],
    }
    return {
        f"{name.capitalize()} by epoch": plots.line_plot(lines, "epoch", name)
        for name, lines in curves.items()
        if any(line.x for line in lines)
    }


def _matrix(confusion: Any, names: Sequence[str]) -> dict[str, Any]:
    """The confusion matrix; of many classes, the part with the most mistakes."""
    mistakes = confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_IN_MATRIX])
    totals = np.maximum(1, confusion.sum(1))
    rows = [[(int(confusion[row, at]), confusion[row, at] / totals[row]) for at in shown] for row in shown]
    return {"names": [names[at] for at in shown], "rows": rows}


def _pictured(ranked: Sequence[Answer | AuditedLabel], scale: Scale) -> Iterator[tuple[Answer | AuditedLabel, str]]:
    """The first of `ranked`, each with a small picture."""
    decoded = 0
    for each in ranked[:MOST_PICTURES]:
        if decoded > _MOST_BYTES_DECODED:
            return
        try:
            decoded += each.path.stat().st_size
            pixels = images.load(each.path, _THUMBNAIL_PIXELS)
        except (OSError, images.UnreadableImage):
            continue  # moved since it was scored, which must not cost the run its report
        picture = io.BytesIO()
        Image.fromarray(pixels).save(picture, "JPEG", quality=85)
        yield each, data_uri(picture.getvalue(), "image/jpeg")
