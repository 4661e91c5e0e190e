"""The leader's queue service: it answers agents, users and drivers, and places jobs again after each change."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed.comm import Comm

from oxteam.errors import UserError, some
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.jobs import placement
from oxteam.team.jobs.job_files import JobFiles
from oxteam.team.jobs.leases import LeaseTable
from oxteam.team.jobs.lifecycle import JobLifecycle
from oxteam.team.jobs.records import JobRecord, JobSpec, JobState, ListingHashes, Resources
from oxteam.team.jobs.store import JobStore
from oxteam.team.net.rpc import LongPoll, RpcMessage, Service
from oxteam.timeouts import TIMEOUTS

_DAY = 86_400


@dataclass
class Machine:
    agent: str = ""
    capacity: Resources | None = None
    away: bool = False  # its owner is using it
    comm: Comm | None = None
    is_open: bool = True  # the leader can reach any of its ports
    leader_is_open: bool = True
    fault: str | None = None  # why it can start no job
    silent_for: float = 0.0  # counts ticks and not the clock, so that a leader that was suspended gives up nobody

    @property
    def is_here(self) -> bool:
        surely_silent_for = self.silent_for - TIMEOUTS.queue_tick  # it may have spoken just before the first tick
        return self.comm is not None and not self.comm.closed() and surely_silent_for <= 2 * TIMEOUTS.long_poll


@dataclass(frozen=True)
class Decline:
    """A machine could not start one job, whose files may be too large for it. Each time, it is tried again later."""

    reason: str
    pause: float
    until: float


class Dispatcher:
    """Lives on the leader's event loop."""

    def __init__(self, folder: Path, workers: Callable[[], list[WorkerInfo]], own_name: str) -> None:
        self._own_name = own_name
        self.lifecycle, self.leases, self.workers = JobLifecycle(JobStore(folder)), LeaseTable(), workers
        self.machines = {part.machine: Machine() for job in self.lifecycle.running() for part in job.parts}
        self._files = JobFiles(folder)
        self._close_checkpoints()
        self._waits: dict[int, str] = {}
        self._declines: dict[tuple[int, str], Decline] = {}  # by job and machine
        # By job and ticket, and then by node: the listing of what a running job has written, or why there is none.
        self._snapshots: dict[tuple[int, str], dict[int, ListingHashes | str]] = {}
        self._no_room: str | None = None  # while a job's files or output cannot be stored
        self._polls = LongPoll()

    def services(self) -> dict[str, Service]:
        verbs = "assignments report lease release submit jobs cancel output written snapshot put checkpoint"
        files: dict[str, Service] = {"lacking": self._files.lacking, "get": self._files.get}
        return files | {verb: getattr(self, f"_{verb}") for verb in verbs.split()}

    async def run(self) -> None:
        for tick in range(2**62):
            await asyncio.sleep(TIMEOUTS.queue_tick)
            with suppress(UserError):  # a full disk, which is reported to whoever next changes the queue
                for name, machine in list(self.machines.items()):
                    machine.silent_for += TIMEOUTS.queue_tick
                    if machine.silent_for > TIMEOUTS.machine_silence:
                        self.lifecycle.lose(name)
                        del self.machines[name]
                self.review()
                self._close_checkpoints()
                if tick % (_DAY // TIMEOUTS.queue_tick) == 60:
                    await asyncio.to_thread(self._files.delete_unused, self.lifecycle.needed_files())

    def review_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self.review)

    def review(self) -> None:
        """Start the jobs that fit, then grant what is left to trainings."""
        self.leases.release_expired()
        self._snapshots = {key: each for key, each in self._snapshots.items() if key[0] in self.lifecycle.unfinished}
        here = {name: machine for name, machine in self.machines.items() if machine.is_here}
        capacities = {name: machine.capacity for name, machine in here.items() if machine.capacity}
        away = {name for name, machine in here.items() if machine.away}
        self.leases.withdraw_from(away)
        waiting = self.lifecycle.waiting()
        barred = self._barred(here, [number for number, _ in waiting])
        decision = placement.decide(waiting, capacities, self.uses(), away, time.time(), barred)
        for number, shares in decision.starts.items():
            self.lifecycle.start(number, shares, {name: machine.agent for name, machine in here.items()})
        self._waits, uses = decision.waits, self.uses()
        free = {name: placement.free_on(name, capacity, uses) for name, capacity in capacities.items()}
        workers = [worker for worker in self.workers() if worker.machine not in away]
        self.leases.grant(workers, free, decision.reserved.keys(), self.lifecycle.unfinished)
        self._polls.notify()

    def _barred(self, here: Mapping[str, Machine], jobs: Sequence[int]) -> dict[int, dict[str, str]]:
        faults = {name: machine.fault for name, machine in here.items() if machine.fault}
        barred = dict.fromkeys(jobs, faults)
        closed = {name for name, machine in here.items() if not machine.is_open}
        closed |= {self._own_name for machine in here.values() if not machine.leader_is_open}
        firewalls = (
            f"its ranks dial each other on any port, which a firewall or router blocks on {some(sorted(closed))}; "
            "let the team's machines in there, and run `oxteam join` again"
        )
        for job in barred.keys() & self.lifecycle.needing_ports():
            barred[job] = barred[job] | dict.fromkeys(closed, firewalls)
        self._declines = {key: each for key, each in self._declines.items() if key[0] in self.lifecycle.unfinished}
        for (job, name), decline in self._declines.items():
            if job in barred and time.monotonic() < decline.until:
                barred[job] = {name: decline.reason} | barred[job]
        return barred

    def shown(self, job: JobRecord) -> dict[str, Any]:
        wait = self._no_room if job.state is JobState.running else self._waits.get(job.id)
        if awaited := self.lifecycle.awaited_by(job) if job.state is JobState.queued else None:
            wait = f"waits for job {some([*map(str, awaited)])} to end"
        reasons = filter(None, [job.reason if job.reason not in (wait or "") else None, wait])
        return job.shown() | {"reason": "; ".join(reasons)}

    def uses(self) -> list[placement.Usage]:
        return [*self.leases.uses(), *self.lifecycle.uses()]

    async def _assignments(self, call: RpcMessage) -> RpcMessage:
        name, agent = call.body["machine"], call.body["agent"]
        before = self.machines.get(name)
        machine = Machine(agent, Resources.from_json(call.body["capacity"]), call.body["away"], call.comm)
        machine.is_open, machine.leader_is_open = call.body["is_open"], call.body["leader_is_open"]
        machine.fault = call.body["fault"]
        if before is None or before.agent != agent:
            self.lifecycle.lose(name, except_agent=agent)
        self.machines[name] = machine
        if before is None or not before.is_here or (before.agent, before.away) != (agent, machine.away):
            self.review()

        def assignments() -> dict[str, Any]:
            found = self.lifecycle.assignments(name, agent)
            for each in found.values():
                asked = (key for key, nodes in self._snapshots.items() if each["node"] not in nodes)
                each["snapshots"] = [ticket for job, ticket in asked if job == each["job"]]
            return found

        return await self._polls.answer(assignments, call.body["known"])

    async def _report(self, call: RpcMessage) -> RpcMessage | None:
        """To the last report, it answers whether the files are now the job's."""
        report = call.body
        if call.pieces:
            where = report["job"], report["attempt"], report["node"], report["start"]
            with self._storing():
                self.lifecycle.store.add_output(*where, *call.pieces)
            return None
        with self._storing():
            self.lifecycle.record_report(report)
        if "declined" in report:
            last = self._declines.get(key := (report["job"], report["machine"]))
            pause = 2 * last.pause if last else TIMEOUTS.declined_job
            self._declines[key] = Decline(report["declined"], pause, time.monotonic() + pause)
            self.machines.get(report["machine"], Machine()).fault = report["fault"]
        with suppress(UserError):  # the report is stored, whatever else fails
            self.review()
        return RpcMessage(self.lifecycle.has_files_of(report))

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self._no_room = f"results wait on their machines until the leader can store them. {error}"
            raise
        self._no_room = None

    async def _lease(self, call: RpcMessage) -> RpcMessage:
        is_new = call.body["id"] not in self.leases.active
        lessee = self.leases.record_report(call.body, call.comm)
        if is_new:
            self.review()
        return await self._polls.answer(lessee.granted, call.body["grants"], TIMEOUTS.queue_tick)

    async def _release(self, call: RpcMessage) -> None:
        self.leases.active.pop(call.body["id"], None)
        self.review()

    async def _submit(self, call: RpcMessage) -> RpcMessage:
        jobs = self.lifecycle.submit(JobSpec.from_json(call.body["spec"]), call.body["array"])
        with suppress(UserError):  # it is queued, whatever else fails
            self.review()
        return RpcMessage(self.shown(self.lifecycle.job(jobs[0].id)))

    async def _jobs(self, call: RpcMessage) -> RpcMessage:
        jobs = [*self.lifecycle.unfinished.values(), *self.lifecycle.store.finished()]
        return RpcMessage([self.shown(job) for job in sorted(jobs, key=lambda job: job.id)])

    async def _cancel(self, call: RpcMessage) -> RpcMessage:
        self.lifecycle.cancel(call.body["job"], call.body["by"])
        self.review()
        return await self._polls.answer(lambda: self.lifecycle.job(call.body["job"]).state, "running")

    async def _output(self, call: RpcMessage) -> RpcMessage:
        job = self.lifecycle.job(call.body["job"])
        cursor, text = self.lifecycle.store.output(job.id, call.body["after"])
        return RpcMessage({"after": cursor, "job": self.shown(job)}, [text])

    async def _written(self, call: RpcMessage) -> RpcMessage:
        """Each machine's listing. A running job's machines are first asked for theirs, and meanwhile this is None."""
        key = number, _ = call.body["job"], call.body["ticket"]
        if self.lifecycle.job(number).state is JobState.running and key not in self._snapshots:
            self._snapshots[key] = {}
            self._polls.notify()

        def listings() -> list[ListingHashes] | None:
            if (job := self.lifecycle.job(number)).state is JobState.queued:
                raise UserError(f"Job {number} is queued, and has written nothing yet.")
            so_far = self._snapshots.get(key, {})
            found = [
                part.written or [] if part.written is not None or not part.runs else so_far.get(node)
                for node, part in enumerate(job.parts)
            ]
            if problem := next((each for each in found if isinstance(each, str)), None):
                raise UserError(f"Job {number}'s files cannot be fetched while it runs: {problem}")
            return None if None in found else found  # type: ignore[return-value]

        return await self._polls.answer(listings, None)

    async def _snapshot(self, call: RpcMessage) -> None:
        self._snapshots.get((call.body["job"], call.body["ticket"]), {})[call.body["node"]] = call.body["files"]
        self._polls.notify()

    async def _put(self, call: RpcMessage) -> None:
        is_only_copy, job = call.body["is_only_copy"], call.body.get("checkpoint_of")
        with self._storing() if is_only_copy and job is None else nullcontext():
            await asyncio.to_thread(self._files.write, call.pieces, is_only_copy, job)

    async def _checkpoint(self, call: RpcMessage) -> None:
        if self.lifecycle.record_checkpoint(call.body):
            await asyncio.to_thread(self._files.keep_checkpoint, call.body["job"], call.body["files"])

    def _close_checkpoints(self) -> None:
        for number in set(self._files.jobs_with_checkpoints()) - self.lifecycle.unfinished.keys():
            job = self.lifecycle.find(number)
            self._files.close_checkpoints(number, bool(job and job.parts and job.checkpoint == job.parts[0].written))
