"""Plots, as data URIs for an <img>."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from oxteam.report.page import data_uri

BLUE, PALE_BLUE, ORANGE = "#2563a8", "#b5cdea", "#d9730d"


@dataclass(frozen=True)
class Curve:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    colour: str
    dots: bool = True


def line_plot(curves: Sequence[Curve], x_label: str, y_label: str) -> str:
    figure = Figure(figsize=(5.2, 3.2), layout="constrained")
    axes = figure.subplots()
    for curve in curves:
        axes.plot(curve.x, curve.y, "o-" if curve.dots else "-", color=curve.colour, label=curve.label, markersize=4)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return as_data_uri(figure)


def as_data_uri(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return data_uri(picture.getvalue(), "image/svg+xml")
