"""The report's plots."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from oxteam.bench import tables
from oxteam.report.plots import BLUE, ORANGE, as_data_uri

_COLOURS = {
    "matrix product": BLUE,
    "segment sum": ORANGE,
    "gather": "#2f9e6e",
    "concatenation": "#b0428f",
    "the rest": "#8a94a1",
}
_NAMED_SHARE = 0.02  # of the step
_MOST_NAMES = 18


def time_by_kind(workloads: Sequence[Mapping[str, Any]]) -> str:
    figure = Figure(figsize=(9.5, 1.1 + 0.42 * len(workloads)), layout="constrained")
    axes, titles, left = figure.subplots(), list(map(tables.title, workloads)), np.zeros(len(workloads))
    for kind, colour in _COLOURS.items():
        widths = np.array([1e3 * workload["kinds"][kind] for workload in workloads])
        axes.barh(titles, widths, 0.65, left, color=colour, label=kind)
        left += widths
    steps = [1e3 * workload["step_seconds"]["median"] for workload in workloads]
    axes.plot(steps, titles, "k|", markersize=22, markeredgewidth=2, label="the step as timed")
    axes.set(xlabel="ms", xlim=(0, 1.03 * max(*left, *steps)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=6, frameon=False, markerscale=0.5)
    return as_data_uri(figure)


def roofline(device: Mapping[str, Any], workload: Mapping[str, Any]) -> str:
    """A dot's area is its operator's share of the step."""
    figure = Figure(figsize=(7.2, 4.2), layout="constrained")
    axes, operators = figure.subplots(), tables.notable(workload)
    peak, bandwidth = device["peak_flops"] / 1e9, device["bandwidth"] / 1e9
    x, y = (np.array([op["operations"] / op[key] for op in operators]) for key in ("bytes", "seconds"))
    y, shares = y / 1e9, np.array([op["seconds"] for op in operators]) / workload["step_seconds"]["median"]
    along = np.array([x.min(initial=0.1) / 3, peak / bandwidth, 4 * x.max(initial=peak / bandwidth)])
    axes.loglog(along, np.minimum(peak, bandwidth * along), "k-", linewidth=1.2)
    axes.scatter(x, y, 12 + 900 * shares, [_COLOURS[op["kind"]] for op in operators], alpha=0.75, linewidths=0)
    bottom, top = min(y.min(initial=peak), bandwidth * along[0]) / 2, 2.5 * y.max(initial=peak)
    axes.set_title(tables.title(workload), parse_math=False)
    axes.set(xlabel="operations a byte", ylabel="G operations/s", ylim=(bottom, top))

    # Names stand in a column beside the plot, evenly spaced and in the order of their dots' heights.
    named = [at for at in (-y).argsort() if shares[at] >= _NAMED_SHARE][:_MOST_NAMES]
    for place, at in enumerate(named):
        thread = {"arrowstyle": "-", "color": "#c3c9d1", "linewidth": 0.6, "relpos": (0, 0.5)}
        height, name = 1 - (place + 0.5) / max(len(named), _MOST_NAMES // 2), tables.short_name(operators[at])
        axes.annotate(
            name, (x[at], y[at]), (1.03, height), textcoords="axes fraction", fontsize=8, va="center", arrowprops=thread
        )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{value:,g}")
        axis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    keys = [Line2D([], [], color=colour, marker="o", linestyle="", label=kind) for kind, colour in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=8)
    return as_data_uri(figure)
