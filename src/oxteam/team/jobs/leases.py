"""Trainings that use the team's workers, as the leader sees them: what each holds, and how it is getting on."""

import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from distributed.comm import Comm

from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.jobs.placement import Use, left_of
from oxteam.team.jobs.records import Job, Launch, Room
from oxteam.timeouts import TIMEOUTS

_MOST_POINTS = 600
_ENDED_RUNS_KEPT = 3


@dataclass(frozen=True)
class Grant:
    machine: str
    threads: int
    device: str | None
    gpu: str | None = None
    of_its_job: bool = False  # and so counted already

    @property
    def use(self) -> Use:
        return Use(self.machine, Room(self.threads, 0, (self.gpu,) if self.gpu else ()))


@dataclass
class Guest:
    id: str
    title: str
    job: int | None
    seats: dict[str, Grant]
    comm: Comm | None = None
    heard: float = 0.0
    latest: Mapping[str, Any] | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)
    stride: int = 1

    def granted(self) -> dict[str, Any]:
        return {name: asdict(grant) for name, grant in self.seats.items()}

    def note(self, steps: Sequence[Mapping[str, Any]]) -> None:
        for self.latest in steps:
            step = self.latest["step"]
            if self.curve and step <= self.curve[-1][0]:  # another fold, or another fit
                self.curve, self.stride = [], 1
            if not self.curve or step >= self.curve[-1][0] + self.stride:
                self.curve.append((step, self.latest["loss"]))
            if len(self.curve) > _MOST_POINTS:
                self.curve, self.stride = self.curve[::2], 2 * self.stride


class Guests:
    def __init__(self) -> None:
        self.present: dict[str, Guest] = {}
        self.ended: deque[Guest] = deque(maxlen=_ENDED_RUNS_KEPT)

    def hear(self, report: Mapping[str, Any], comm: Comm | None) -> Guest:
        """One that the leader does not know, as after its restart, keeps what it says that it holds."""
        if back := next((guest for guest in self.ended if guest.id == report["id"]), None):  # it had to dial again
            self.ended.remove(back)
            self.present[back.id] = back
        if report["id"] not in self.present:
            job = int(report["job"]) if (report["job"] or "").isdecimal() else None
            seats = {name: Grant(**grant) for name, grant in (report["seats"] or {}).items()}
            title = f"job {job}" if job else f"a training from {report['machine']}"
            self.present[report["id"]] = Guest(report["id"], title, job, seats)
        guest = self.present[report["id"]]
        guest.comm, guest.heard = comm, time.monotonic()
        guest.note(report["steps"])
        return guest

    def release(self, name: str) -> None:
        guest = self.present.pop(name)
        if guest.latest:
            self.ended.append(guest)

    def release_the_gone(self) -> None:
        for name, guest in list(self.present.items()):
            if time.monotonic() - guest.heard > TIMEOUTS.lease_silence or (guest.comm and guest.comm.closed()):
                self.release(name)

    def uses(self) -> list[Use]:
        return [grant.use for guest in self.present.values() for grant in guest.seats.values() if not grant.of_its_job]

    def withdraw_from(self, away: Collection[str]) -> None:
        """A training keeps its last machines, without which it would lose its place."""
        for guest in self.present.values():
            guest.seats = {name: seat for name, seat in guest.seats.items() if seat.machine not in away} or guest.seats

    def grant(
        self, workers: Sequence[WorkerInfo], free: dict[str, Room], closed: Collection[str], jobs: Mapping[int, Job]
    ) -> None:
        """Give out what is `free`, to the earliest guest first. Nothing more goes from machines that are `closed`."""
        for guest in self.present.values():
            job = jobs.get(guest.job or 0)
            own = {part.machine: part.room for part in job.parts} if job else {}
            for worker in workers:
                machine, held = worker.machine, [seat.use for seat in guest.seats.values()]
                if worker.name in guest.seats:
                    continue
                if machine in own:
                    room = left_of(own[machine], [use for use in held if use.machine == machine])
                    if grant := _grant(worker, room, of_its_job=True):
                        guest.seats[worker.name] = grant
                elif machine not in closed and (not own or (job and job.spec.launch is Launch.growing)):
                    room = free.setdefault(machine, Room(0))
                    taken = any(worker.name in other.seats for other in self.present.values())
                    if not taken and (grant := _grant(worker, room, of_its_job=False)):
                        guest.seats[worker.name], free[machine] = grant, room - grant.use.room


def _grant(worker: WorkerInfo, room: Room, of_its_job: bool) -> Grant | None:
    gpu_is_free = worker.gpu in room.gpus
    if room.cores < 1 or (worker.gpu and worker.device and not gpu_is_free):
        return None
    threads = min(worker.threads or room.cores, room.cores)
    if worker.gpu and not gpu_is_free:  # it had chosen no device
        return Grant(worker.machine, threads, "cpu", None, of_its_job)
    return Grant(worker.machine, threads, worker.device, worker.gpu, of_its_job)
