"""The TrackML detector's layers, as lines in the (r, z) plane in millimetres, and which of them are neighbours."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

_BEAM_SPOT = (-150.0, 0.0, 150.0)  # z of the rays that find neighbours
_RAYS = 1500
_FAR = 5000.0


@dataclass(frozen=True)
class Layer:
    """A barrel lies at one r and reaches along z. A disk lies at one z and reaches along r."""

    volume: int
    number: int
    is_barrel: bool
    at: float
    reach: tuple[float, float]

    def crossing(self, start: Floats, end: Floats, margin: float = 0.0) -> Floats:
        """How far along each line, from 0 to 1, it passes through this layer; else NaN. Points are (r, z) rows."""
        across, along = (0, 1) if self.is_barrel else (1, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            share = (self.at - start[across]) / (end[across] - start[across])
            place = start[along] + share * (end[along] - start[along])
        inside = (share > 0) & (share < 1) & (place > self.reach[0] + margin) & (place < self.reach[1] - margin)
        return np.where(inside, share, np.nan)


def _barrels(volume: int, radii: tuple[int, ...], half_length: int) -> list[Layer]:
    return [Layer(volume, 2 * at, True, r, (-half_length, half_length)) for at, r in enumerate(radii, 1)]


def _disks(volumes: tuple[int, int], places: tuple[int, ...], reach: tuple[int, int]) -> list[Layer]:
    sides = zip(volumes, (sorted(-z for z in places), places), strict=True)
    return [Layer(volume, 2 * at, False, z, reach) for volume, side in sides for at, z in enumerate(side, 1)]


_STRIP_DISKS = (1220, 1500, 1800, 2150, 2550, 2950)
LAYERS = (
    *_barrels(8, (32, 72, 116, 172), 491),
    *_barrels(13, (260, 360, 500, 660), 1083),
    *_barrels(17, (820, 1020), 1083),
    *_disks((7, 9), (600, 700, 820, 960, 1100, 1300, 1500), (30, 176)),
    *_disks((12, 14), _STRIP_DISKS, (240, 700)),
    *_disks((16, 18), _STRIP_DISKS, (755, 1020)),
)


def layer_indices(volumes: NDArray[np.int64], numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each hit's place in `LAYERS`, or -1."""
    found = np.full(len(volumes), -1)
    for at, layer in enumerate(LAYERS):
        found[(volumes == layer.volume) & (numbers == layer.number)] = at
    return found


@cache
def neighbours() -> list[tuple[int, int]]:
    """Pairs of layers, inner first, that some straight track from the beam spot crosses one after the other."""
    angles = np.tile(2 * np.arctan(np.exp(-np.linspace(-5, 5, _RAYS))), len(_BEAM_SPOT))
    start = np.stack([np.zeros_like(angles), np.repeat(_BEAM_SPOT, _RAYS)])
    end = start + _FAR * np.stack([np.sin(angles), np.cos(angles)])
    shares = np.stack([layer.crossing(start, end) for layer in LAYERS], 1)
    orders, crossed = shares.argsort(1).tolist(), np.isfinite(shares).sum(1)  # NaN sorts last
    return sorted({pair for order, count in zip(orders, crossed, strict=True) for pair in pairwise(order[:count])})
