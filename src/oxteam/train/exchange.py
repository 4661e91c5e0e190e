"""Summing gradients among trainers.

Each bucket is cut into one shard a trainer. A shard's owner receives the others' parts, adds them in the roster's
order, and sends the sum back. So all get the same bits, and none sends more than twice the model's size.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.team.network import Link, Network
from oxteam.train.gradients import Gradients


@dataclass(frozen=True)
class Shard:
    round: int
    bucket: int
    sender: int  # a position in the roster
    summed: bool
    values: NDArray[Any]


@dataclass
class _Round:
    number: int
    rank: int
    size: int
    peers: dict[int, Link]
    sums_missing: int
    parts: dict[int, dict[int, NDArray[Any]]] = field(default_factory=dict)  # by bucket, then by sender


class Exchange:
    """All of its methods run on the network's thread, so it needs no locks."""

    def __init__(self, network: Network, gradients: Gradients, name: str, on_summed: Callable[[int], None]) -> None:
        self._network = network
        self._gradients = gradients
        self._name = name
        self._on_summed = on_summed
        self._links: dict[tuple[str, str], Link] = {}
        self._round = _Round(0, 0, 1, {}, 0)
        self._early: list[Shard] = []

    def begin(self, number: int, roster: Mapping[str, str]) -> None:
        """Start a round, and forget any before it."""
        wanted = {peer: rank for rank, peer in enumerate(roster.items()) if peer[0] != self._name}
        for gone in self._links.keys() - wanted.keys():
            self._links.pop(gone).close()
        for name, address in wanted.keys() - self._links.keys():
            self._links[name, address] = self._network.dial(address)
        peers = {rank: self._links[peer] for peer, rank in wanted.items()}
        sums = len(roster) * len(self._gradients.buckets)
        self._round = _Round(number, list(roster).index(self._name), len(roster), peers, sums)
        early, self._early = self._early, []
        for shard in early:
            self.receive(shard)

    def contribute(self, bucket: int) -> None:
        """This trainer's gradients in `bucket` are final."""
        now = self._round
        for owner in range(now.size):
            part = Shard(now.number, bucket, now.rank, False, self._gradients.own[self._span(bucket, owner)])
            if owner != now.rank:
                now.peers[owner].send(part)
            else:
                self.receive(part)

    def receive(self, shard: Shard) -> None:
        if shard.round > self._round.number:
            self._early.append(shard)
        elif shard.round < self._round.number:
            return
        elif shard.summed:
            self._gradients.total[self._span(shard.bucket, shard.sender)] = shard.values
            self._count_sum()
        else:
            parts = self._round.parts.setdefault(shard.bucket, {})
            parts[shard.sender] = shard.values
            if len(parts) == self._round.size:
                self._sum(shard.bucket)

    def forget(self, link: Link) -> str | None:
        """Note that `link` has closed. Returns the peer's name, if it was one that this round needs."""
        for peer, known in self._links.items():
            if known is link:
                del self._links[peer]
                return peer[0]
        return None

    def _sum(self, bucket: int) -> None:
        now = self._round
        parts, total = now.parts.pop(bucket), self._gradients.total[self._span(bucket, now.rank)]
        with np.errstate(all="ignore"):  # the leader reports a run that diverges
            np.add(parts[0], parts[1], out=total)
            for sender in range(2, now.size):
                total += parts[sender]
        for link in now.peers.values():
            link.send(Shard(now.number, bucket, now.rank, True, total))
        self._count_sum()

    def _count_sum(self) -> None:
        self._round.sums_missing -= 1
        if not self._round.sums_missing:
            self._on_summed(self._round.number)

    def _span(self, bucket: int, owner: int) -> slice:
        whole = self._gradients.buckets[bucket]
        length, size = whole.stop - whole.start, self._round.size
        return slice(whole.start + length * owner // size, whole.start + length * (owner + 1) // size)
