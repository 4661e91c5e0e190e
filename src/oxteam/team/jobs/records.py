"""What the queue knows of a job."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import PurePath
from typing import Any, Self

ListingHashes = list[str]  # names a listing of files, by the hashes of the listing's own pieces


class JobState(StrEnum):
    queued = "queued"
    running = "running"
    done = "done"
    failed = "failed"
    cancelled = "cancelled"


@dataclass(frozen=True)
class Resources:
    """What a machine offers, has free, or gives to a job."""

    cores: int
    memory: int = 0
    gpus: tuple[str, ...] = ()

    def __sub__(self, other: "Resources") -> "Resources":
        gpus = tuple(gpu for gpu in self.gpus if gpu not in other.gpus)
        return Resources(self.cores - other.cores, self.memory - other.memory, gpus)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["cores"], stored["memory"], tuple(stored["gpus"]))


@dataclass(frozen=True)
class ResourceRequest:
    """On each of `nodes` machines."""

    nodes: int = 1
    cores: int | None = 1  # None: the whole machine
    memory: int = 0
    gpus: int = 0
    seconds: float | None = None


class LaunchMode(StrEnum):
    once = "once"
    ranks = "ranks"  # on every machine, as torchrun does
    training = "training"  # once, and it uses the other machines as workers
    growing = "growing"  # a training that also takes idle machines


def runs_train(command: Sequence[str]) -> bool:
    words = [PurePath(command[0]).stem, *command[1:]]
    return words[:2] == ["oxteam", "train"] or words[1:4] == ["-m", "oxteam", "train"]


@dataclass(frozen=True)
class JobSpec:
    command: list[str]
    files: ListingHashes
    request: ResourceRequest = ResourceRequest()
    launch: LaunchMode = LaunchMode.once
    requirements: str | None = None  # the path of the requirements file, within `files`
    priority: int = 0
    retries: int = 0
    name: str = ""
    submitter: str = ""  # a machine
    owner: str = ""  # the user there
    array_index: int | None = None
    after: list[int] = field(default_factory=list)  # jobs that must be done first, and whose files it gets

    @property
    def is_training(self) -> bool:
        return self.launch is not LaunchMode.ranks and runs_train(self.command)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), request=ResourceRequest(**stored["request"]), launch=LaunchMode(stored["launch"]))


@dataclass
class JobPart:
    """A running job's share of one machine. Its agent fills in the last three, in that order."""

    machine: str
    agent: str  # changes when the machine's `join` starts again, which ends all of its jobs
    resources: Resources
    runs: bool = True  # False: only reserved, as a worker for the job's training
    rendezvous: list[Any] | None = None  # an address and a free port, once it is ready to start
    exit_code: int | None = None
    written: ListingHashes | None = None


@dataclass
class JobRecord:
    id: int
    spec: JobSpec
    submitted: float
    state: JobState = JobState.queued
    attempt: int = 0
    parts: list[JobPart] = field(default_factory=list)
    next_state: JobState | None = None  # the state that it is being stopped for
    reason: str = ""
    exit_code: int | None = None
    started: float | None = None
    ended: float | None = None
    cancelled_by: str | None = None
    checkpoint: ListingHashes | None = None  # of a training: its run's folder, from which the next attempt resumes

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        parts = [JobPart(**part | {"resources": Resources.from_json(part["resources"])}) for part in stored["parts"]]
        state, next_state = JobState(stored["state"]), stored["next_state"] and JobState(stored["next_state"])
        spec = JobSpec.from_json(stored["spec"])
        return replace(cls(**stored), spec=spec, parts=parts, state=state, next_state=next_state)

    def shown(self) -> dict[str, Any]:
        """An entry of `oxteam jobs --json`."""
        of_spec = "name", "command", "priority", "submitter", "owner", "array_index", "after"
        return {
            "id": self.id,
            "state": self.state,
            **{key: getattr(self.spec, key) for key in of_spec},
            "machines": [part.machine for part in self.parts],
            "attempts": self.attempt,
            "reason": self.reason,
            **{key: getattr(self, key) for key in ("exit_code", "submitted", "started", "ended", "cancelled_by")},
        }
