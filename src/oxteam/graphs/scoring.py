"""`oxteam tracks score`: a finished run's answers for other events."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from oxteam import storage
from oxteam.graphs import charts, event_display, metrics, published
from oxteam.graphs.dataset import EdgeScorer, GraphDataset
from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Event, Graph, Integers
from oxteam.graphs.model_file import TrackingModel
from oxteam.graphs.network import InteractionNetwork
from oxteam.report.progress import Progress, say
from oxteam.tables import csv_text
from oxteam.team.team import Team
from oxteam.train.inference import infer, infer_here

_KINDS = {True: "TrackML hits", False: "HEP.TrkX graphs"}


def score_graphs(
    network: InteractionNetwork, graphs: Sequence[Graph], team: Team | None, device: str | None
) -> list[Floats]:
    """Each graph's probabilities, one an edge."""
    if not graphs:
        return []
    model, rows = EdgeScorer(network), GraphDataset([replace(graph, truth=None) for graph in graphs])
    with Progress() as progress:
        if team:
            joined = infer(model, rows, 1, team, progress, "scoring")
        else:
            joined = infer_here(model, rows, 1, device, progress, "scoring")
    return _split(joined.numpy(), graphs)


def score(
    model: TrackingModel,
    events: Sequence[Event],
    out: Path,
    threshold: float,
    team: Team | None,
    device: str | None,
    min_pt: float,
) -> dict[str, Any]:
    """Writes the scores to `out`, and the tracks and pictures beside it. Returns what `--json` prints."""
    for kind in {event.from_hits for event in events} - set(model.from_hits):
        say(f"The model learnt from {_KINDS[not kind]}, so it may do badly on {_KINDS[kind]}.")
    graphs, wholes = [graph for event in events for graph in event.graphs], [event.whole for event in events]
    scores = _split(np.concatenate([np.empty(0), *score_graphs(model.network, graphs, team, device)]), wholes)
    with Progress() as progress:
        tracks = [
            model.finder.tracks(event, threshold)
            if model.finder and event.hits
            else metrics.tracks(event.whole, own >= threshold)
            for event, own in progress.track("finding tracks", zip(events, scores, strict=True), len(events))
        ]
    endings = "tracks.csv", "event.png", "quality.png"
    tracks_file, picture, plots = (out.with_name(f"{out.stem}-{ending}") for ending in endings)
    _write(out, "graph,source,target,score", events, map(_edge_lines, events, scores))
    _write(tracks_file, "graph,hit,track", events, map(_hit_lines, events, tracks))
    with storage.replacing(picture) as draft:
        draft.write_bytes(event_display.draw(events[0].name, wholes[0], scores[0] >= threshold, events[0].from_hits))
    files = {"scores": str(out), "tracks": str(tracks_file), "picture": str(picture)}
    outcomes = published.outcomes(events, tracks)
    if quality := charts.draw(*metrics.with_truth(wholes, scores), outcomes, min_pt):
        with storage.replacing(plots) as draft:
            draft.write_bytes(quality)
        files["plots"] = str(plots)
    return metrics.edge_metrics(wholes, scores, threshold) | {
        "builder": metrics.builder_metrics(events),
        "tracks": metrics.track_metrics(events, tracks),
        "published": outcomes.figures(min_pt) if outcomes else None,
        "files": files,
    }


def _split(scores: Floats, graphs: Sequence[Graph]) -> list[Floats]:
    return np.split(scores, np.cumsum([graph.edges for graph in graphs])[:-1])


def _edge_lines(event: Event, scores: Floats) -> Iterable[str]:
    sources, targets = event.hit_ids[event.whole.edge_index].tolist()
    return map("{},{},{:.9g}".format, sources, targets, scores.tolist())


def _hit_lines(event: Event, tracks: Integers) -> Iterable[str]:
    return map("{},{}".format, event.hit_ids.tolist(), tracks.tolist())


def _write(path: Path, header: str, events: Sequence[Event], lines_by_event: Iterable[Iterable[str]]) -> None:
    with (
        storage.replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.write(f"{header}\n")
        for event, lines in zip(events, lines_by_event, strict=True):
            name = csv_text([[event.name]]).removesuffix("\n")
            file.writelines(f"{name},{line}\n" for line in lines)
