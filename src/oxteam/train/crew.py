"""The trainers at work on one job, as its leader sees them: who is there, and what they say."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Self, TypeVar

from oxteam.errors import UserError
from oxteam.team import machine
from oxteam.team.network import Closed, Link, Network
from oxteam.team.team import Team
from oxteam.train import TRAINER_IMPORTS
from oxteam.train import messages as m
from oxteam.train.job import Job
from oxteam.train.shares import Pace

T = TypeVar("T")

_ENTRY = "oxteam.train.trainer:serve"
_SILENT_SECONDS = 10  # with no heartbeat, after which a trainer counts as frozen
_LESS_MEMORY = "Use a smaller slice size (--slice-size), fewer workers (--processes) or smaller inputs."


@dataclass(eq=False)
class Member:
    name: str
    started: Future[tuple[int, str]]  # its process id and address
    link: Link | None = None
    ready: m.Ready | None = None
    pace: Pace = field(default_factory=Pace)
    silent_for: float = 0.0

    @property
    def address(self) -> str:
        return self.started.result()[1]

    def send(self, message: object) -> None:
        assert self.link is not None
        self.link.send(message)


class Lost:
    """Stands for a message from a member that has been dropped."""


class WorkerTraceback(Exception):
    """The cause of an error, as it appeared on the worker."""


class Crew:
    """`members` hold the job's current state. Recruits become members when they are admitted, between steps."""

    def __init__(self, team: Team, job: Job, notify: Callable[[str], None]) -> None:
        self.job = job
        self.members: dict[str, Member] = {}
        self.notify = notify
        self.cluster = team._cluster
        self.wishes = team._wishes
        self._recruits: dict[str, Member] = {}
        self._everyone: dict[str, Member] = {}
        self._noticed: set[str] = set()
        self._inbox: SimpleQueue[tuple[Link | Member, Any]] = SimpleQueue()
        self._last_look = monotonic()
        self._stale = False
        self._imports = [*TRAINER_IMPORTS, *(name for name in ("torchvision", "timm") if name in sys.modules)]
        self._packed_job: m.Packed | None = self._pack_job()
        self._network = Network(self.cluster.security, lambda link, message: self._inbox.put((link, message)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._network.close()
        started = [member for member in self._everyone.values() if member.link is not None]
        wait([self.cluster.stop_helper(member.name, member.started.result()[0]) for member in started])
        for member in self._everyone.values():
            member.started.add_done_callback(partial(self._stop_latecomer, member))

    def gather(self, workers: int) -> None:
        """Start trainers on the team's first `workers` workers, and wait until all have the job."""
        self.cluster.grow_to(workers)
        for name in self.cluster.workers()[:workers]:
            self._recruit(name)
        while not all(recruit.ready for recruit in self._recruits.values()):
            self.receive()
        self._enrol(list(self._recruits.values()))

    def admit_newcomers(self) -> None:
        """Between steps: give the job to workers that have joined the team, and the state to those that are ready."""
        self._stale, self._packed_job = True, None
        if self.wishes.workers is not None:
            for name in self.cluster.workers():
                self._recruit(name)
        if any(recruit.ready for recruit in self._recruits.values()):
            state = m.State(self.fetch_state())
            ready = [recruit for recruit in self._recruits.values() if recruit.ready]
            for recruit in ready:
                recruit.send(state)
                self.notify(f"{recruit.name} has joined.")
            self._enrol(ready)

    def fetch_state(self) -> m.Packed:
        return self.ask(m.Fetch(), m.State).state

    def ask(self, question: object, answer_type: type[T]) -> T:
        """Put `question` to the fastest member, and to the next if that one is lost."""
        while True:
            asked = min(self.members.values(), key=lambda member: member.pace.seconds_per_sample or 0.0)
            asked.send(question)
            while asked.name in self.members:
                sender, message = self.receive()
                if sender is asked and isinstance(message, answer_type):
                    return message

    def broadcast(self, message: object) -> None:
        for member in self.members.values():
            member.send(message)

    def threads_each(self, workers: int) -> int:
        return self.wishes.threads or max(1, machine.cores() // workers)

    def receive(self) -> tuple[Member, Any]:
        """Wait for a trainer's next message. A trainer that dies, freezes or fails is dropped, and gives `Lost`."""
        while True:
            if frozen := self._find_frozen():
                return self._drop(frozen, f"gave no sign of life for {_SILENT_SECONDS} s")
            try:
                source, message = self._inbox.get(timeout=m.HEARTBEAT_SECONDS)
            except Empty:
                continue
            present = [*self.members.values(), *self._recruits.values()]
            if sender := next((member for member in present if source in (member, member.link)), None):
                sender.silent_for = 0.0
                if event := self._interpret(sender, message):
                    return event

    def _interpret(self, sender: Member, message: Any) -> tuple[Member, Any] | None:
        match message:
            case Future():
                return self._introduce(sender)
            case m.Heartbeat():
                pass
            case m.Notice(text):
                if text not in self._noticed:
                    self._noticed.add(text)
                    self.notify(text)
            case m.Unreachable(peer):
                if peer in self.members and sender.name in self.members:
                    return self._drop(self.members[peer], "stopped answering")
            case Closed():
                return self._drop(sender, "stopped answering")
            case m.Failed(out_of_memory=True):
                return self._drop(sender, "ran out of memory")
            case m.Failed():
                raise UserError(f"{message.text} (on {sender.name})") from WorkerTraceback(f"\n{message.traceback}")
            case _:
                if isinstance(message, m.Ready):
                    sender.ready = message
                return sender, message
        return None

    def _recruit(self, name: str) -> None:
        if name not in self._everyone:
            recruit = Member(name, self.cluster.start_helper(name, _ENTRY, self._imports))
            self._recruits[name] = self._everyone[name] = recruit
            recruit.started.add_done_callback(lambda started: self._inbox.put((recruit, started)))

    def _introduce(self, recruit: Member) -> tuple[Member, Lost] | None:
        if error := recruit.started.exception():
            if isinstance(error, UserError):
                raise error
            return self._drop(recruit, f"could not start ({error!r})")
        recruit.link = self._network.dial(recruit.address)
        job = self._pack_job() if self._packed_job is None else self._packed_job
        recruit.send(m.Setup(job, recruit.name, self.cluster.workers().index(recruit.name), self.wishes.device))
        return None

    def _enrol(self, recruits: list[Member]) -> None:
        for recruit in recruits:
            self.members[recruit.name] = self._recruits.pop(recruit.name)
        self.broadcast(m.UseThreads(self.threads_each(len(self.members))))

    def _drop(self, member: Member, reason: str) -> tuple[Member, Lost]:
        self.members.pop(member.name, None)
        self._recruits.pop(member.name, None)
        if member.link is not None:
            member.link.close()
            self.cluster.stop_helper(member.name, member.started.result()[0])
        if not self.members and (self._stale or not self._recruits):
            raise UserError(
                f"{member.name} {reason}, and no worker is left. A worker ends when it runs out of memory, is killed, "
                f"or crashes in compiled code. {_LESS_MEMORY} A run with a checkpoint can be resumed."
            )
        self.notify(f"{member.name} {reason}. The others take over its work.")
        return member, Lost()

    def _find_frozen(self) -> Member | None:
        # Only time spent listening counts, so a leader that was itself busy or suspended blames nobody.
        now = monotonic()
        listened, self._last_look = min(now - self._last_look, m.HEARTBEAT_SECONDS), now
        for member in self.members.values():
            member.silent_for += listened
        silent = [member for member in self.members.values() if member.silent_for > _SILENT_SECONDS]
        # If all are silent, they are more likely inside a long call that holds the GIL, and nobody could take over.
        someone_lives = any(member.silent_for < _SILENT_SECONDS / 2 for member in self.members.values())
        return silent[0] if silent and someone_lives else None

    def _pack_job(self) -> m.Packed:
        try:
            return m.pack(self.job)
        except Exception as error:
            raise UserError(
                f"The model, dataset, loss or optimizer cannot be sent to the workers: {error}. "
                "Open files, locks and connections do not travel: have the dataset open them on first use."
            ) from error

    def _stop_latecomer(self, member: Member, started: Future[tuple[int, str]]) -> None:
        if member.link is None:
            with suppress(Exception):
                self.cluster.stop_helper(member.name, started.result()[0])
