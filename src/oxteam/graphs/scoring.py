"""`oxteam tracks score`: a finished run's answers for other events."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from oxteam import storage
from oxteam.graphs import event_display, metrics
from oxteam.graphs.dataset import EdgeScorer, GraphDataset
from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Event, Graph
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
        joined = (
            infer(model, rows, 1, team, progress, "scoring")
            if team
            else infer_here(model, rows, 1, device, progress, "scoring")
        )
    return _split(joined.numpy(), graphs)


def score(
    model: TrackingModel, events: Sequence[Event], out: Path, threshold: float, team: Team | None, device: str | None
) -> dict[str, Any]:
    """Writes the scores to `out`, and the tracks and a picture beside it. Returns what `--json` prints."""
    for kind in {event.from_hits for event in events} - set(model.from_hits):
        say(f"The model learnt from {_KINDS[not kind]}, so it may do badly on {_KINDS[kind]}.")
    graphs, wholes = [graph for event in events for graph in event.graphs], [event.whole for event in events]
    scores = _split(np.concatenate([np.empty(0), *score_graphs(model.network, graphs, team, device)]), wholes)
    tracks = [metrics.tracks(whole, own >= threshold) for whole, own in zip(wholes, scores, strict=True)]

    def edge_lines(at: int) -> Iterable[str]:
        sources, targets = events[at].hit_ids[wholes[at].edge_index].tolist()
        return map("{},{},{:.9g}".format, sources, targets, scores[at].tolist())

    def hit_lines(at: int) -> Iterable[str]:
        return map("{},{}".format, events[at].hit_ids.tolist(), tracks[at].tolist())

    files = {"scores": out} | {
        name: out.with_name(f"{out.stem}-{ending}")
        for name, ending in (("tracks", "tracks.csv"), ("picture", "event.png"))
    }
    _write(files["scores"], "graph,source,target,score", events, edge_lines)
    _write(files["tracks"], "graph,hit,track", events, hit_lines)
    with storage.replacing(files["picture"]) as draft:
        draft.write_bytes(event_display.draw(events[0].name, wholes[0], scores[0] >= threshold, events[0].from_hits))
    return metrics.edge_metrics(wholes, scores, threshold) | {
        "builder": metrics.builder_metrics(events),
        "tracks": metrics.track_metrics(events, tracks),
        "files": {name: str(path) for name, path in files.items()},
    }


def _split(scores: Floats, graphs: Sequence[Graph]) -> list[Floats]:
    return np.split(scores, np.cumsum([graph.edges for graph in graphs])[:-1])


def _write(path: Path, header: str, events: Sequence[Event], lines_of: Callable[[int], Iterable[str]]) -> None:
    with (
        storage.replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.write(f"{header}\n")
        for at, event in enumerate(events):
            name = csv_text([[event.name]]).removesuffix("\n")
            file.writelines(f"{name},{line}\n" for line in lines_of(at))
