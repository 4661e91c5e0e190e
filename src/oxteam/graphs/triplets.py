"""Triplets of hits that could lie on one helix from the beam, and their features, which ignore turns and mirrors."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oxteam.errors import UserError
from oxteam.graphs import building
from oxteam.graphs.detector import LAYERS, Floats
from oxteam.graphs.events import Flags, Integers
from oxteam.graphs.recipe import Cuts
from oxteam.graphs.trackml import Hits

MAX_TRIPLETS = 20_000_000
_CUTS = Cuts(phi_slope=0.0012, z0=250.0)  # down to 0.25 GeV, from anywhere in the beam spot
_ETA_WINDOW = 0.05
_CURVATURE_WINDOW = 1.2e-3  # a millimetre; a particle of 1 GeV has 6e-4
_PAIRS_AT_ONCE = 200_000


@dataclass(frozen=True)
class Triplets:
    hits: Integers  # (3, triplets), from the inside out
    pairs: Integers  # (2, triplets): a number for the inner pair, and for the outer one
    curvature: Floats  # of the circle through the three
    features: Floats  # (triplets, features)

    def __len__(self) -> int:
        return len(self.curvature)

    def truth(self, particles: Integers) -> Flags:
        a, b, c = particles[self.hits]
        return (a == b) & (b == c) & (a != 0)  # type: ignore[no-any-return]


def triplets_of(path: Path, hits: Hits) -> Triplets:
    pairs = building.edges_of(path, hits, _CUTS)
    curvature, eta, z0, length = _helices(hits.positions, *pairs)
    inner, outer = _joined(path, pairs, curvature, eta)
    members = np.stack([pairs[0, inner], pairs[1, inner], pairs[1, outer]])
    r, phi, z = np.moveaxis(hits.positions[members], 2, 0)
    points = r * np.exp(1j * phi)
    first, second, across = points[1] - points[0], points[2] - points[1], points[2] - points[0]
    own = 2 * (first.conj() * second).imag / abs(first * second * across)
    overall = _helices(hits.positions, members[0], members[2])[0]
    turn, rise = np.where(overall < 0, -1, 1), np.where(eta[inner] < 0, -1, 1)
    bends = [turn * difference / 6e-4 for difference in (curvature[outer] - curvature[inner], own - overall)]
    kinks = [*bends, 10 * rise * (eta[outer] - eta[inner])]
    softness = abs(overall) / 6e-4 + 0.1  # scattering grows with it
    features = [
        *np.log(r / 80),
        *np.arcsinh(rise * z / 400),
        *np.array([layer.is_barrel for layer in LAYERS])[hits.layers[members]],
        *np.log(length[[inner, outer]] / 30),
        np.log(softness),
        abs(eta[inner]) / 2,
        rise * z0[inner] / 60,
        *(np.arcsinh(50 * kink / softness) / 2 for kink in kinks),
        *(np.log(abs(kink) + 2e-3) / 2 + 1 for kink in kinks),
    ]
    return Triplets(members, np.stack([inner, outer]), own, np.stack(features, 1, dtype=np.float32))


def _helices(positions: Floats, inner: Integers, outer: Integers) -> tuple[Floats, Floats, Floats, Floats]:
    """Of the helix from the beam through each pair: its curvature, eta, z at the beam, and arc between the two."""
    (r1, phi1, z1), (r2, phi2, z2) = positions[inner].T, positions[outer].T
    chord = abs(r2 * np.exp(1j * (phi2 - phi1)) - r1)
    curvature = 2 * np.sin(phi2 - phi1) / chord

    def arc(chord: Floats) -> Floats:
        return chord / np.sinc(np.arcsin(np.clip(curvature * chord / 2, -1, 1)) / np.pi)  # type: ignore[no-any-return]

    slope = (z2 - z1) / arc(chord)
    return curvature, np.arcsinh(slope), z1 - slope * arc(r1), arc(chord)


def _joined(path: Path, pairs: Integers, curvature: Floats, eta: Floats) -> tuple[Integers, Integers]:
    """Each pair with each that starts where it ends, and goes on in about the same way."""
    starts, ends = pairs * 32.0 + np.clip(eta, -15, 15)  # so that one search finds both the hit and the direction
    order = starts.argsort(kind="stable")
    first, stop = (starts[order].searchsorted(ends + side * _ETA_WINDOW) for side in (-1, 1))
    found, total = [np.empty((2, 0), np.int64)], 0
    for start in range(0, len(eta), _PAIRS_AT_ONCE):
        some = np.arange(start, min(start + _PAIRS_AT_ONCE, len(eta)))
        counts = stop[some] - first[some]
        if (total := total + counts.sum()) > MAX_TRIPLETS:
            raise UserError(f"{path} gives over {MAX_TRIPLETS:,} triplets of hits, the limit. Cut it into wedges.")
        inner, outer = some.repeat(counts), order[building.runs(first[some], counts)]
        found.append(np.stack([inner, outer])[:, abs(curvature[inner] - curvature[outer]) < _CURVATURE_WINDOW])
    inner, outer = np.concatenate(found, 1)
    return inner, outer
