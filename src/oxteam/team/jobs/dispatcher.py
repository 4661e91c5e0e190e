"""The leader's queue service: it answers agents, users and drivers, and places jobs again after each change."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed.comm import Comm

from oxteam import storage
from oxteam.errors import UserError, some
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.jobs import placement
from oxteam.team.jobs.leases import LeaseTable
from oxteam.team.jobs.lifecycle import JobLifecycle
from oxteam.team.jobs.records import JobRecord, JobSpec, JobState, ListingHashes, Resources
from oxteam.team.jobs.store import JobStore
from oxteam.team.jobs.working_dir import KEPT_DAYS
from oxteam.team.net.rpc import LongPoll, RpcMessage, Service
from oxteam.team.transfer.blob_store import BlobStore, digest_of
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
        return self.comm is not None and not self.comm.closed() and self.silent_for <= 2 * TIMEOUTS.long_poll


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
        self._files = BlobStore(storage.private_folder(folder / "files"))
        self._waits: dict[int, str] = {}
        self._declines: dict[tuple[int, str], Decline] = {}  # by job and machine
        self._no_room: str | None = None  # while a job's files or output cannot be stored
        self._polls = LongPoll()

    def services(self) -> dict[str, Service]:
        verbs = "assignments report lease release submit jobs cancel output written lacking put get"
        return {verb: getattr(self, f"_{verb}") for verb in verbs.split()}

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
                if tick % (_DAY // TIMEOUTS.queue_tick) == 60:
                    listings = [job.spec.files for job in self.lifecycle.unfinished.values()]
                    await asyncio.to_thread(self._delete_unused_files, listings)

    def review_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self.review)

    def review(self) -> None:
        """Start the jobs that fit, then grant what is left to trainings."""
        self.leases.release_expired()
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

    def shown_jobs(self, latest_finished: int = -1) -> list[dict[str, Any]]:
        jobs = [*self.lifecycle.unfinished.values(), *self.lifecycle.store.finished(latest_finished)]
        return [self._shown(job) for job in sorted(jobs, key=lambda job: job.id)]

    def _shown(self, job: JobRecord) -> dict[str, Any]:
        wait = self._no_room if job.state is JobState.running else self._waits.get(job.id)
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
        return await self._polls.answer(lambda: self.lifecycle.assignments(name, agent), call.body["known"])

    async def _report(self, call: RpcMessage) -> None:
        report = call.body
        if call.pieces:
            where = report["job"], report["attempt"], report["node"], report["start"]
            with self._storing():
                self.lifecycle.store.add_output(*where, *call.pieces)
            return
        with self._storing():
            self.lifecycle.record_report(report)
        if "declined" in report:
            last = self._declines.get(key := (report["job"], report["machine"]))
            pause = 2 * last.pause if last else TIMEOUTS.declined_job
            self._declines[key] = Decline(report["declined"], pause, time.monotonic() + pause)
            self.machines.get(report["machine"], Machine()).fault = report["fault"]
        self.review()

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
        self.leases.record_report(call.body, None)
        self.leases.release(call.body["id"])
        self.review()

    async def _submit(self, call: RpcMessage) -> RpcMessage:
        number = self.lifecycle.submit(JobSpec.from_json(call.body)).id
        with suppress(UserError):  # it is queued, whatever else fails
            self.review()
        return RpcMessage(self._shown(self.lifecycle.job(number)))

    async def _jobs(self, call: RpcMessage) -> RpcMessage:
        return RpcMessage(self.shown_jobs())

    async def _cancel(self, call: RpcMessage) -> RpcMessage:
        self.lifecycle.cancel(call.body)
        self.review()
        return await self._polls.answer(lambda: self.lifecycle.job(call.body).state, "running")

    async def _output(self, call: RpcMessage) -> RpcMessage:
        job = self.lifecycle.job(call.body["job"])
        cursor, text = self.lifecycle.store.output(job.id, call.body["after"])
        return RpcMessage({"after": cursor, "job": self._shown(job)}, [text])

    async def _written(self, call: RpcMessage) -> RpcMessage:
        job = self.lifecycle.job(call.body)
        if job.id in self.lifecycle.unfinished:
            waiting = f"`oxteam logs {job.id} --follow` waits for that"
            raise UserError(f"Job {job.id} is {job.state}, and its files come when it ends. {waiting}.")
        return RpcMessage([part.written or [] for part in job.parts])

    async def _lacking(self, call: RpcMessage) -> RpcMessage:
        """The other pieces are marked as used, so that they outlast the job that is about to name them."""
        return RpcMessage(await asyncio.to_thread(lambda: [each for each in call.body if not self._files.touch(each)]))

    async def _put(self, call: RpcMessage) -> None:
        with self._storing() if (is_only_copy := call.body["is_only_copy"]) else nullcontext():
            await asyncio.to_thread(self._write_pieces, call.pieces, is_only_copy)

    async def _get(self, call: RpcMessage) -> RpcMessage:
        return RpcMessage(None, await asyncio.to_thread(self._read_pieces, call.body))

    def _write_pieces(self, pieces: Sequence[bytes], is_only_copy: bool) -> None:
        with storage.writing(self._files.folder):
            for piece in pieces:
                self._files.put(digest_of(piece), piece, is_only_copy)

    def _read_pieces(self, digests: Sequence[str]) -> list[bytes]:
        pieces = [piece for piece in map(self._files.get, digests) if piece is not None]
        if len(pieces) < len(digests):
            raise UserError("The leader no longer holds those files. Submit the job again.")
        return pieces

    def _delete_unused_files(self, listings: list[ListingHashes]) -> None:
        """Keeps all that `listings` name, however old."""
        needed: set[str] = set()
        for hashes in set(map(tuple, listings)):
            files = json.loads(b"".join(self._read_pieces(hashes)))["files"]
            needed.update(hashes, *(file["pieces"] for file in files.values()))
        self._files.delete_unused(KEPT_DAYS * _DAY, keep=needed)
