"""A team as a driver sees it: the list of workers, its lease on them, and starting executors on them."""

import asyncio
import math
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, aclosing, closing, contextmanager, suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from distributed.core import send_recv

from oxteam.errors import UserError
from oxteam.report.run_status import Activity, RunState, RunStatus, current_or_unshown
from oxteam.team.cluster.lease import Lease, own_job
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.net.dask_tls import TeamSecurity, quieten_dask
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.rpc import RpcClient
from oxteam.team.system.processes import WAKE_SECONDS
from oxteam.timeouts import TIMEOUTS

BUSY_WITH = "jobs, another training or its owner's work"
_QUIET_WAIT_SECONDS = 3  # for a free worker, before the user is told of the wait


class Cluster:
    """Follows the worker list in the background until `cleanup` closes. If the leader is lost, the last list stays."""

    is_local = False

    def __init__(
        self,
        security: TeamSecurity,
        scheduler: str,
        cleanup: ExitStack,
        machine: str = "",
        find_leader: Callable[[], object] = lambda: None,
    ) -> None:
        quieten_dask()
        self.security, self._scheduler, self._machine = security, scheduler, machine
        self._lease: tuple[Lease, Future[None]] | None = None
        self._lease_users = 0
        self._workers: list[WorkerInfo] | None = None
        self._changed = threading.Condition()
        self._loop = BackgroundLoop("oxteam-worker-list")
        cleanup.callback(self._loop.close)
        self._loop.submit(self._follow(find_leader))

    def workers(self) -> list[WorkerInfo]:
        return self.wait_until(lambda workers: True, 2 * TIMEOUTS.connect)

    def wait_until(self, condition: Callable[[list[WorkerInfo]], bool], seconds: float | None) -> list[WorkerInfo]:
        """Returns the worker list once it meets `condition`, or the time is up."""
        deadline = monotonic() + (math.inf if seconds is None else seconds)
        with self._changed:
            while (self._workers is None or not condition(self._workers)) and (left := deadline - monotonic()) > 0:
                self._changed.wait(min(left, WAKE_SECONDS))
            if self._workers is None:
                raise UserError("The leader has stopped answering. Check that `oxteam lead` is still running.")
            return self._workers

    @contextmanager
    def leasing(self, notify: Callable[[str], None] | None) -> Iterator[None]:
        """Hold a lease on workers. With `notify`, first wait for a free one. Nested and concurrent uses share it."""
        self.workers()
        with self._changed:
            if self._lease is None:
                lease = Lease(self.rpc_client(), self._notify_changed)
                self._lease = lease, self._loop.submit(lease.renew_until_released())
            lease, self._lease_users = self._lease[0], self._lease_users + 1

        def is_served(workers: list[WorkerInfo]) -> bool:
            return lease.answered and (not notify or not workers or bool(self.granted()))

        try:
            if not is_served(self.wait_until(is_served, _QUIET_WAIT_SECONDS)) and notify:
                notify(f"Every machine is busy, with {BUSY_WITH}. Waiting for one.")
                run = current_or_unshown()
                run.state, run.activity = RunState.waiting, Activity(f"every machine is busy, with {BUSY_WITH}")
                self.wait_until(is_served, None)
                run.state, run.activity = RunState.preparing, Activity("starting")
            yield
        finally:
            with self._changed:
                self._lease_users -= 1
                last, self._lease = (None, self._lease) if self._lease_users else (self._lease, None)
            if last:
                self._loop.call(lease.release)
                wait([last[1]], TIMEOUTS.retry)
                last[1].cancel()

    def rpc_client(self) -> RpcClient:
        """A new connection to the leader's services."""
        return RpcClient(self._scheduler, self.security)

    def granted(self) -> list[WorkerInfo]:
        """The workers that a training may use now, each with the threads and the device that it may."""
        workers, lease = self.workers(), self._lease
        if lease is None or (grants := lease[0].grants) is None:
            return workers
        own = [(worker, grants[worker.name]) for worker in workers if worker.name in grants]
        return [replace(worker, threads=grant["threads"], device=grant["device"]) for worker, grant in own]

    @contextmanager
    def showing(self, run: RunStatus) -> Iterator[RunStatus]:
        """Make `run` the current one, and keep the status page told of it to its end."""
        ended = asyncio.Event()
        reporting = None if self.is_local else self._loop.submit(self._report(run, ended))
        try:
            with run.current():
                yield run
        finally:
            if reporting and not reporting.done():
                self._loop.call(ended.set)
                wait([reporting], TIMEOUTS.long_poll)
                reporting.cancel()

    async def _report(self, run: RunStatus, ended: asyncio.Event) -> None:
        with closing(self.rpc_client()) as rpc:
            while True:
                is_last = ended.is_set()
                with suppress(OSError, UserError):
                    await rpc.call("run", run.describe() | {"machine": self._machine, "job": own_job()})
                if is_last:
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(TIMEOUTS.queue_tick):
                        await ended.wait()

    def _notify_changed(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def start_executor(self, worker: WorkerInfo, entry: str, imports: Sequence[str]) -> Future[tuple[int, str]]:
        """Run `entry` in a new process of `worker`. The future gives its process id and address."""
        starting = self._call(worker, TIMEOUTS.executor_start, "start_executor", entry=entry, imports=list(imports))
        return self._loop.submit(starting)

    def stop_executor(self, worker: WorkerInfo, pid: int) -> Future[None]:
        return self._loop.submit(self._call(worker, TIMEOUTS.connect, "stop_executor", pid=pid))

    async def _call(self, worker: WorkerInfo, seconds: float, op: str, **arguments: Any) -> Any:
        async def call() -> Any:
            comm = await self.security.connect(worker.address)
            try:
                return await send_recv(comm, op=op, **arguments)
            finally:
                comm.abort()

        calling = asyncio.ensure_future(call())
        try:
            for _ in range(math.ceil(seconds)):
                if (await asyncio.wait([calling], timeout=1))[0]:
                    return calling.result()
                if all(listed.session != worker.session for listed in self._workers or []):
                    break
        finally:
            calling.cancel()
        raise TimeoutError

    async def _follow(self, find_leader: Callable[[], object]) -> None:
        while True:
            with suppress(OSError, UserError):
                async with aclosing(follow_workers(self._scheduler, self.security)) as updates:
                    async for workers in updates:
                        with self._changed:
                            self._workers = sorted(workers, key=lambda worker: (worker.machine, worker.slot))
                            self._changed.notify_all()
            await asyncio.sleep(TIMEOUTS.retry)
            with suppress(UserError):
                await asyncio.to_thread(find_leader)


async def follow_workers(scheduler: str, security: TeamSecurity) -> AsyncGenerator[list[WorkerInfo], None]:
    """Yield the workers at each change and every few seconds, applying revocations. OSError: the leader is lost."""
    with closing(RpcClient(scheduler, security)) as rpc:
        answer = None
        while True:
            answer = (await rpc.call("workers", answer)).body
            security.guard.revoke(answer["revoked"])
            yield [WorkerInfo(**worker) for worker in answer["workers"]]
