"""A team as one of its callers sees it: who is on the roll, and starting executors on them."""

import asyncio
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from oxteam import tls
from oxteam.errors import UserError
from oxteam.team.cluster import watch
from oxteam.team.cluster.lease import Lease
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.net import addresses
from oxteam.team.net.dask_tls import TeamSecurity, quieten_dask
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.rpc import RpcClient
from oxteam.timeouts import TIMEOUTS

_PATIENT_SECONDS = 3


class Cluster:
    """Follows the roll in the background, until `held` closes. If the leader is lost, the last roll stands."""

    is_local = False

    def __init__(
        self, identity: tls.Identity, find_scheduler: Callable[[], str], held: ExitStack, caller: str = ""
    ) -> None:
        quieten_dask()
        self._caller, self._scheduler = caller, ""
        self._claim: tuple[Lease, Future[None]] | None = None
        self._claimants = 0
        self.security = TeamSecurity(identity)
        self._entries: list[WorkerInfo] | None = None
        self._changed = threading.Condition()
        self._loop = BackgroundLoop("oxteam-roll")
        held.callback(self._loop.close)
        self._loop.submit(self._follow(find_scheduler))

    def workers(self) -> list[WorkerInfo]:
        return self.wait_until(lambda entries: True, 2 * TIMEOUTS.connect)

    def wait_until(self, condition: Callable[[list[WorkerInfo]], bool], seconds: float | None) -> list[WorkerInfo]:
        """Returns the roll once it meets `condition`, or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self._entries is not None and condition(self._entries), seconds)
            if self._entries is None:
                raise UserError(
                    "The leader answers, but its scheduler does not. Check that its firewall admits the "
                    f"{addresses.PORTS - 1} TCP ports after the leader's own."
                )
            return self._entries

    @contextmanager
    def leasing(self, notify: Callable[[str], None] | None) -> Iterator[None]:
        """Hold workers; with `notify`, having waited until one is free. Nested and concurrent uses share one claim."""
        self.workers()
        with self._changed:
            if self._claim is None:
                claim = Lease(self.line(), self._caller, self._announce)
                self._claim = claim, self._loop.submit(claim.keep())
            claim, self._claimants = self._claim[0], self._claimants + 1

        def is_served(entries: list[WorkerInfo]) -> bool:
            return claim.answered and (not notify or not entries or bool(self.granted()))

        try:
            if not is_served(self.wait_until(is_served, _PATIENT_SECONDS)) and notify:
                notify("Every machine is busy, with jobs, another training or its owner's work. Waiting for one.")
                self.wait_until(is_served, None)
            yield
        finally:
            with self._changed:
                self._claimants -= 1
                last, self._claim = (None, self._claim) if self._claimants else (self._claim, None)
            if last:
                self._loop.call(claim.release)
                wait([last[1]], TIMEOUTS.retry)
                last[1].cancel()

    def line(self) -> RpcClient:
        """To the leader's services."""
        return RpcClient(lambda: self._scheduler, self.security)

    def granted(self) -> list[WorkerInfo]:
        """The workers that a training may use now, each with the threads and the device that it may."""
        workers, claim = self.workers(), self._claim
        if claim is None or (seats := claim[0].seats) is None:
            return workers
        return [
            replace(w, threads=seats[w.name]["threads"], device=seats[w.name]["device"])
            for w in workers
            if w.name in seats
        ]

    def tell(self, step: Mapping[str, Any]) -> None:
        """Show a training's step on the status page."""
        if claim := self._claim:
            claim[0].tell(step)

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def start_executor(self, worker: WorkerInfo, entry: str, imports: Sequence[str]) -> Future[tuple[int, str]]:
        """Run `entry` in a new process of `worker`. The future gives its process id and address."""
        return self._loop.submit(
            self._call(worker, TIMEOUTS.executor_start, "start_executor", entry=entry, imports=list(imports))
        )

    def stop_executor(self, worker: WorkerInfo, pid: int) -> Future[None]:
        return self._loop.submit(self._call(worker, TIMEOUTS.connect, "stop_executor", pid=pid))

    async def _call(self, worker: WorkerInfo, seconds: float, op: str, **arguments: Any) -> Any:
        calling = asyncio.ensure_future(watch.call(worker.address, self.security, op, **arguments))
        try:
            for _ in range(math.ceil(seconds)):
                if (await asyncio.wait([calling], timeout=1))[0]:
                    return calling.result()
                if all(entry.session != worker.session for entry in self._entries or []):
                    break
        finally:
            calling.cancel()
        raise TimeoutError

    async def _follow(self, find_scheduler: Callable[[], str]) -> None:
        while True:
            with suppress(OSError, UserError):
                self._scheduler = await asyncio.to_thread(find_scheduler)
                async with aclosing(watch.follow_roll(self._scheduler, self.security)) as rolls:
                    async for entries in rolls:
                        with self._changed:
                            self._entries = sorted(entries, key=lambda entry: (entry.machine, entry.slot))
                            self._changed.notify_all()
            await asyncio.sleep(TIMEOUTS.retry)
