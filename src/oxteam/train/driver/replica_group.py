"""The trainers of one job, as its leader sees them: who has the job, who holds its state, and what they say."""

import math
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from oxteam.errors import NoWorkerLeft, UserError, size_in_words
from oxteam.team.cluster.scheduler import Entry
from oxteam.team.executors.pool import Arrived, Gang, Helper, Lost, error_of
from oxteam.team.executors.runtime import Failed
from oxteam.team.team import Team
from oxteam.team.transfer.fetch import Parcel
from oxteam.train import TRAINER_IMPORTS
from oxteam.train import protocol as m
from oxteam.train.core import data
from oxteam.train.core.batches import Slice, generators_kept
from oxteam.train.core.serialization import Packed, TooLarge, cut_at_tensors, pack
from oxteam.train.core.spec import Job
from oxteam.train.driver.watchdog import Watchdog
from oxteam.train.planner.load_balance import Pace

T = TypeVar("T")

_ENTRY = "oxteam.train.worker.main:serve"
_LARGEST_DATASET_SENT = 64_000_000  # to another machine; a larger one is streamed, so that training starts at once
_STRIKES_FOR_GOOD = 10  # for a fault that trying again soon will not mend


@dataclass(eq=False)
class Member:
    helper: Helper
    device: str = ""  # known once it has the job
    gpus: int = 0
    pace: Pace = field(default_factory=Pace)

    @property
    def name(self) -> str:
        return self.helper.name

    def send(self, message: object) -> None:
        self.helper.send(message)


