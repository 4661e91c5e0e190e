"""The loss-aware rule: when to send an array's delta, and which of its entries.

An entry's cost estimates the loss from not sending it: curvature * delta^2. docs/compression.md gives the reasoning.
"""

import math
from dataclasses import dataclass

import numpy as np

from oxteam.codecs.quantise import Floats

MAX_DELAYS = 5  # fewer than the flat rounds that end a run, so that a delay is not mistaken for convergence
MAX_SKIPS = 30
# After a transfer, the next is delayed until it costs 3 times as much. Each delay halves that budget.
_BUDGET_GROWTH, _BUDGET_DECAY = 3, 0.5
_MULTIPLE_DECAY = 0.9  # at each transfer, of the gap between the current multiple and `last_multiple`
_MIN_ENTRIES = 64  # fewer would be smaller than a packet's header


@dataclass(frozen=True)
class SendPolicy:
    """The rule's constants for one kind of array."""

    first_multiple: float  # an entry is sent if it costs this many times the mean
    last_multiple: float  # the multiple decays towards this
    min_fraction: float  # send at least this fraction, as a few outliers can raise the mean above all the other entries
    delays: bool  # whether a whole transfer may be delayed
    relays: bool = False  # the coordinator passes on values that a party has delayed already, so new ones go at once


ROWS = SendPolicy(2, 2, 0.1, delays=True)
RELAYED_ROWS = SendPolicy(1, 1, 0.1, delays=True, relays=True)
# Weights are redundant, so few need be sent. They are never delayed, as training stalls without them.
WEIGHTS = SendPolicy(12, 3, 0.01, delays=False)


class LossAwareRule:
    def __init__(self, level: float, policy: SendPolicy = WEIGHTS) -> None:
        self._level, self._policy, self._multiple = level, policy, policy.first_multiple
        self._budget, self._delays = 0.0, 0
        self._skips: Floats = np.zeros(1, np.uint8)
        self._last_values: Floats = np.zeros(0)

    def __call__(self, delta: Floats, values: Floats, curvature: Floats | float) -> Floats:
        cost = curvature * np.square(delta)
        if self._policy.delays and self._should_delay(float(cost.sum()), values):
            return np.zeros(len(delta), bool)
        fewest = min(len(cost), max(math.ceil(self._policy.min_fraction * len(cost)), _MIN_ENTRIES))
        budget = min(self._level * self._multiple * cost.mean(), np.partition(cost, -fewest)[-fewest])
        self._multiple -= (1 - _MULTIPLE_DECAY) * (self._multiple - self._policy.last_multiple)
        chosen: Floats = (cost >= budget) | (self._skips >= MAX_SKIPS)
        self._skips = (self._skips + 1) * ((delta != 0) & ~chosen)
        return chosen

    def _should_delay(self, cost: float, values: Floats) -> bool:
        is_due = cost >= self._budget or self._delays >= MAX_DELAYS
        if self._policy.relays and not np.array_equal(values, self._last_values):
            is_due, self._last_values = True, values.copy()
        self._budget = _BUDGET_GROWTH * cost if is_due else _BUDGET_DECAY * self._budget
        self._delays = 0 if is_due else self._delays + 1
        return not is_due
