"""Training: one loop for every algorithm, synchronous or not.

A round ends when each party has finished a step. A fast party may meanwhile begin `staleness` further steps. In a split
by features, a party's step also waits until the label owners have computed residuals from its latest outputs (the
request "judge").
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oxteam.errors import UserError, some
from oxteam.federate import secure_aggregation
from oxteam.federate.coordinator.aggregation import SecureSum
from oxteam.federate.coordinator.global_params import GlobalParams
from oxteam.federate.coordinator.plan import FederationPlan
from oxteam.federate.job import FederationJob
from oxteam.federate.net.delta_streams import DeltaStreams, residual_curvature, unpack_hint
from oxteam.federate.net.server import Connection, FederationServer, PartyLeft, validating
from oxteam.federate.net.wire import LARGEST_VALUE, Array, Arrays, Message
from oxteam.federate.routes import TRAIN


@dataclass
class Session:
    """The loop's state for one connection of one party."""

    connection: Connection
    streams: DeltaStreams
    published: bool  # the coordinator has its outputs
    steps_at_start: Counter[str]  # every party's count of steps when this one last began a step
    first_requests: set[str] = field(default_factory=lambda: {"judge", "step"})  # the kinds that it has not had yet
    busy: bool = False
    steps_begun: int = 0  # in this round
    # By party: the version of its outputs that this label owner is computing residuals for, and last did.
    pending_versions: dict[str, int] | None = None
    evaluated_versions: dict[str, int] = field(default_factory=dict)