class Crew:
    """`members` hold the job's current state. `recruits` do not, and become members between steps."""

    def __init__(self, team: Team, job: Job, notify: Callable[[str], None]) -> None:
        self.team, self.job, self.notify = team, job, notify
        self.members: dict[str, Member] = {}
        self.recruits: dict[str, Member] = {}
        self.on_recruit: Callable[[Member, Any], None] = lambda recruit, message: None
        self.under_way = False  # until then, every trainer has the state that it was set up with
        imports = [*TRAINER_IMPORTS, *(name for name in ("torchvision", "timm") if name in sys.modules)]
        self._held = ExitStack()
        self._held.enter_context(team._cluster.claiming(notify))
        self.gang = Gang(team._cluster, _ENTRY, imports, notify)
        self.gang.services["batch"] = self._load_for_worker
        self._parcels: tuple[Parcel, dict[str, Parcel]] | None = None

    def __enter__(self) -> Self:
        self._held.callback(self.gang.close)
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def roll(self) -> list[Entry]:
        return [worker for worker in self.team._cluster.granted() if self.team._only in (None, worker.name)]

    def hire(self, workers: Iterable[Entry]) -> None:
        self.gang.hire(workers)
        for name, helper in self.gang.helpers.items():
            if name not in self.members:
                self.recruits.setdefault(name, Member(helper))

    def admit(self, recruit: Member) -> None:
        """Between steps. Once the job is under way, the recruit first gets the state from a member."""
        if self.under_way and self.job.optimizer:
            machine, caught_up = recruit.helper.worker.machine, None
            peer = min(self.members.values(), key=lambda peer: peer.helper.worker.machine != machine)
            peer.send(m.Fetch(to=recruit.helper.address))
            try:
                caught_up = self.answer_of(recruit, m.CaughtUp, also_needed=peer)
            finally:
                # The lost peer's copy might yet arrive, steps too late, so the recruit's process starts again.
                if not caught_up and recruit.name in self.recruits:
                    del self.recruits[recruit.name]
                    self.gang.dismiss(recruit.helper)
        if self.recruits.get(recruit.name) is recruit:
            self.members[recruit.name] = self.recruits.pop(recruit.name)

    def start_over(self) -> bool:
        """With no member left: admit the fastest worker that sat out, if any, with the caller's own state."""
        while timed := [recruit for recruit in self.recruits.values() if recruit.pace.seconds_per_sample]:
            heir = min(timed, key=lambda recruit: recruit.pace.seconds_per_sample or 0.0)
            self.members[heir.name] = self.recruits.pop(heir.name)
            heir.send(m.State(pack(self.job.state())))
            with suppress(NoWorkerLeft):
                if self.answer_of(heir, m.CaughtUp):
                    return True
        return False

    def give_back(self) -> None:
        """Between steps: leave the workers that the leader has taken away, unless nobody else holds the state."""
        cluster = self.team._cluster
        taken = {worker.name for worker in cluster.workers()} - {worker.name for worker in cluster.granted()}
        for member in [each for each in (*self.recruits.values(), *self.members.values()) if each.name in taken]:
            if [*self.members] != [member.name]:
                self.drop(member, "is needed by its owner", strikes=0)

    def bench(self, member: Member) -> None:
        self.recruits[member.name] = self.members.pop(member.name)

    def begin(self) -> None:
        self.under_way = True
        if self.gang.is_local:
            self._parcels = None  # a copy of the model and the data, which only a newcomer would need

    def ask(self, question: object, answer_type: type[T]) -> T:
        """Put `question` to the nearest, then fastest, member, and to the next if that one is lost."""
        here = self.team._standing and self.team._standing.name

        def remoteness(member: Member) -> tuple[bool, float]:
            return member.helper.worker.machine != here, member.pace.seconds_per_sample or 0.0

        while True:
            asked = min(self.members.values(), key=remoteness)
            asked.send(question)
            if answer := self.answer_of(asked, answer_type):
                return answer

    def answer_of(self, asked: Member, answer_type: type[T], also_needed: Member | None = None) -> T | None:
        """Wait for it. None if `asked`, or the one `also_needed`, is lost first."""
        while all(self.gang.helpers.get(needed.name) is needed.helper for needed in (asked, also_needed or asked)):
            sender, message = self.receive()
            if sender is asked and isinstance(message, answer_type):
                return message
        return None

    def broadcast(self, message: object) -> None:
        for member in self.members.values():
            member.send(message)

    def receive(self, samples_due: float = 0) -> tuple[Member, Any]:
        """Wait for a trainer's next message. One that dies, freezes or runs out of memory gives `Lost`.

        So does one that hangs, if the most samples that any has to compute are given.
        """
        paces = [member.pace.seconds_per_sample or math.inf for member in self.members.values()]
        watchdog = Watchdog(samples_due * max(paces) if samples_due and paces else math.inf)
        while True:
            if not (event := self.gang.receive()):
                if watchdog.time_to_ask():
                    self.broadcast(m.Idle())
                if stuck := watchdog.stuck(self.members):
                    return self.drop(self.members[stuck], "is stuck in its work")
                continue
            helper, message = event
            sender = self.members.get(helper.name) or self.recruits[helper.name]
            match message:
                case Arrived():
                    worker = helper.worker
                    sender.send(m.Setup(*self._job_parcels(), worker.name, worker.slot, worker.device))
                    continue
                case m.Idle():
                    watchdog.note_idle(sender.name)
                    continue
                case Lost(reason):
                    return self.drop(sender, reason)
                case Failed(out_of_memory=True):
                    return self.drop(sender, "ran out of memory", _STRIKES_FOR_GOOD)
                case Failed() if self.under_way and sender.name in self.recruits:
                    return self.drop(sender, f"cannot join: {error_of(helper, message)}", _STRIKES_FOR_GOOD)
                case Failed():
                    raise error_of(helper, message)
                case m.Unreachable(address):
                    everyone = (*self.members.values(), *self.recruits.values())
                    if peer := next((p for p in everyone if p.helper.links and p.helper.address == address), None):
                        return self.drop(peer, "stopped answering")
                    continue
                case m.Ready(device, gpus):
                    sender.device, sender.gpus = device, gpus
            if sender.name in self.recruits:
                self.on_recruit(sender, message)
            return sender, message

    def drop(self, member: Member, reason: str, strikes: int = 1) -> tuple[Member, Lost]:
        was_working = self.members.pop(member.name, None) is not None
        self.recruits.pop(member.name, None)
        if self.gang.helpers.get(member.name) is member.helper:
            self.gang.dismiss(member.helper, strikes)
        if not self.members and (self.under_way or was_working or not self.recruits):
            raise NoWorkerLeft(
                f"{member.name} {reason}, and no worker is left. A worker ends when it is unplugged or killed, crashes "
                "in compiled code, or runs out of memory. For memory, use a smaller slice size (--slice-size), fewer "
                "workers (--processes) or smaller inputs. A run with a checkpoint can be resumed."
            )
        if was_working:
            self.notify(f"{member.name} {reason}. The others take over its work.")
        else:
            self.gang.tell_once(f"{member.name} {reason}.")
        return member, Lost(reason)

    def _job_parcels(self) -> tuple[Parcel, dict[str, Parcel]]:
        if self._parcels is None:
            try:
                job = pack(self.job)
            except Exception as error:
                raise UserError(
                    f"The model, loss or optimizer cannot be sent to the workers: {error}. "
                    "Open files, locks and connections do not travel: open them on first use."
                ) from error
            datasets = {name: packed for name in self.job.datasets if (packed := self._pack_dataset(name)) is not None}
            self._parcels = (
                self.gang.wrap(job, cut_at_tensors),
                {name: self.gang.wrap(packed, cut_at_tensors) for name, packed in datasets.items()},
            )
        return self._parcels

    def _pack_dataset(self, name: str) -> Packed | None:
        try:
            return pack(self.job.datasets[name], None if self.gang.is_local else _LARGEST_DATASET_SENT)
        except TooLarge:
            reason = f"holds over {size_in_words(_LARGEST_DATASET_SENT)}"
        except Exception as error:
            reason = f"cannot be sent to workers ({error})"
        self.gang.tell_once(f"The {name} data {reason}, so they are sent batches from here.")
        return None

    def _load_for_worker(self, dataset: str, piece: Slice) -> Packed:
        with generators_kept():
            return pack(data.load_batch(self.job, dataset, piece))
