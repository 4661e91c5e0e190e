"""The leader's record of trainings' leases: the workers granted to each."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from distributed.comm import Comm

from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.jobs.placement import Usage, free_on
from oxteam.team.jobs.records import JobRecord, LaunchMode, Resources
from oxteam.timeouts import TIMEOUTS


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

    job: int | None
    grants: dict[str, Grant]
    comm: Comm | None = None
    last_report: float = 0.0

    def granted(self) -> dict[str, Any]:
        return {name: asdict(grant) for name, grant in self.grants.items()}


class LeaseTable:
    def __init__(self) -> None:
        self.active: dict[str, Lessee] = {}
        self._expired: set[str] = set()

    def record_report(self, report: Mapping[str, Any], comm: Comm | None) -> Lessee:
        """A lessee that the leader does not know, as after its restart, keeps the grants that it reports.

        One whose lease had expired does not, as others may have been given them. It gets back those that are free.
        """
        if (name := report["id"]) not in self.active:
            grants = {} if name in self._expired else report["grants"] or {}
            self.active[name] = Lessee(report["job"], {worker: Grant(**grant) for worker, grant in grants.items()})
            self._expired.discard(name)
        lessee = self.active[name]
        lessee.comm, lessee.last_report = comm, time.monotonic()
        return lessee

    def release_expired(self) -> None:
        for name, lessee in list(self.active.items()):
            if time.monotonic() - lessee.last_report > TIMEOUTS.lease_silence or (lessee.comm and lessee.comm.closed()):
                del self.active[name]
                self._expired.add(name)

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
