"""A member's side of helping other trainers to catch up: its state, and then every later step's update."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from oxteam.team.net.links import Link, Network
from oxteam.train import protocol as m
from oxteam.train.core.serialization import Packed


class HandOvers:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._open: dict[int, tuple[Link, m.HandOver]] = {}  # by ticket

    def begin(self, order: m.HandOver, state: Packed) -> None:
        self._open[order.ticket] = (link := self._network.dial(order.to)), order
        link.send(m.ReplicaState(state, order.ticket))

    def pass_on(self, commit: m.Commit, copy_gradient: Callable[[], NDArray[Any]]) -> None:
        if following := [(link, order) for link, order in self._open.values() if order.updates]:
            gradient = copy_gradient()
            for link, order in following:
                link.send(m.Update(order.ticket, commit, gradient))

    def end(self, ticket: int) -> None:
        if ticket in self._open:
            self._open.pop(ticket)[0].close()

    def address_of(self, link: Link) -> str | None:
        """May be called from the network's thread."""
        return next((order.to for own, order in list(self._open.values()) if own is link), None)
