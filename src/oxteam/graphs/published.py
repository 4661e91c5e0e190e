"""The measure that papers on TrackML report: how many of the faster particles are found, and their fake tracks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxteam.graphs.detector import LAYERS, Floats
from oxteam.graphs.events import Event, Flags, Integers
from oxteam.graphs.trackml import Hits

MAX_ETA = 4.0
_LEAST_LAYERS = 3


@dataclass(frozen=True)
class Outcomes:
    """Of each particle that crosses enough layers within `MAX_ETA`, however slow."""

    pt: Floats
    eta: Floats
    is_found: Flags
    fakes: Integers  # tracks that match nothing, and have more of this particle's hits than of any other's

    def figures(self, min_pt: float) -> dict[str, Any]:
        counted = self.pt > min_pt
        particles, found, fakes = (int(each[counted].sum()) for each in (counted, self.is_found, self.fakes))
        return {
            "min_pt": min_pt,
            "particles": particles,
            "found": found,
            "fakes": fakes,
            "efficiency": found / particles if particles else None,
            "fake_rate": fakes / (fakes + found) if fakes + found else None,
        }


def outcomes(events: Sequence[Event], tracks: Sequence[Integers]) -> Outcomes | None:
    """Over the events whose particles' momenta are known."""
    known = [
        _of_event(event.hits, track_of)
        for event, track_of in zip(events, tracks, strict=True)
        if event.hits and event.hits.etas is not None
    ]
    return Outcomes(*map(np.concatenate, zip(*known, strict=True))) if known else None


def _of_event(hits: Hits, track_of: Integers) -> tuple[Floats, Floats, Flags, Integers]:
    assert hits.particles is not None and hits.momenta is not None and hits.etas is not None
    names, first_hit, particle, sizes = np.unique(hits.particles, True, True, True)
    layers = np.bincount(np.unique(particle * len(LAYERS) + hits.layers) // len(LAYERS), minlength=len(names))
    pt, eta = hits.momenta[first_hit], hits.etas[first_hit]
    counts = (names != 0) & (layers >= _LEAST_LAYERS) & (abs(eta) < MAX_ETA)

    (track, owner), shared = np.unique(np.stack([track_of, particle])[:, track_of > 0], axis=1, return_counts=True)
    order = np.lexsort((pt[owner], shared, track))  # a tie goes to the faster particle, so that no fake is hidden
    main = order[np.diff(track[order], append=-1) != 0]
    track, owner, shared = track[main], owner[main], shared[main]
    matches = (2 * shared > np.bincount(track_of)[track]) & (2 * shared > sizes[owner])
    found, fakes = (np.bincount(owner[chosen], minlength=len(names)) for chosen in (matches, ~matches))
    return pt[counts], eta[counts], found[counts] > 0, fakes[counts]
