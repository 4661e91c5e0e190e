"""The loss-aware rule: when an array's drift is worth a transfer, and which of its entries are.

docs/compression.md gives the reasoning. A cost is the loss's curvature times the square of the drift.
"""

import math
from dataclasses import dataclass

import numpy as np

from oxteam.codecs.quantise import Floats

MOST_HOLDS = 5  # fewer than the calm rounds that end a run, so that waiting is not taken for convergence
MOST_SKIPS = 30
_RAISE, _SHRINK = 3, 0.5  # a transfer's budget: of the last one's cost, and at each hold
_FALL = 0.9  # of what an entry's budget has yet to fall, at each transfer
_FEWEST_ENTRIES = 64  # they take less room than a packet's header


@dataclass(frozen=True)
class Thrift:
    """How sparing to be with one kind of array."""

    first_multiple: float  # an entry's budget, in mean costs
    last_multiple: float  # towards which that falls
    least_share: float  # of the entries; else a few restless ones would keep all the others waiting
    holds: bool  # whether whole transfers wait
    relays: bool = False  # the values have waited elsewhere, so new ones do not wait again


ROWS = Thrift(2, 2, 0.1, holds=True)
RELAYED_ROWS = Thrift(1, 1, 0.1, holds=True, relays=True)
WEIGHTS = Thrift(12, 3, 0.01, holds=False)  # they can make up for each other, but nobody progresses without them


class LossAware:
    def __init__(self, level: float, thrift: Thrift = WEIGHTS) -> None:
        self._level, self._thrift, self._multiple = level, thrift, thrift.first_multiple
        self._budget, self._holds = 0.0, 0
        self._skips: Floats = np.zeros(1, np.uint8)
        self._last_values: Floats = np.zeros(0)

    def __call__(self, drift: Floats, values: Floats, bend: Floats | float) -> Floats:
        cost = bend * np.square(drift)
        if self._thrift.holds and self._waits(float(cost.sum()), values):
            return np.zeros(len(drift), bool)
        fewest = min(len(cost), max(math.ceil(self._thrift.least_share * len(cost)), _FEWEST_ENTRIES))
        budget = min(self._level * self._multiple * cost.mean(), np.partition(cost, -fewest)[-fewest])
        self._multiple -= (1 - _FALL) * (self._multiple - self._thrift.last_multiple)
        chosen: Floats = (cost >= budget) | (self._skips >= MOST_SKIPS)
        self._skips = (self._skips + 1) * ((drift != 0) & ~chosen)
        return chosen

    def _waits(self, cost: float, values: Floats) -> bool:
        is_due = cost >= self._budget or self._holds >= MOST_HOLDS
        if self._thrift.relays and not np.array_equal(values, self._last_values):
            is_due, self._last_values = True, values.copy()
        self._budget, self._holds = (_RAISE * cost, 0) if is_due else (_SHRINK * self._budget, self._holds + 1)
        return not is_due
