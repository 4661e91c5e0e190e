"""Bringing a standby up to date while the run goes on.

A member sends it the state, and then each later step's summed gradient, which it applies as the members did. The team
waits only for the last of those.
"""

from dataclasses import dataclass
from typing import Any

from oxteam.train import protocol as m
from oxteam.train.driver.replicas.handle import ReplicaHandle

_MOST_BACKLOG_BYTES = 1_000_000_000  # of updates, that the member may have to hold
_LEAST_UPDATE_BYTES = 100_000
_PATIENCE = 3  # times the steps that the state took to arrive; a link that has not kept up by then never will


@dataclass(eq=False)
class CatchUp:
    """Points in the run are counted in commits."""

    standby: ReplicaHandle
    source: ReplicaHandle
    ticket: int
    in_background: bool
    sent_at: int | None = None  # the state
    arrived_at: int | None = None
    applied: int = -1

    def __post_init__(self) -> None:
        self.standby.send(m.ExpectState(self.ticket))

    def hear(self, message: Any, commits: int) -> None:
        match message:
            case m.Holds(self.ticket, known):
                self.source.send(m.HandOver(self.standby.executor.address, self.ticket, known, self.in_background))
                self.sent_at = commits
            case m.CaughtUp(self.ticket) if self.sent_at is not None:
                self.applied = self.sent_at if self.arrived_at is None else self.applied + 1
                self.arrived_at = commits if self.arrived_at is None else self.arrived_at

    def is_worth_a_wait(self, commits: int, gradient_bytes: int) -> bool:
        if not self.in_background:
            return True
        if self.sent_at is None:
            return False
        behind = commits - max(self.applied, self.sent_at)
        if behind * max(gradient_bytes, _LEAST_UPDATE_BYTES) > _MOST_BACKLOG_BYTES:
            return True
        if self.arrived_at is None:
            return False
        return behind <= 1 or commits - self.arrived_at > _PATIENCE * (self.arrived_at - self.sent_at)

    def end(self) -> None:
        self.source.send(m.EndHandOver(self.ticket))
