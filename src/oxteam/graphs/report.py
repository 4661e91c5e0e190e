"""A run's report.html."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oxteam.graphs import charts, event_display, metrics
from oxteam.graphs.detector import Floats
from oxteam.graphs.published import Outcomes
from oxteam.graphs.recipe import MIN_PT
from oxteam.graphs.run_setup import TrackingSetup
from oxteam.report import plots
from oxteam.report.page import data_uri, write_page
from oxteam.report.progress import clock


def write(
    path: Path, summary: Mapping[str, Any], setup: TrackingSetup, scores: Sequence[Floats], outcomes: Outcomes | None
) -> None:
    """`scores` are those of the validation graphs."""

    def curve(label: str, key: str, colour: str) -> list[plots.Curve]:
        known = [entry for entry in summary["history"] if entry.get(key) is not None]
        return [plots.Curve(label, [e["epoch"] for e in known], [e[key] for e in known], colour)] if known else []

    curves = {
        "loss": curve("training", "loss", plots.BLUE) + curve("validation", "val_loss", plots.ORANGE),
        "AUC": curve("validation", "val_auc", plots.ORANGE),
    }
    quality = charts.draw(*metrics.with_truth(setup.validation, scores), outcomes, MIN_PT)
    write_page(
        path,
        __package__,
        "report.html",
        title=f"{path.resolve().parent.name}: particle tracking",
        run=summary,
        duration=clock(summary["seconds"]),
        curves={f"{name} by epoch": plots.line_plot(lines, "epoch", name) for name, lines in curves.items() if lines},
        quality=quality and data_uri(quality, "image/png"),
        event=data_uri(_held_out_picture(setup, scores), "image/png") if scores else None,
    )


def _held_out_picture(setup: TrackingSetup, scores: Sequence[Floats]) -> bytes:
    if not setup.held_out:
        return event_display.draw("A held-out sector", setup.validation[0], scores[0] >= metrics.THRESHOLD, False)
    event = setup.held_out[0]
    kept = np.concatenate(scores[: len(event.graphs)]) >= metrics.THRESHOLD
    return event_display.draw(event.name, event.whole, kept, event.from_hits)
