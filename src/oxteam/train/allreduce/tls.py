"""Summing gradients among trainers, over the team's TLS links.

Each bucket is cut into one shard a trainer. A shard's owner receives the others' parts, adds them in the members'
order, and sends the sum back. So all get the same bits, and none sends more than twice the model's size.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.codecs import CODECS, ErrorFeedback
from oxteam.team.net.links import Link, Network
from oxteam.train.allreduce.buckets import Gradients


@dataclass(frozen=True)
class Round:
    """One attempt to sum."""

    number: int
    generation: int  # changes when the members do, and after an attempt that was given up
    members: dict[str, str]  # name to address, in the order of summing


@dataclass(frozen=True)
class Shard:
    round: int
    bucket: int
    sender: int  # a position in `members`
    summed: bool
    values: NDArray[Any]


class PeerLinks:
    """Links to the other trainers. All methods here and in subclasses run on the network's thread, so need no locks."""

    def __init__(self, network: Network, name: str) -> None:
        self.network, self.name = network, name
        self._links: dict[tuple[str, str], Link] = {}

    def link_to(self, members: Mapping[str, str]) -> dict[int, Link]:
        """Returns the links by position in `members`, and closes any others."""
        wanted = {peer: rank for rank, peer in enumerate(members.items()) if peer[0] != self.name}
        for gone in self._links.keys() - wanted.keys():
            self._links.pop(gone).close()
        for name, address in wanted.keys() - self._links.keys():
            self._links[name, address] = self.network.dial(address)
        return {rank: self._links[peer] for peer, rank in wanted.items()}

    def forget(self, link: Link) -> str | None:
        """Note that `link` has closed. Returns the peer's address, if it was one that this round needs."""
        for peer, known in self._links.items():
            if known is link:
                del self._links[peer]
                return peer[1]
        return None


class TlsAllReduce(PeerLinks):
    def __init__(self, network: Network, gradients: Gradients, name: str, on_done: Callable[[int, str | None], None]):
        """`on_done` gets the round's number when `gradients.total` is whole, or with the reason why it cannot be."""
        super().__init__(network, name)
        self._on_done = on_done
        self._feedback: ErrorFeedback | None = None
        self._early: list[Shard] = []
        self._number = 0
        self.use_gradients(gradients)

    def use_gradients(self, gradients: Gradients) -> None:
        """Between steps."""
        self._own, self._total, self._buckets = gradients.own.numpy(), gradients.total.numpy(), gradients.buckets
        if self._feedback:
            self._feedback = ErrorFeedback(self._feedback.codec, len(self._own))

    def compress_with(self, codec: str) -> None:
        self._feedback = ErrorFeedback(CODECS[codec], len(self._own))

    def begin(self, now: Round) -> None:
        """Start a round, and forget any before it."""
        self._peers = self.link_to(now.members)
        self._number, self._rank, self._size = now.number, list(now.members).index(self.name), len(now.members)
        self._sums_missing = self._size * len(self._buckets)
        self._parts: dict[int, dict[int, NDArray[Any]]] = {}  # by bucket, then by sender
        early, self._early = self._early, []
        for shard in early:
            self.receive(shard)

    def contribute(self, bucket: int) -> None:
        """This trainer's gradients in `bucket` are final."""
        for owner, link in self._peers.items():
            part = self._own[span := self._span(bucket, owner)]
            values = self._feedback.encode(part, span)[0] if self._feedback else part
            link.send(Shard(self._number, bucket, self._rank, False, values))
        self._collect(bucket, self._rank, self._own[self._span(bucket, self._rank)])

    def receive(self, shard: object) -> bool:
        """Returns whether the message was one of the exchange's."""
        if not isinstance(shard, Shard):
            return False
        if shard.round > self._number:
            self._early.append(shard)
        elif shard.round == self._number:
            span = self._span(shard.bucket, shard.sender if shard.summed else self._rank)
            values = (
                self._feedback.codec.decode(shard.values, span.stop - span.start) if self._feedback else shard.values
            )
            if shard.summed:
                self._total[span] = values
                self._count_sum()
            else:
                self._collect(shard.bucket, shard.sender, values)
        return True

    def commit(self) -> None:
        if self._feedback:
            self._feedback.commit()

    def _collect(self, bucket: int, sender: int, values: NDArray[Any]) -> None:
        parts = self._parts.setdefault(bucket, {})
        parts[sender] = values
        if len(parts) < self._size:
            return
        del self._parts[bucket]
        sent = total = self._total[span := self._span(bucket, self._rank)]
        with np.errstate(all="ignore"):  # the driver reports a run that diverges
            np.add(parts[0], parts[1], out=total)
            for later in range(2, self._size):
                total += parts[later]
            if self._feedback:
                sent, total[:] = self._feedback.encode(total, span)
        for link in self._peers.values():
            link.send(Shard(self._number, bucket, self._rank, True, sent))
        self._count_sum()

    def _count_sum(self) -> None:
        self._sums_missing -= 1
        if not self._sums_missing:
            self._on_done(self._number, None)

    def _span(self, bucket: int, owner: int) -> slice:
        whole = self._buckets[bucket]
        length = whole.stop - whole.start
        return slice(whole.start + length * owner // self._size, whole.start + length * (owner + 1) // self._size)