class RoundLoop:
    def __init__(self, server: FederationServer, job: FederationJob, plan: FederationPlan, values: Arrays) -> None:
        """`values` are the shared parameters to resume from, if any."""
        self._server, self._job, self._plan = server, job, plan
        self.global_params = GlobalParams(plan.params, values)
        self._exchanges = {route: one for route, one in plan.exchanges.items() if one.part == TRAIN}
        self._owners_of = {
            name: {one.owner for one in self._exchanges.values() if name in one.passive_parties}
            | ({name} & {*plan.label_owners})
            for name in job.parties
        }
        self._holders = {name: list(param.shares) for name, param in plan.params.items()}
        self._sharing = {name for holders in self._holders.values() for name in holders}
        self._max_bytes = 8 * sum(param.size for param in plan.params.values())
        self._max_bytes += 4 * sum(one.shape[0] * one.shape[1] for one in self._exchanges.values())
        self._sessions: dict[str, Session] = {}
        self._outputs: dict[tuple[str, str], Any] = {}  # by route and passive party
        self._residuals: Arrays = {}
        self._curvatures: Arrays = {}  # by parameter: its curvature, from the parties' hints
        self._versions: Counter[str] = Counter()
        self._objective_terms: dict[tuple[str, str], float] = {}  # by party and term
        self._stepped: set[str] = set()
        self._secure: SecureSum | None = None
        self.steps: Counter[str] = Counter()

    @property
    def values(self) -> Arrays:
        return self.global_params.values

    def missing(self) -> list[str]:
        """The absent parties that the run cannot go on without."""
        absent = [name for name in self._job.parties if name not in self._server.connections]
        present = self._server.connections.keys()
        few = self._job.secure_aggregation and any(len(present & own) < 3 for own in self._holders.values())
        if few or len(present) < (self._job.quorum or len(self._job.parties)):
            return absent
        return [name for name in absent if name in self._plan.linked]

    def run_round(self, round_number: int) -> float | None:
        """One round. Returns the objective as last reported."""
        while True:
            with suppress(PartyLeft):  # too few parties were left to unmask the sum: repeat the round
                self._run_round(round_number)
                return sum(self._objective_terms.values()) if self._objective_terms else None

    def drain(self) -> None:
        """Take in the steps that are still under way."""
        while busy := self._busy():
            self._handle_reply(self._server.next(busy))

    def _run_round(self, round_number: int) -> None:
        self._stepped, self._secure = set(), None
        for session in self._sessions.values():
            session.steps_begun = int(session.busy)
        if self._job.secure_aggregation:
            while missing := self.missing():
                self._server.next(missing)
            sizes = {name: param.size for name, param in self._plan.params.items()}
            self._secure = SecureSum(self._server, self._holders, sizes, secure_aggregation.PARAMETER_UNITS)
        while unfinished := self._unfinished():
            blocked = [name for name in self.missing() if not self._secure or name in self._plan.linked]
            if not blocked:
                self._dispatch(round_number)
            self._handle_reply(self._server.next(blocked or self._busy() or unfinished))
        if not self._plan.method.staleness:
            self.drain()
        if self._secure:
            sums, parties = self._secure.finish()
            if not all(np.abs(total).max() <= LARGEST_VALUE for total in sums.values()):
                raise UserError(f"The secure sum of {some(parties, 10)} is absurd, and it hides whose fault that is.")
            self.global_params.merge_sums(sums, parties)
        elif not self._plan.method.staleness:
            self.global_params.merge(whole_round=True)

    def _unfinished(self) -> list[str]:
        """Who must still step in this round."""
        names = [*self._server.connections, *self.missing()]
        if self._secure:
            names = [name for name in names if name not in self._sharing or self._secure.takes_part(name)]
        return [name for name in names if name not in self._stepped]

    def _session(self, name: str) -> Session:
        connection = self._server.connections[name]
        if name not in self._sessions or self._sessions[name].connection is not connection:
            streams = DeltaStreams(self._job, relays=True)
            self._sessions[name] = Session(connection, streams, name not in self._plan.linked, self.steps.copy())
        return self._sessions[name]

    def _busy(self) -> list[str]:
        sessions = map(self._session, self._server.connections)
        return [one.connection.name for one in sessions if one.busy or one.pending_versions is not None]

    def _has_new_outputs(self, name: str, owner: str) -> bool:
        return self._sessions[owner].evaluated_versions.get(name) != self._versions[name]

    def _dispatch(self, round_number: int) -> None:
        sessions = {name: self._session(name) for name in self._server.connections}
        if unknown := [session for session in sessions.values() if not session.published]:
            for session in (session for session in unknown if not session.busy):
                session.busy = True
                session.connection.ask(Message("publish"), self._max_bytes)
            return
        staleness = self._plan.method.staleness
        candidates = sessions if staleness else self._unfinished()
        free = [name for name in candidates if not sessions[name].busy and sessions[name].steps_begun <= staleness]
        awaits = {name: [one for one in self._owners_of[name] if self._has_new_outputs(name, one)] for name in free}
        for owner in {owner for owners in awaits.values() for owner in owners}:
            if sessions[owner].pending_versions is None:
                self._ask_for_residuals(sessions[owner])
        for name in free:
            if not awaits[name]:
                self._ask_to_step(sessions[name], round_number)

    def _ask_for_residuals(self, session: Session) -> None:
        owner, arrays, whole = session.connection.name, Arrays(), "judge" in session.first_requests
        for route, exchange in self._exchanges.items():
            if exchange.owner == owner:
                total = np.zeros(exchange.shape, np.float32)
                for passive in exchange.passive_parties:
                    total[self._plan.slots[f"{route}/{passive}"]] += self._outputs[route, passive]
                arrays |= session.streams.pack(route, total, self._row_curvature(route, session), whole)
        # The owner sends its residuals only if a passive party has new outputs. For its own step it keeps them.
        passive_parties = [name for name, owners in self._owners_of.items() if owner in owners and name != owner]
        wanted = any(self._has_new_outputs(name, owner) for name in passive_parties)
        session.pending_versions = {name: self._versions[name] for name in self._job.parties}
        session.connection.ask(Message("judge", {"share": wanted, "whole": whole}, arrays), self._max_bytes)
        session.first_requests.discard("judge")

    def _row_curvature(self, route: str, session: Session, rows: Array = slice(None)) -> Array:
        """The loss's curvature on a route's rows, as bounded by their residuals."""
        if not session.streams.uses_curvature or route not in self._residuals:
            return 1.0
        return self._plan.tasks[int(route.split("/")[1])].curvature_bound(self._residuals[route][rows])

    def _ask_to_step(self, session: Session, round_number: int) -> None:
        name, arrays, whole = session.connection.name, Arrays(), "step" in session.first_requests
        session.first_requests.discard("step")
        for param, holders in self._holders.items():
            if name in holders:
                values = self.global_params.values[param]
                arrays |= session.streams.pack(param, values, self._curvatures.get(param, 1.0), whole)
        for route, exchange in self._exchanges.items():
            if name in exchange.passive_parties:
                slots = self._plan.slots[f"{route}/{name}"]
                curvature = residual_curvature(self._row_curvature(route, session, slots))
                arrays |= session.streams.pack(route, self._residuals[route][slots], curvature, whole)
        # Count the parties whose steps overlap this one (see `make_surrogate`). One that has stepped twice since this
        # one last began has adapted to its outputs, and is not counted.
        concurrent = sum(self.steps[one] - session.steps_at_start[one] < 2 for one in self._plan.linked if one != name)
        session.busy, session.steps_begun, session.steps_at_start = True, session.steps_begun + 1, self.steps.copy()
        fields: dict[str, Any] = {"round": round_number}
        if self._plan.linked:
            fields["rivals"] = concurrent if self._plan.method.staleness else len(self._plan.linked)
        secure = self._secure.fields(name) if self._secure and name in self._sharing else {}
        session.connection.ask(Message("step", fields | secure, arrays), self._max_bytes)

    def _handle_reply(self, event: tuple[Connection, Message] | None) -> None:
        if event is None:
            return
        name, reply = event[0].name, event[1]
        session = self._session(name)
        with validating(name):
            terms = {(name, term): float(reply.fields[term]) for term in ["loss", "penalty"] if term in reply.fields}
            if reply.kind == "judge":
                for route, exchange in self._exchanges.items():
                    if exchange.owner == name:
                        self._residuals[route] = session.streams.unpack(reply, route, tuple(exchange.shape))
                session.evaluated_versions, session.pending_versions = session.pending_versions or {}, None
            else:
                self._store_outputs(session, reply)
            if reply.kind == "step":
                self._store_contributions(session, reply)
        self._objective_terms.update(terms)

    def _store_outputs(self, session: Session, reply: Message) -> None:
        name = session.connection.name
        for route, exchange in self._exchanges.items():
            if name in exchange.passive_parties:
                shape = (len(self._plan.slots[f"{route}/{name}"]), exchange.shape[1])
                self._outputs[route, name] = session.streams.unpack(reply, route, shape)
        self._versions[name] += 1
        session.busy, session.published = False, True

    def _store_contributions(self, session: Session, reply: Message) -> None:
        name, found = session.connection.name, {}
        if self._secure and name in self._sharing:
            self._secure.add(name, reply)
        for param, shared in () if self._secure else self._plan.params.items():
            if name in shared.shares:
                before = session.streams.last(param, (shared.size,))
                after = session.streams.unpack(reply, param, (shared.size,))
                found[param] = after if shared.consensus else after - before
                if (hint := unpack_hint(reply, param, shared.size)) is not None:
                    self._curvatures[param] = (hint + self._curvatures.get(param, hint)) / 2
        for param, values in found.items():  # only now, as all of them have passed their checks
            self.global_params.latest[param][name] = values
        if self._plan.method.staleness:
            self.global_params.merge(whole_round=False)
        self._stepped.add(name)
        self.steps[name] += 1
