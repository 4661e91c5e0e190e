"""The leader's record of trainings' leases: the workers granted to each, and its progress for the status page."""

import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from distributed.comm import Comm

from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.jobs.placement import Usage, free_on
from oxteam.team.jobs.records import JobRecord, LaunchMode, Resources
from oxteam.timeouts import TIMEOUTS

_MOST_POINTS = 600
_ENDED_RUNS_KEPT = 3


@dataclass(frozen=True)
class Grant:
    machine: str
    threads: int
    device: str | None
    gpu: str | None = None
    of_its_job: bool = False  # part of the share of the job that runs the training, and so already counted as used

    @property
    def use(self) -> Usage:
        return Usage(self.machine, Resources(self.threads, 0, (self.gpu,) if self.gpu else ()))


@dataclass
class Lessee:
    """A training that holds a lease."""

    id: str
    title: str
    job: int | None
    grants: dict[str, Grant]
    comm: Comm | None = None
    last_report: float = 0.0
    latest: Mapping[str, Any] | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)
    stride: int = 1

    def granted(self) -> dict[str, Any]:
        return {name: asdict(grant) for name, grant in self.grants.items()}

    def record_steps(self, steps: Sequence[Mapping[str, Any]]) -> None:
        for self.latest in steps:
            step = self.latest["step"]
            if self.curve and step <= self.curve[-1][0]:  # another fold, or another fit
                self.curve, self.stride = [], 1
            if not self.curve or step >= self.curve[-1][0] + self.stride:
                self.curve.append((step, self.latest["loss"]))
            if len(self.curve) > _MOST_POINTS:
                self.curve, self.stride = self.curve[::2], 2 * self.stride


class LeaseTable:
    def __init__(self) -> None:
        self.active: dict[str, Lessee] = {}
        self.ended: deque[Lessee] = deque(maxlen=_ENDED_RUNS_KEPT)

    def record_report(self, report: Mapping[str, Any], comm: Comm | None) -> Lessee:
        """A lessee that the leader does not know, as after its restart, keeps the grants that it reports."""
        if returning := next((each for each in self.ended if each.id == report["id"]), None):  # it has reconnected
            self.ended.remove(returning)
            self.active[returning.id] = returning
            returning.grants = {}  # others may have been given them meanwhile; it gets back those that are free
        if report["id"] not in self.active:
            job = int(report["job"]) if (report["job"] or "").isdecimal() else None
            grants = {name: Grant(**grant) for name, grant in (report["grants"] or {}).items()}
            title = f"job {job}" if job else f"a training from {report['machine']}"
            self.active[report["id"]] = Lessee(report["id"], title, job, grants)
        lessee = self.active[report["id"]]
        lessee.comm, lessee.last_report = comm, time.monotonic()
        lessee.record_steps(report["steps"])
        return lessee

    def release(self, name: str) -> None:
        lessee = self.active.pop(name)
        if lessee.latest:
            self.ended.append(lessee)

    def release_expired(self) -> None:
        for name, lessee in list(self.active.items()):
            if time.monotonic() - lessee.last_report > TIMEOUTS.lease_silence or (lessee.comm and lessee.comm.closed()):
                self.release(name)

    def uses(self) -> list[Usage]:
        grants = (grant for lessee in self.active.values() for grant in lessee.grants.values())
        return [grant.use for grant in grants if not grant.of_its_job]

    def withdraw_from(self, away: Collection[str]) -> None:
        """Take back the grants on those machines, unless a training has no others: it would lose its state."""
        for lessee in self.active.values():
            others = {name: grant for name, grant in lessee.grants.items() if grant.machine not in away}
            lessee.grants = others or lessee.grants

    def grant(
        self,
        workers: Sequence[WorkerInfo],
        free: dict[str, Resources],
        reserved: Collection[str],
        jobs: Mapping[int, JobRecord],
    ) -> None:
        """Give out what is `free`, to the earliest lessee first, but not on machines `reserved` for a waiting job."""
        for lessee in self.active.values():
            job = jobs.get(lessee.job or 0)
            own = {part.machine: part.resources for part in job.parts} if job else {}
            for worker in workers:
                machine = worker.machine
                if worker.name in lessee.grants:
                    continue
                if machine in own:
                    resources = free_on(machine, own[machine], [grant.use for grant in lessee.grants.values()])
                    if grant := _grant(worker, resources, of_its_job=True):
                        lessee.grants[worker.name] = grant
                elif machine not in reserved and (not own or (job and job.spec.launch is LaunchMode.growing)):
                    resources = free.setdefault(machine, Resources(0))
                    taken = any(worker.name in other.grants for other in self.active.values())
                    if not taken and (grant := _grant(worker, resources, of_its_job=False)):
                        lessee.grants[worker.name], free[machine] = grant, resources - grant.use.resources


def _grant(worker: WorkerInfo, resources: Resources, of_its_job: bool) -> Grant | None:
    gpu_is_free = worker.gpu in resources.gpus
    if resources.cores < 1 or (worker.gpu and worker.device and not gpu_is_free):
        return None
    threads = min(worker.threads or resources.cores, resources.cores)
    if worker.gpu and not gpu_is_free:  # it had chosen no device
        return Grant(worker.machine, threads, "cpu", None, of_its_job)
    return Grant(worker.machine, threads, worker.device, worker.gpu, of_its_job)
