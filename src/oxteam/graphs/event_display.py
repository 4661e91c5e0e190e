"""An event from the side and along the beam, with the edges that the network kept."""

import io

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from oxteam.graphs.events import Flags, Graph
from oxteam.report.plots import BLUE, ORANGE

_LEGIBLE_HITS = 2500  # in one view
_GREY, _INK = "#b9c0ca", "#1c2430"


def draw(name: str, graph: Graph, kept: Flags, in_millimetres: bool) -> bytes:
    """A PNG. Of a dense event, each view shows a slice."""
    r, phi, z = graph.x.T
    kinds = [("kept", kept, BLUE)]
    if (truth := graph.truth) is not None:
        kinds = [
            ("true, missed", truth & ~kept, _GREY),
            ("false, kept", kept & ~truth, ORANGE),
            ("true, kept", kept & truth, BLUE),
        ]
    unit = " (mm)" if in_millimetres else " (scaled)"
    end_on = (r * np.cos(phi), r * np.sin(phi), "x", "y") if in_millimetres else (phi, r, "phi", "r")
    views = (
        ("from the side", "a wedge in phi", abs(phi), (z, r, "z", "r")),
        ("along the beam", "the most central hits", abs(np.arctan2(z, r)), end_on),
    )

    figure = Figure(figsize=(13, 5.6), layout="constrained")
    panels = figure.subplots(1, 2, width_ratios=(3, 2))
    for axes, (title, part, remoteness, (across, up, x_name, y_name)) in zip(panels, views, strict=True):
        shown = np.zeros(len(r), dtype=bool)
        shown[remoteness.argsort()[:_LEGIBLE_HITS]] = True
        touching, points = shown[graph.edge_index].any(0), np.stack([across, up], 1)
        for kind, chosen, colour in kinds:
            lines = list(points[graph.edge_index[:, chosen & touching].T])
            axes.add_collection(LineCollection(lines, colors=colour, linewidths=0.7, label=f"{kind}: {chosen.sum():,}"))
        axes.scatter(*points[shown].T, s=2, color=_INK, linewidths=0, zorder=3)
        axes.set(title=title if shown.all() else f"{title}: {part}", xlabel=x_name + unit, ylabel=y_name + unit)
        axes.spines[["top", "right"]].set_visible(False)
    if in_millimetres:
        panels[1].set_aspect("equal", adjustable="datalim")
    figure.suptitle(f"{name}: {len(r):,} hits, {graph.edges:,} edges", parse_math=False)
    legend = figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    for line in legend.get_lines():
        line.set_linewidth(2.5)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()
