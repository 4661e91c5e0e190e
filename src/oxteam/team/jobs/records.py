"""What the queue knows of a job."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

Bundle = list[str]  # the hashes of the pieces of a list of files


class State(StrEnum):
    queued = "queued"
    running = "running"
    done = "done"
    failed = "failed"
    cancelled = "cancelled"


@dataclass(frozen=True)
class Room:
    """What a machine offers, has free, or gives to a job."""

    cores: int
    memory: int = 0
    gpus: tuple[str, ...] = ()

    def __sub__(self, other: "Room") -> "Room":
        gpus = tuple(gpu for gpu in self.gpus if gpu not in other.gpus)
        return Room(self.cores - other.cores, self.memory - other.memory, gpus)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["cores"], stored["memory"], tuple(stored["gpus"]))


@dataclass(frozen=True)
class Ask:
    """On each of `nodes` machines."""

    nodes: int = 1
    cores: int | None = 1  # None: the whole machine
    memory: int = 0
    gpus: int = 0
    seconds: float | None = None


class Launch(StrEnum):
    once = "once"
    ranks = "ranks"  # on every machine, as torchrun does
    training = "training"  # once, and it uses the other machines as workers
    growing = "growing"  # a training that also takes idle machines


@dataclass(frozen=True)
class Spec:
    command: list[str]
    files: Bundle
    ask: Ask = Ask()
    launch: Launch = Launch.once
    requirements: str | None = None  # among the files
    priority: int = 0
    retries: int = 0
    name: str = ""
    submitter: str = ""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), ask=Ask(**stored["ask"]), launch=Launch(stored["launch"]))


@dataclass
class Part:
    """A running job's share of one machine. Its agent fills in the last three, in that order."""

    machine: str
    agent: str  # changes when the machine's `join` starts again, which nothing on it survives
    room: Room
    runs: bool = True  # or is only held, for a training
    meeting: list[Any] | None = None  # an address and a free port, once it is ready to start
    exit_code: int | None = None
    written: Bundle | None = None


@dataclass
class Job:
    id: int
    spec: Spec
    submitted: float
    state: State = State.queued
    attempt: int = 0
    parts: list[Part] = field(default_factory=list)
    verdict: State | None = None  # the state that it is being stopped for
    reason: str = ""
    exit_code: int | None = None
    started: float | None = None
    ended: float | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        parts = [Part(**part | {"room": Room.from_json(part["room"])}) for part in stored["parts"]]
        state, verdict = State(stored["state"]), stored["verdict"] and State(stored["verdict"])
        return replace(cls(**stored), spec=Spec.from_json(stored["spec"]), parts=parts, state=state, verdict=verdict)

    def shown(self) -> dict[str, Any]:
        """An entry of `oxteam jobs --json`."""
        spec = self.spec
        return {
            "id": self.id,
            "state": self.state,
            "name": spec.name,
            "command": spec.command,
            "priority": spec.priority,
            "submitter": spec.submitter,
            "machines": [part.machine for part in self.parts],
            "attempts": self.attempt,
            "reason": self.reason,
            **{key: getattr(self, key) for key in ("exit_code", "submitted", "started", "ended")},
        }
