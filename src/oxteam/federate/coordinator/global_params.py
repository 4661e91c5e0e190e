"""The shared parameters' values, as contributions arrive."""

from collections.abc import Mapping

import numpy as np

from oxteam.federate.coordinator.plan import SharedParam
from oxteam.federate.net.wire import Array, Arrays


class GlobalParams:
    """A consensus parameter is the weighted mean of its holders' latest estimates. Others add up their updates."""

    def __init__(self, params: Mapping[str, SharedParam], values: Arrays) -> None:
        self._params = params
        self.values = {name: values.get(name, np.zeros(param.size, np.float32)) for name, param in params.items()}
        self.latest: dict[str, Arrays] = {name: {} for name in params}  # contributions, by parameter and party

    def merge(self, whole_round: bool) -> None:
        """Weight each update by its party's share of the rows: of those who took part in a whole round, else of all."""
        for name, latest in self.latest.items():
            shares = self._params[name].shares
            if present := sum(shares[party] for party in latest):
                total = sum(shares[party] * latest[party] for party in shares if party in latest)
                self._apply(name, np.asarray(total), present if whole_round or self._params[name].consensus else 1)
            if not self._params[name].consensus:
                latest.clear()

    def merge_sums(self, sums: Arrays, parties: list[str]) -> None:
        """From secure aggregation, whose terms the parties have weighted already."""
        for name, total in sums.items():
            if present := sum(self._params[name].shares.get(party, 0) for party in parties):
                self._apply(name, total, present)

    def _apply(self, name: str, total: Array, weight: float) -> None:
        mean = (total / weight).astype(np.float32, copy=False)
        self.values[name] = mean if self._params[name].consensus else self.values[name] + mean
