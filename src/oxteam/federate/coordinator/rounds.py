"""Training: one loop for every algorithm, synchronous or not.

A round ends when each party has finished a step. Within it a party may begin `staleness` further steps, so nobody works
from news that is more than that many steps behind. Where rows are spread over parties, a party's step waits until the
owners of their labels have judged its latest outputs.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oxteam.errors import UserError, some
from oxteam.federate import secure_aggregation
from oxteam.federate.coordinator.aggregation import SecureSum
from oxteam.federate.coordinator.global_params import Commons
from oxteam.federate.coordinator.plan import Plan
from oxteam.federate.job import Job
from oxteam.federate.net.delta_streams import Streams, residual_bend, unpack_hint
from oxteam.federate.net.server import Hub, Link, Lost, blaming
from oxteam.federate.net.wire import LARGEST_VALUE, Array, Arrays, Message
from oxteam.federate.routes import TRAIN


@dataclass
class Seat:
    """What is known of one connection."""

    link: Link
    streams: Streams
    published: bool  # its outputs are known here
    last_saw: Counter[str]  # everyone's steps when it last began one
    new: set[str] = field(default_factory=lambda: {"judge", "step"})  # the requests that it has not had yet
    busy: bool = False
    begun: int = 0  # steps in this round
    judging: dict[str, int] | None = None  # the versions of the outputs that it is judging
    judged: dict[str, int] = field(default_factory=dict)


class Rounds:
    def __init__(self, hub: Hub, job: Job, plan: Plan, commons: Commons) -> None:
        self._hub, self._job, self._plan, self._commons = hub, job, plan, commons
        self._channels = {route: one for route, one in plan.channels.items() if one.part == TRAIN}
        self._judges_of = {
            name: {one.owner for one in self._channels.values() if name in one.helpers} | ({name} & {*plan.judges})
            for name in job.parties
        }
        self._holders = {name: list(piece.shares) for name, piece in plan.pieces.items()}
        self._sharing = {name for holders in self._holders.values() for name in holders}
        self._room = 8 * sum(piece.size for piece in plan.pieces.values())
        self._room += 4 * sum(one.shape[0] * one.shape[1] for one in self._channels.values())
        self._seats: dict[str, Seat] = {}
        self._outputs: dict[tuple[str, str], Any] = {}  # by route and helper
        self._signals: Arrays = {}
        self._bends: Arrays = {}  # by piece: its curvature, from the parties' hints
        self._versions: Counter[str] = Counter()
        self._terms: dict[tuple[str, str], float] = {}  # of the objective
        self._stepped: set[str] = set()
        self._secure: SecureSum | None = None
        self.steps: Counter[str] = Counter()

    def missing(self) -> list[str]:
        """The absent parties that the run cannot go on without."""
        absent = [name for name in self._job.parties if name not in self._hub.links]
        present = self._hub.links.keys()
        few = self._job.secure_aggregation and any(len(present & own) < 3 for own in self._holders.values())
        if few or len(present) < (self._job.quorum or len(self._job.parties)):
            return absent
        return [name for name in absent if name in self._plan.linked]

    def play(self, turn: int) -> float | None:
        """One round. Returns the objective as last reported."""
        while True:
            with suppress(Lost):  # too few were left to take the masks off: the round is void
                self._play(turn)
                return sum(self._terms.values()) if self._terms else None

    def drain(self) -> None:
        """Take in the steps that are still under way."""
        while busy := [name for name in self._hub.links if self._is_busy(name)]:
            self._take(self._hub.next(busy))

    def _play(self, turn: int) -> None:
        self._stepped, self._secure = set(), None
        for seat in self._seats.values():
            seat.begun = int(seat.busy)
        if self._job.secure_aggregation:
            while missing := self.missing():
                self._hub.next(missing)
            sizes = {name: piece.size for name, piece in self._plan.pieces.items()}
            self._secure = SecureSum(self._hub, self._holders, sizes, secure_aggregation.PARAMETER_UNITS)
        while owing := self._owing():
            blocked = [name for name in self.missing() if not self._secure or name in self._plan.linked]
            if not blocked:
                self._dispatch(turn)
            self._take(self._hub.next(blocked or [name for name in self._hub.links if self._is_busy(name)] or owing))
        if not self._plan.method.staleness:
            self.drain()
        if self._secure:
            sums, parties = self._secure.finish()
            if not all(np.abs(total).max() <= LARGEST_VALUE for total in sums.values()):
                raise UserError(f"The secure sum of {some(parties, 10)} is absurd, and it hides whose fault that is.")
            self._commons.merge_sums(sums, parties)
        elif not self._plan.method.staleness:
            self._commons.merge(whole_round=True)

    def _owing(self) -> list[str]:
        """Who must still step in this round."""
        names = [*self._hub.links, *self.missing()]
        if self._secure:
            names = [name for name in names if name not in self._sharing or self._secure.takes_part(name)]
        return [name for name in names if name not in self._stepped]

    def _seat(self, name: str) -> Seat:
        link = self._hub.links[name]
        if name not in self._seats or self._seats[name].link is not link:
            streams = Streams(self._job, relays=True)
            self._seats[name] = Seat(link, streams, name not in self._plan.linked, self.steps.copy())
        return self._seats[name]

    def _is_busy(self, name: str) -> bool:
        return self._seat(name).busy or self._seat(name).judging is not None

    def _dispatch(self, turn: int) -> None:
        seats = {name: self._seat(name) for name in self._hub.links}
        if unknown := [seat for seat in seats.values() if not seat.published]:
            for seat in (seat for seat in unknown if not seat.busy):
                seat.busy = True
                seat.link.ask(Message("publish"), self._room)
            return
        staleness = self._plan.method.staleness
        free = [
            name
            for name in (seats if staleness else self._owing())
            if not seats[name].busy and seats[name].begun <= staleness
        ]
        awaits = {
            name: [one for one in self._judges_of[name] if seats[one].judged.get(name) != self._versions[name]]
            for name in free
        }
        for judge in {judge for judges in awaits.values() for judge in judges}:
            if seats[judge].judging is None:
                self._ask_to_judge(seats[judge])
        for name in free:
            if not awaits[name]:
                self._ask_to_step(seats[name], turn)

    def _ask_to_judge(self, seat: Seat) -> None:
        arrays: Arrays = {}
        for route, channel in self._channels.items():
            if channel.owner == seat.link.name:
                total = np.zeros(channel.shape, np.float32)
                for helper in channel.helpers:
                    total[self._plan.slots[f"{route}/{helper}"]] += self._outputs[route, helper]
                arrays |= seat.streams.pack(route, total, self._bend(route, seat), whole="judge" in seat.new)
        # The residuals travel only if another party's outputs are new to this judge: it needs none for its own step.
        helpers = [
            name for name, judges in self._judges_of.items() if seat.link.name in judges and name != seat.link.name
        ]
        wanted = any(seat.judged.get(name) != self._versions[name] for name in helpers)
        seat.judging = {name: self._versions[name] for name in self._job.parties}
        seat.link.ask(Message("judge", {"share": wanted, "whole": "judge" in seat.new}, arrays), self._room)
        seat.new.discard("judge")

    def _bend(self, route: str, seat: Seat, rows: Array = slice(None)) -> Array:
        """The loss's curvature on a route's rows, which their residuals tell."""
        if not seat.streams.weighs or route not in self._signals:
            return 1.0
        return self._plan.tasks[int(route.split("/")[1])].curvature_bound(self._signals[route][rows])

    def _ask_to_step(self, seat: Seat, turn: int) -> None:
        name, arrays, whole = seat.link.name, Arrays(), "step" in seat.new
        seat.new.discard("step")
        for piece, holders in self._holders.items():
            if name in holders:
                arrays |= seat.streams.pack(
                    piece, self._commons.values[piece], bend=self._bends.get(piece, 1.0), whole=whole
                )
        for route, channel in self._channels.items():
            if name in channel.helpers:
                slots = self._plan.slots[f"{route}/{name}"]
                bend = residual_bend(self._bend(route, seat, slots))
                arrays |= seat.streams.pack(route, self._signals[route][slots], bend, whole)
        # A party that has stepped twice since this one last began has done what it can, and no longer competes with it.
        rivals = sum(self.steps[one] - seat.last_saw[one] < 2 for one in self._plan.linked if one != name)
        seat.busy, seat.begun, seat.last_saw = True, seat.begun + 1, self.steps.copy()
        linked = (
            {"rivals": rivals if self._plan.method.staleness else len(self._plan.linked)} if self._plan.linked else {}
        )
        secure = self._secure.fields(name) if self._secure and name in self._sharing else {}
        seat.link.ask(Message("step", {"round": turn} | linked | secure, arrays), self._room)

    def _take(self, event: tuple[Link, Message] | None) -> None:
        if event is None:
            return
        name, reply = event[0].name, event[1]
        seat = self._seat(name)
        with blaming(name):
            terms = {(name, term): float(reply.fields[term]) for term in ["loss", "penalty"] if term in reply.fields}
            if reply.kind == "judge":
                for route, channel in self._channels.items():
                    if channel.owner == name:
                        self._signals[route] = seat.streams.unpack(reply, route, tuple(channel.shape))
                seat.judged, seat.judging = seat.judging or {}, None
            else:
                self._take_outputs(seat, reply)
            if reply.kind == "step":
                self._take_contributions(seat, reply)
        self._terms.update(terms)

    def _take_outputs(self, seat: Seat, reply: Message) -> None:
        name = seat.link.name
        for route, channel in self._channels.items():
            if name in channel.helpers:
                shape = (len(self._plan.slots[f"{route}/{name}"]), channel.shape[1])
                self._outputs[route, name] = seat.streams.unpack(reply, route, shape)
        self._versions[name] += 1
        seat.busy, seat.published = False, True

    def _take_contributions(self, seat: Seat, reply: Message) -> None:
        name, found = seat.link.name, {}
        if self._secure and name in self._sharing:
            self._secure.add(name, reply)
        for label, piece in () if self._secure else self._plan.pieces.items():
            if name in piece.shares:
                before = seat.streams.last(label, (piece.size,))
                after = seat.streams.unpack(reply, label, (piece.size,))
                found[label] = after if piece.consensus else after - before
                if (hint := unpack_hint(reply, label, piece.size)) is not None:
                    self._bends[label] = (hint + self._bends.get(label, hint)) / 2
        for label, values in found.items():  # only now, as all of them have passed their checks
            self._commons.contribute(label, name, values)
        if self._plan.method.staleness:
            self._commons.merge(whole_round=False)
        self._stepped.add(name)
        self.steps[name] += 1
