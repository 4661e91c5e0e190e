"""How well tracks and edges were found: efficiency against momentum and eta, and the edges' ROC curve."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy.stats import binomtest
from sklearn.metrics import roc_curve

from oxteam.graphs import metrics
from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Flags
from oxteam.graphs.published import MAX_ETA, Outcomes
from oxteam.report.plots import BLUE, ORANGE

_PT_EDGES = np.array([0.1, 0.15, 0.2, 0.3, 0.45, 0.65, 0.9, 1.3, 2, 3, 5, 10])


def draw(scores: Floats, truth: Flags, outcomes: Outcomes | None, min_pt: float) -> bytes | None:
    """A PNG, of whichever of the three the truth allows."""
    auc = metrics.auc(scores, truth)
    if not (panels := 2 * (outcomes is not None) + (auc is not None)):
        return None
    figure = Figure(figsize=(4.4 * panels, 3.8), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    if outcomes:
        _efficiency(axes[0], outcomes.pt.clip(None, _PT_EDGES[-1]), outcomes.is_found, _PT_EDGES)
        axes[0].axvline(min_pt, color=ORANGE, linestyle="--", linewidth=1)
        axes[0].set(xscale="log", xlabel="transverse momentum (GeV)", title="Particles found")
        axes[0].xaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes[0].xaxis.set_minor_formatter(NullFormatter())
        fast = outcomes.pt > min_pt
        _efficiency(axes[1], outcomes.eta[fast], outcomes.is_found[fast], np.linspace(-MAX_ETA, MAX_ETA, 17))
        axes[1].set(xlabel="eta", title=f"Particles found, above {min_pt:g} GeV")
    if auc is not None:
        axes[-1].plot(*roc_curve(truth, scores)[:2], color=BLUE)
        axes[-1].set(xlabel="share of false edges kept", ylabel="share of true edges kept", ylim=(0, 1.03))
        axes[-1].set(title=f"The network's edges: AUC {auc:.4f}")
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()


def _efficiency(axes: Axes, values: Floats, is_found: Flags, edges: Floats) -> None:
    """With a bar of one standard error, which is Wilson's interval."""
    totals, found = (np.histogram(values[chosen], edges)[0] for chosen in (slice(None), is_found))
    for at in np.flatnonzero(totals):
        interval = binomtest(found[at], totals[at]).proportion_ci(0.68, "wilson")
        middle, share = (edges[at] + edges[at + 1]) / 2, found[at] / totals[at]
        axes.plot(edges[at : at + 2], [share, share], [middle, middle], interval, color=BLUE, linewidth=1.3)
    axes.set(ylabel="efficiency", ylim=(0, 1.03))
