"""The shared pieces' values, as contributions arrive."""

from collections.abc import Mapping

import numpy as np

from oxteam.federate.coordinator.plan import Piece
from oxteam.federate.net.wire import Array, Arrays


class Commons:
    """A consensus piece is the mean of its holders' latest views. Any other moves by the mean of their moves."""

    def __init__(self, pieces: Mapping[str, Piece], values: Arrays) -> None:
        self._pieces = pieces
        self.values = {name: values.get(name, np.zeros(piece.size, np.float32)) for name, piece in pieces.items()}
        self._latest: dict[str, Arrays] = {name: {} for name in pieces}

    def contribute(self, name: str, party: str, values: Array) -> None:
        self._latest[name][party] = values

    def merge(self, whole_round: bool) -> None:
        """A move that arrives alone counts by its party's share of all rows; a round's, by that of those who came."""
        for name, latest in self._latest.items():
            shares = self._pieces[name].shares
            if present := sum(shares[party] for party in latest):
                total = sum(shares[party] * latest[party] for party in shares if party in latest)
                self._apply(name, np.asarray(total), present if whole_round or self._pieces[name].consensus else 1)
            if not self._pieces[name].consensus:
                latest.clear()

    def merge_sums(self, sums: Arrays, parties: list[str]) -> None:
        """From secure aggregation, whose terms the parties have weighted already."""
        for name, total in sums.items():
            if present := sum(self._pieces[name].shares.get(party, 0) for party in parties):
                self._apply(name, total, present)

    def _apply(self, name: str, total: Array, weight: float) -> None:
        mean = (total / weight).astype(np.float32, copy=False)
        self.values[name] = mean if self._pieces[name].consensus else self.values[name] + mean
