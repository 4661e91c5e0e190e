"""From hits to graphs, by geometry alone. Truth is used only to label the edges and to judge the result."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from oxteam.errors import UserError
from oxteam.graphs.detector import LAYERS, Floats, neighbours
from oxteam.graphs.events import MAX_EDGES, Event, Flags, Graph, Integers
from oxteam.graphs.recipe import Cuts
from oxteam.graphs.trackml import Hits

FAST_GEV = 1.0
_PAIRS_AT_ONCE = 2_000_000
_MOST_PAIRS = 50 * MAX_EDGES  # between two layers, before the cuts: a minute's work
_EDGE_OF_A_LAYER = 10.0  # mm; a track that passes so near a layer's end may well have missed it
_METRE = 1000.0


def build(path: Path, hits: Hits, cuts: Cuts) -> Event:
    """Each edge goes to one sector, which takes both of its hits. So no edge is lost at a sector's border."""
    edge_index = edges_of(path, hits, cuts)
    _, phi, z = hits.positions.T
    width = 2 * np.pi / cuts.sectors
    wedges = ((phi[edge_index[0]] + np.pi) // width).astype(np.int64) % cuts.sectors
    sectors = 2 * wedges + (z[edge_index[1]] < z[edge_index[0]])
    order = sectors.argsort(kind="stable")
    edge_index, (present, starts) = edge_index[:, order], np.unique(sectors[order], return_index=True)

    graphs = []
    for sector, own in zip(present, np.split(edge_index, starts[1:], 1), strict=False):
        members, renumbered = np.unique(own, return_inverse=True)
        x = hits.positions[members]
        x[:, 1] = _wrapped(x[:, 1] + np.pi - (sector // 2 + 0.5) * width)
        x /= (_METRE, width / 2, -_METRE if sector % 2 else _METRE)  # mirrored, so that all sectors look alike
        graphs.append(Graph(x.astype(np.float32), renumbered.reshape(2, -1).astype(np.int32), _truth(hits, own)))
    whole = Graph(hits.positions.astype(np.float32), edge_index.astype(np.int32), _truth(hits, edge_index))
    return Event(path, hits.ids, whole, graphs, True, hits.particles, _efficiency_counts(hits, edge_index), hits)


def _wrapped(angles: Floats) -> Floats:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def _truth(hits: Hits, edge_index: Integers) -> Flags | None:
    if hits.particles is None:
        return None
    source, target = hits.particles[edge_index]
    return (source == target) & (source != 0)  # type: ignore[no-any-return]


def edges_of(path: Path, hits: Hits, cuts: Cuts) -> Integers:
    r, phi, z = np.ascontiguousarray(hits.positions.T)
    by_phi = np.lexsort((hits.ids, phi))  # so the file's order does not matter
    on_layer = [by_phi[hits.layers[by_phi] == at] for at in range(len(LAYERS))]
    found: list[Integers] = [np.empty((2, 0), np.int64)]
    count = 0
    for inner, outer in neighbours():
        for source, target in _near_in_phi(path, on_layer[inner], on_layer[outer], r, phi, cuts.phi_slope):
            dr, dz = r[target] - r[source], z[target] - z[source]
            straight = (dr > 0) & (abs(_wrapped(phi[target] - phi[source])) <= cuts.phi_slope * dr)
            pairs = np.stack([source, target])[:, straight & (abs(z[source] * dr - r[source] * dz) <= cuts.z0 * dr)]
            start, end = (np.stack([r[ends], z[ends]]) for ends in pairs)
            clear = np.ones(pairs.shape[1], dtype=bool)
            for layer in set(LAYERS) - {LAYERS[inner], LAYERS[outer]}:
                clear &= np.isnan(layer.crossing(start, end, _EDGE_OF_A_LAYER))
            found.append(pairs[:, clear])
            if (count := count + int(clear.sum())) > MAX_EDGES:
                raise _too_many(path)
    return np.concatenate(found, 1)


def _near_in_phi(
    path: Path, inner: Integers, outer: Integers, r: Floats, phi: Floats, slope: float
) -> Iterator[tuple[Integers, Integers]]:
    """Every pair that might pass the cut on phi, a bounded number at a time. `outer` is in the order of phi."""
    if not (len(inner) and len(outer)):
        return
    around = np.concatenate([phi[outer] + turn * 2 * np.pi for turn in (-1, 0, 1)])
    reach = np.clip(slope * (r[outer].max() - r[inner]), 0, np.pi) + 1e-9
    first = around.searchsorted(phi[inner] - reach)
    counts = np.minimum(around.searchsorted(phi[inner] + reach) - first, len(outer))
    if counts.sum() > _MOST_PAIRS:
        raise _too_many(path)
    for part in np.array_split(np.arange(len(inner)), 1 + counts.sum() // _PAIRS_AT_ONCE):
        places = runs(first[part], counts[part])
        yield inner[part].repeat(counts[part]), outer[places % len(outer)]


def runs(starts: Integers, lengths: Integers) -> Integers:
    """`range(start, start + length)` for each, end to end."""
    return np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)  # type: ignore[no-any-return]


def _too_many(path: Path) -> UserError:
    return UserError(f"{path} gives over {MAX_EDGES:,} edges, the limit for an event. Lower --phi-slope or --z0.")


def _efficiency_counts(hits: Hits, edge_index: Integers) -> dict[str, int] | None:
    if hits.particles is None:
        return None
    segments = _true_segments(hits, hits.particles)
    kept = np.isin(segments[0] * len(hits.ids) + segments[1], edge_index[0] * len(hits.ids) + edge_index[1])
    fast = np.zeros_like(kept) if hits.momenta is None else hits.momenta[segments[0]] > FAST_GEV
    counted = {"segments": np.ones_like(kept), "kept": kept, "fast_segments": fast, "fast_kept": fast & kept}
    return {name: int(flags.sum()) for name, flags in counted.items()}


def _true_segments(hits: Hits, particles: Integers) -> Integers:
    """Every pair of one particle's hits on one layer and on the next that it left a hit on, neighbours or not."""
    real = np.flatnonzero(particles)
    owners = np.unique(particles[real], return_inverse=True)[1]
    keys, stop_of, sizes = np.unique(owners * len(LAYERS) + hits.layers[real], return_inverse=True, return_counts=True)
    # A stop is one particle's hits on one layer. Each particle's stops are sorted by radius.
    stops = np.lexsort((np.bincount(stop_of, hits.positions[real, 0]) / sizes, keys // len(LAYERS)))
    goes_on = np.diff(keys[stops] // len(LAYERS)) == 0
    following = np.full(len(keys), -1)
    following[stops[:-1][goes_on]] = stops[1:][goes_on]
    next_stop = following[stop_of]
    counts = np.where(next_stop < 0, 0, sizes[next_stop])
    by_stop = real[stop_of.argsort(kind="stable")]
    return np.stack([real.repeat(counts), by_stop[runs((sizes.cumsum() - sizes)[next_stop], counts)]])
