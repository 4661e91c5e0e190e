"""Decision trees on binned inputs, grown a level at a time from histograms of gradients.

Libraries grow trees from rows. These need only the histograms, which may be sums over parties.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from oxteam.federate.net.wire import Array, Arrays

DEPTH = 5
_RIDGE = 3.0  # added to a leaf's curvature
_GAIN_A_CATEGORY = 0.6  # what sorting one more useless category gains, in units of the gradients' dispersion
_CATEGORY_RIDGE = 10.0
_TIE = 1e-4  # gains this close count as equal, so that rounding does not decide between them


@dataclass(frozen=True)
class Bins:
    """For each input, its number of bins, and whether they are in order. Bin 0 is for a missing value."""

    sizes: Array
    is_ordered: Array

    @property
    def starts(self) -> Array:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def total(self) -> int:
        return int(self.sizes.sum())


@dataclass(frozen=True)
class Trees:
    """One round's trees, one for each output. Node n has the children 2n + 1 and 2n + 2."""

    inputs: Array  # (trees, nodes): what each node looks at
    masks: Array  # (trees, nodes, bytes): a bit for each bin that goes left; none, at a node that does not split
    leaves: Array  # (trees, 2 ** DEPTH)

    @classmethod
    def empty(cls, trees: int, bins: Bins) -> Self:
        nodes, width = 2**DEPTH - 1, -(-int(bins.sizes.max()) // 8)
        masks = np.zeros((trees, nodes, width), np.uint8)
        return cls(np.zeros((trees, nodes), np.int32), masks, np.zeros((trees, nodes + 1), np.float32))

    def descend(self, tree: int, codes: Array, nodes: Array) -> Array:
        """From each row's node to its child. `codes` are the rows' bins."""
        own = codes[np.arange(len(codes)), self.inputs[tree][nodes]]
        return 2 * nodes + 2 - np.unpackbits(self.masks[tree], axis=1)[nodes, own]


def stacked(forest: list[Trees]) -> Arrays:
    return (
        {f"forest/{name}": np.stack([vars(each)[name] for each in forest]) for name in vars(forest[0])}
        if forest
        else {}
    )


def unstacked(arrays: Arrays) -> list[Trees]:
    parts = [arrays.get(f"forest/{name}", ()) for name in ("inputs", "masks", "leaves")]
    return [Trees(*each) for each in zip(*parts, strict=True)]


def histogram_shape(trees: int, level: int, bins: Bins) -> tuple[int, ...]:
    """Sums of gradient and curvature, for the root or a level's left children.

    The root's last bin has the sum of the squared gradients, and the loss.
    """
    return trees, max(1, 2**level // 2), bins.total + 1, 2


def grow(
    histograms: Callable[[Trees, int], Array], trees: int, bins: Bins, rate: float, least: float
) -> tuple[Trees, float]:
    """New trees, and the loss before them. `least` is the curvature that a leaf needs."""
    grown = Trees.empty(trees, bins)
    sums = histograms(grown, 0).astype(np.float64)
    (squares, losses), root = sums[:, 0, -1].T, sums[:, 0, : bins.sizes[0]].sum(axis=1)
    dispersion = squares / (root[:, 1] + 1e-12) + 1e-12
    totals = root[:, None]  # (trees, a level's nodes, 2)
    for level in range(DEPTH):
        if level:
            has_split = grown.masks[:, 2**level // 2 - 1 : 2**level - 1].any()
            left = histograms(grown, level) if has_split else np.zeros_like(sums)
            sums = _interleaved(left, sums - left)
        left_totals = np.zeros_like(totals)
        for tree in range(trees):
            nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
            inputs, goes_left, left_totals[tree] = _best_splits(sums[tree], totals[tree], bins, dispersion[tree], least)
            grown.inputs[tree, nodes], grown.masks[tree, nodes] = inputs, np.packbits(goes_left, axis=1)
        totals = _interleaved(left_totals, totals - left_totals)
    shift = _step(root)[:, None]  # taken whole, as an intercept needs no caution
    grown.leaves[:] = shift + rate * (_step(totals) - shift)
    return grown, float(losses.sum())


def _step(totals: Array) -> Array:
    return -totals[..., 0] / (np.maximum(totals[..., 1], 0) + _RIDGE)


def _interleaved(left: Array, right: Array) -> Array:
    return np.stack([left, right], axis=2).reshape(len(left), -1, *left.shape[2:])


def _best_splits(sums: Array, totals: Array, bins: Bins, dispersion: float, least: float) -> tuple[Array, Array, Array]:
    """For each node: its input, the bins that go left, and their totals."""
    nodes = np.arange(len(sums))
    best, inputs = np.zeros(len(sums)), np.zeros(len(sums), np.int32)
    goes_left, left_totals = np.zeros((len(sums), int(bins.sizes.max())), bool), np.zeros_like(totals)
    for at, (start, size, is_ordered) in enumerate(zip(bins.starts, bins.sizes, bins.is_ordered, strict=True)):
        own = sums[:, start : start + size]
        if is_ordered:  # missing values may go either way
            orders = [np.roll(np.arange(size), shift) for shift in ((-1, 0) if (own[:, 0, 1] > 1e-6).any() else (-1,))]
            orders, allowance = [np.broadcast_to(order, own.shape[:2]) for order in orders], 0.0
        else:
            orders = [np.argsort((own[..., 0] / (own[..., 1] + _CATEGORY_RIDGE)).round(5), axis=1, kind="stable")]
            allowance = _GAIN_A_CATEGORY * np.maximum((own[..., 1] > 1e-3).sum(axis=1) - 2, 0)
        for order in orders:
            left = np.cumsum(own[nodes[:, None], order], axis=1)
            right = totals[:, None] - left
            gains = _score(left) + _score(right) - _score(totals)[:, None]
            gains[np.minimum(left[..., 1], right[..., 1]) < least] = 0
            cuts = (gains >= (1 - _TIE) * gains.max(axis=1, keepdims=True) - _TIE).argmax(axis=1)
            gain = gains[nodes, cuts] / dispersion - allowance
            for node in np.flatnonzero(gain > (1 + _TIE) * best + _TIE):
                best[node], inputs[node], left_totals[node] = gain[node], at, left[node, cuts[node]]
                goes_left[node] = False
                goes_left[node, order[node, : cuts[node] + 1]] = True
    return inputs, goes_left, left_totals


def _score(totals: Array) -> Array:
    return -totals[..., 0] * _step(totals)
