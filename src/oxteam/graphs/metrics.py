"""Efficiency, purity and AUC of graph building and edge scoring, and joining kept edges into tracks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import roc_auc_score

from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Event, Flags, Graph, Integers

THRESHOLD = 0.5
LEAST_HITS = 3  # of a track


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def builder_metrics(events: Sequence[Event]) -> dict[str, Any] | None:
    """Of the events that were built from hits and have their truth."""
    counts: Counter[str] = Counter()
    for event in events:
        if event.built is not None and event.whole.truth is not None:
            counts.update(event.built, edges=event.whole.edges, true=int(event.whole.truth.sum()))
    if not counts:
        return None
    return {
        "efficiency": _share(counts["kept"], counts["segments"]),
        "efficiency_above_1_gev": _share(counts["fast_kept"], counts["fast_segments"]),
        "purity": _share(counts["true"], counts["edges"]),
    }


def auc(scores: Floats, truth: Flags) -> float | None:
    return float(roc_auc_score(truth, scores)) if 0 < truth.sum() < len(truth) else None


def with_truth(graphs: Sequence[Graph], scores: Sequence[Floats]) -> tuple[Floats, Flags]:
    """The scores and the truth of those graphs that have truth, end to end."""
    known = [(own, graph.truth) for graph, own in zip(graphs, scores, strict=True) if graph.truth is not None]
    joined, truth = (np.concatenate(each) for each in zip((np.empty(0), np.empty(0, bool)), *known, strict=True))
    return joined, truth


def edge_metrics(graphs: Sequence[Graph], scores: Sequence[Floats], threshold: float) -> dict[str, Any]:
    """Over the edges of those `graphs` that have truth. A figure that is not defined is None."""
    joined, truth = with_truth(graphs, scores)
    kept = joined >= threshold
    return {
        "graphs": len(graphs),
        "edges": sum(graph.edges for graph in graphs),
        "edges_with_truth": len(truth),
        "threshold": threshold,
        "auc": auc(joined, truth),
        "precision": _share((kept & truth).sum(), kept.sum()),
        "recall": _share((kept & truth).sum(), truth.sum()),
    }


def tracks(graph: Graph, kept: Flags) -> Integers:
    """Each hit's track, from 1: hits that `kept` edges connect. A hit in no track has 0."""
    nodes = len(graph.x)
    links = coo_array((np.ones(kept.sum(), dtype=bool), tuple(graph.edge_index[:, kept])), shape=(nodes, nodes))
    groups = connected_components(links, directed=False)[1]
    long_enough = np.bincount(groups) >= LEAST_HITS
    return (long_enough.cumsum() * long_enough)[groups]  # type: ignore[no-any-return]


def track_metrics(events: Sequence[Event], found: Sequence[Integers]) -> dict[str, Any]:
    """A track matches a particle if each has over half of its hits in the other."""
    counts: Counter[str] = Counter()
    for event, track_of in zip(events, found, strict=True):
        counts["found"] += (number := int(track_of.max(initial=0)))
        if (truth := event.whole.truth) is None:
            continue
        particle_of = tracks(event.whole, truth) if event.particles is None else event.particles
        names, particle, sizes = np.unique(particle_of, return_inverse=True, return_counts=True)
        findable = (names != 0) & (sizes >= LEAST_HITS)
        (track, owner), shared = np.unique(np.stack([track_of, particle]), axis=1, return_counts=True)
        majority = (2 * shared > np.bincount(track_of)[track]) & (2 * shared > sizes[owner])
        matched = majority & (track != 0) & findable[owner]
        counts.update(judged=number, particles=int(findable.sum()), matched=int(matched.sum()))
    return {
        "found": counts["found"],
        "efficiency": _share(counts["matched"], counts["particles"]),
        "purity": _share(counts["matched"], counts["judged"]),
    }
