"""Summing gradients among trainers, over the team's TLS links.

Each bucket is cut into shards, and each shard has a tree. Its parts are added on their way up, in the members' order,
and the root's sum comes back down. So all get the same bits.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from oxteam.team.net.links import Link, Network
from oxteam.train.allreduce import topology
from oxteam.train.allreduce.buckets import Gradients
from oxteam.train.allreduce.encodings import Exact, Piece, Quantised, Values
from oxteam.train.allreduce.low_rank import LowRank
from oxteam.train.core.sync_config import LOW_RANK


@dataclass(frozen=True)
class Round:
    """One attempt to sum."""

    number: int
    generation: int  # changes when the members do, and after an attempt that was given up
    members: dict[str, str]  # name to address, in the order of summing
    machines: tuple[str, ...] = ()  # the members'
    blocked: topology.Pairs = frozenset()
    compression: str | None = None


@dataclass(frozen=True)
class Shard:
    round: int
    piece: Piece
    sender: int | None  # a position in `members`; None for the sum, on its way down
    values: Values


class PeerLinks:
    """Links to the other trainers. All methods here and in subclasses run on the network's thread, so need no locks."""

    def __init__(self, network: Network, name: str) -> None:
        self.network, self.name = network, name
        self._links: dict[tuple[str, str], Link] = {}

    def link_to(self, members: Mapping[str, str], ranks: Iterable[int]) -> dict[int, Link]:
        """Returns the links to these positions in `members`, and closes any others."""
        peers = list(members.items())
        wanted = {peers[rank]: rank for rank in ranks if peers[rank][0] != self.name}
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
        self._early: list[Shard] = []
        self._round = Round(0, 0, {})
        self.use_gradients(gradients)

    def use_gradients(self, gradients: Gradients) -> None:
        """Between steps. Anything that compression has held back is forgotten."""
        self._gradients, self._encoding, self._is_open = gradients, Exact(gradients), False
        self._compression: str | None = None

    def begin(self, now: Round) -> None:
        """Start a round, and forget any before it."""
        self._rank = list(now.members).index(self.name)
        self._places = topology.places(now.machines, now.blocked, self._gradients.own.nbytes, self._rank)
        self._peers = self.link_to(now.members, {rank for place in self._places for rank in place.neighbours})
        if len(now.members) > 1 and now.compression != self._compression:
            self._encoding, self._compression = _encoding(self._gradients, now.compression), now.compression
        self._encoding.begin(len(self._places), is_new_team=now.generation != self._round.generation)
        self._round, self._is_open = now, True
        self._outstanding = len(self._gradients.buckets)  # those to contribute, and then their pieces' sums
        self._parts: dict[Piece, dict[int, Values]] = {}  # then by sender
        early, self._early = self._early, []
        for shard in early:
            self.receive(shard)

    def contribute(self, bucket: int) -> None:
        """This trainer's gradients in `bucket` are final."""
        self._continue_with(self._encoding.start(bucket))

    def receive(self, shard: object) -> bool:
        """Returns whether the message was one of the exchange's."""
        if not isinstance(shard, Shard):
            return False
        if shard.round > self._round.number:
            self._early.append(shard)
        elif shard.round == self._round.number and self._is_open:
            if shard.sender is None:
                self._pass_down(shard.piece, shard.values)
            else:
                self._collect(shard.piece, shard.sender, self._encoding.decode(shard.piece, shard.values))
        return True

    def commit(self) -> None:
        self._encoding.commit()

    def _continue_with(self, pieces: Mapping[Piece, Values]) -> None:
        """These take the place of one thing that was outstanding."""
        self._outstanding += len(pieces) - 1
        if not self._outstanding:
            self._on_done(self._round.number, None)
        for piece, values in pieces.items():
            self._collect(piece, self._rank, values)

    def _collect(self, piece: Piece, sender: int, values: Values) -> None:
        parts, place = self._parts.setdefault(piece, {}), self._places[piece.shard]
        parts[sender] = values
        if len(parts) <= len(place.children):
            return
        del self._parts[piece]
        total, *others = (parts[rank] for rank in sorted(parts))
        with np.errstate(all="ignore"):  # the driver reports a run that diverges
            for at, other in enumerate(others):
                total = np.add(total, other, out=total if at else self._encoding.room_for(piece))
            sent = (
                self._encoding.conclude(piece, total) if place.parent is None else self._encoding.encode(piece, total)
            )
        if place.parent is None:
            self._pass_down(piece, sent)
        else:
            self._peers[place.parent].send(Shard(self._round.number, piece, self._rank, sent))

    def _pass_down(self, piece: Piece, values: Values) -> None:
        place = self._places[piece.shard]
        for child in place.children:
            self._peers[child].send(Shard(self._round.number, piece, None, values))
        self._continue_with(self._encoding.accept(piece, values, is_root=place.parent is None))


def _encoding(gradients: Gradients, compression: str | None) -> Exact:
    if compression is None:
        return Exact(gradients)
    return LowRank(gradients) if compression == LOW_RANK else Quantised(gradients, compression)
