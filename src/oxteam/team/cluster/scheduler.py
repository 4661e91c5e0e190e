"""A team's Dask scheduler, which also publishes the list of workers and of revoked certificates."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Scheduler, SchedulerPlugin

from oxteam.team.net.dask_tls import DASK_SETTINGS, LOOPBACK, UNUSED_HTTP_PORT, TeamSecurity, adopt
from oxteam.team.net.rpc import LongPoll, Service, handler_for
from oxteam.timeouts import TIMEOUTS


@dataclass(frozen=True)
class WorkerInfo:
    """A worker, as it describes itself."""

    name: str
    machine: str
    device: str | None  # None: each training picks the best that it finds
    threads: int | None  # None: each training divides the cores among its workers
    gpu: str | None
    slot: int  # which of its machine's workers it is
    cores: int
    memory: int
    system: str
    serial: str
    address: str
    session: str  # changes when it reconnects

    def threads_among(self, workers: int) -> int:
        """Its own number of threads, or else its share of the cores among that many."""
        return self.threads or max(1, self.cores // workers)


async def start_scheduler(
    security: TeamSecurity, host: str, evict_silent: bool, plugin: SchedulerPlugin, **handlers: Any
) -> Scheduler:
    with dask.config.set(DASK_SETTINGS):
        scheduler = Scheduler(
            host=host,
            port=0,
            protocol="tls",
            security=security,
            dashboard=False,
            dashboard_address=UNUSED_HTTP_PORT,
            worker_ttl=TIMEOUTS.worker_silence if evict_silent else 1e8,
            plugins=[plugin],
        )
    scheduler.handlers |= handlers
    await scheduler.start()
    return scheduler


class TeamScheduler(SchedulerPlugin):
    """Lives on one event loop."""

    def __init__(self, security: TeamSecurity) -> None:
        self._security = security
        self._scheduler: Any = None
        self._polls = LongPoll()
        self.services: dict[str, Service] = {"workers": lambda call: self._polls.answer(self._listing, call.body)}
        self.on_change: Callable[[], None] = lambda: None
        self.on_revocation: Callable[[], object] = lambda: None

    async def open(self, evict_silent: bool) -> str:
        """Returns the scheduler's address, on loopback. Other machines reach it through `accept`."""
        handler = handler_for(self.services)
        self._scheduler = await start_scheduler(self._security, LOOPBACK, evict_silent, self, oxteam=handler)
        return str(self._scheduler.address)

    async def accept(self, connection: socket.socket) -> None:
        adopt(self._scheduler.listener, connection)

    async def shutdown(self) -> None:
        """Not named `close`, which is a hook that Dask calls on its plugins while it closes."""
        with suppress(TimeoutError):  # it waits for frozen workers
            async with asyncio.timeout(3):
                await self._scheduler.close()

    def workers(self) -> list[WorkerInfo]:
        every = self._scheduler.workers.values() if self._scheduler else ()
        described = (worker for worker in every if "oxteam" in worker.extra)
        return [WorkerInfo(**each.extra["oxteam"], address=each.address, session=each.server_id) for each in described]

    async def evict(self, worker: WorkerInfo) -> None:
        await self._scheduler.remove_worker(worker.address, stimulus_id="oxteam-evict", close=False)

    def revoke(self, serials: Sequence[str]) -> None:
        if not self._security.guard.revoked.issuperset(serials):
            self._security.guard.revoke(serials)
            self.on_revocation()
            self._notify_changed()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._notify_changed()

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._notify_changed()

    def _notify_changed(self) -> None:
        self._polls.notify()
        self.on_change()

    def _listing(self) -> dict[str, Any]:
        return {"workers": [vars(worker) for worker in self.workers()], "revoked": sorted(self._security.guard.revoked)}
