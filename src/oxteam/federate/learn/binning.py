"""Bins for trees. Parties that share columns add up their counts on a fixed grid, which gives all the same edges."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from oxteam.federate.learn.trees import Bins
from oxteam.federate.net.wire import Array

GRID, _CELLS_A_UNIT = 8192, 100
MOST_INPUTS = 1000
_MOST_EDGES, _MOST_GROUPS = 127, 1024


def on_grid(values: Array, mean: float = 0, scale: float = 1) -> Array:
    """A cell spans about 1% of the distance to the mean, or to zero, near which most rows of a heavy tail lie."""
    around_mean, around_zero = np.arcsinh(64 * (values - mean) / scale), np.arcsinh(1e7 * values / scale)
    return np.clip((around_mean + around_zero) * _CELLS_A_UNIT + GRID / 2, 0, GRID - 1)


def grid_counts(inputs: Array, categories: Array, least: int) -> Array:
    """For each input that is a number: its values in groups of at least `least`, each counted at its mean."""
    counts = np.zeros((inputs.shape[1], GRID))
    for own, values in zip(counts, inputs.T, strict=True):
        known = np.sort(values[~np.isnan(values)])
        if groups := min(len(known) // least, _MOST_GROUPS):
            starts = np.arange(groups) * len(known) // groups
            sizes = np.diff(starts, append=len(known))
            own += np.bincount((np.add.reduceat(known, starts, dtype=float) / sizes).astype(int), sizes, GRID)
    return counts[categories == 0]


@dataclass(frozen=True)
class Binning:
    categories: Array  # for each input, its number of categories, or 0 if it is a number
    lookup: Array  # for each number, the bin of each cell of the grid

    @classmethod
    def of(cls, categories: Array, counts: Array) -> Self:
        lookup = np.zeros(counts.shape, np.uint8)
        for bins, own in zip(lookup, counts, strict=True):
            used = np.flatnonzero(own > 0.5)
            # A value that most rows have, such as zero, must not take the bins that the others need.
            mass = np.cumsum(np.minimum(own[used], own.sum() / _MOST_GROUPS))
            cuts = np.arange(len(used) - 1)
            if len(cuts) > _MOST_EDGES:
                cuts = np.unique(np.searchsorted(mass[:-2], np.linspace(0, mass[-1], _MOST_EDGES + 2)[1:-1]))
            bins[:] = 1 + np.searchsorted((used[cuts] + used[cuts + 1]) / 2, np.arange(GRID))
        return cls(categories, lookup)

    @property
    def bins(self) -> Bins:
        sizes = self.categories.astype(np.intp) + 1
        sizes[self.categories == 0] = self.lookup[:, -1].astype(np.intp) + 1
        return Bins(sizes, self.categories == 0)

    def codes(self, inputs: Array) -> Array:
        """A missing number or an unknown category is NaN in `inputs`, and bin 0 here."""
        codes, lookups = np.zeros(inputs.shape, np.uint16), iter(self.lookup)
        for at, values in enumerate(inputs.T):
            known = ~np.isnan(values)
            codes[known, at] = values[known] + 1 if self.categories[at] else next(lookups)[values[known].astype(int)]
        return codes
