"""The seats that a team offers a caller. A thread of its own keeps their executors, which last from call to call."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from oxteam.errors import UserError
from oxteam.kernels.browser.remote import Browsers
from oxteam.kernels.distributed import messages as m
from oxteam.kernels.distributed.array import Stock
from oxteam.kernels.distributed.device import ExecutorSeat, Seat
from oxteam.kernels.distributed.peers import Peers
from oxteam.kernels.distributed.worker_proxy import Outpost
from oxteam.team.cluster.client import Cluster
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.executors.pool import Arrived, Executor, ExecutorPool, Lost, error_of
from oxteam.team.executors.runtime import Failed
from oxteam.team.net.links import Network

_CLAIM_SECONDS = 2  # after the last call, so that a loop of calls claims once
_HELPER_SECONDS = 300  # after the last call, unless they hold a result
_LOOPBACK_BYTES_A_SECOND = 6e8

Offered = dict[str, memoryview]


@dataclass
class _Post:
    outpost: Outpost
    cpu: ExecutorSeat
    gpu: ExecutorSeat
    is_hardware: Future[bool] | None = None


class Fleet:
    def __init__(self, cluster: Cluster, machine: str | None) -> None:
        """The caller is on `machine`, where it stands in for the worker that has the cores."""
        self.is_open = True
        self.own_worker: WorkerInfo | None = None
        self.results: weakref.WeakSet[Stock] = weakref.WeakSet()
        self._cluster, self._machine = cluster, machine
        self._pool = ExecutorPool(cluster, f"{__package__}.worker:serve", (), lambda text: print(text, file=sys.stderr))
        self._pool.services["block"] = self._block
        self._network = Network(cluster.security, lambda link, message: self.peers.hear(link, message))  # type: ignore[arg-type]
        self.peers = Peers(self._network)
        self._browsers = Browsers(cluster, self._network.loop, self._announce) if machine else None
        self._posts: dict[Executor, _Post] = {}
        self._granted: dict[str, WorkerInfo] | None = None  # None while there is no claim
        self._users: dict[Callable[[], None], Offered] = {}
        self._suspects: list[str] = []
        self._last_use = monotonic()
        self._thread = threading.Thread(target=self._keep, name="oxteam-fleet", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.is_open = False
        self._pool.wake()
        self._thread.join()
        self._network.close()

    @contextmanager
    def in_use(self, on_change: Callable[[], None], offered: Offered) -> Iterator[None]:
        self._users[on_change] = offered
        if self._granted is None:
            self._pool.wake()
        try:
            yield
        finally:
            self._last_use = monotonic()
            del self._users[on_change]

    @property
    def is_claimed(self) -> bool:
        return self._granted is not None or not self.is_open

    @property
    def is_settled(self) -> bool:
        """No executor or GPU is still starting."""
        posts = self._posts
        starting = [executor for executor in list(self._pool.executors.values()) if executor not in posts]
        opening = [post for post in posts.values() if post.is_hardware and not post.is_hardware.done()]
        is_listed = self._browsers is None or self._browsers.is_listed
        return not self.is_open or (self.is_claimed and is_listed and not starting and not opening)

    def seats(self, backend: str) -> list[Seat]:
        found: list[Seat] = []
        for executor, post in self._posts.items():
            if (grant := (self._granted or {}).get(executor.name)) is None:
                continue
            found += [post.cpu] if backend != "webgpu" else []
            if backend == "webgpu" or (backend == "auto" and grant.device != "cpu"):
                if post.is_hardware is None:
                    number = int((grant.device or "").partition(":")[2] or 0)
                    post.is_hardware = post.outpost.ask(partial(m.OpenGpu, number=number))
                    post.is_hardware.add_done_callback(lambda _: self._announce())
                if is_usable(post.is_hardware, backend):
                    found.append(post.gpu)
        return found + (self._browsers.seats() if self._browsers and self.is_open and backend != "cpu" else [])

    def suspect(self, address: str) -> None:
        """The caller itself cannot get rows from that executor."""
        for post in self._posts.values():
            if post.outpost.executor.address == address:
                post.outpost.is_alive = False
        self._suspects.append(address)
        self._pool.wake()

    def tell_once(self, text: str) -> None:
        self._pool.tell_once(text)

    def _block(self, digest: str) -> bytes:
        for offered in list(self._users.values()):
            if digest in offered:
                return bytes(offered[digest])  # a copy, as the call may end before it is sent
        raise UserError("The call has ended.")

    def _announce(self) -> None:
        for on_change in list(self._users):
            on_change()

    def _keep(self) -> None:
        with closing(self._pool), ExitStack() as claim:
            try:
                while self.is_open:
                    with suppress(UserError):  # the leader is lost, and the last roll stands
                        self._review(claim)
                    if event := self._pool.receive():
                        self._hear(*event)
            finally:
                self.is_open, self.own_worker = False, None
                for executor in list(self._posts):
                    self._lose(executor, "has left")

    def _review(self, claim: ExitStack) -> None:
        idle_seconds = 0 if self._users else monotonic() - self._last_use
        if idle_seconds <= _CLAIM_SECONDS:
            if self._granted is None:
                claim.enter_context(self._cluster.leasing(None))
            granted = {worker.name: worker for worker in self._granted_or_none()}
            own = (w for w in granted.values() if w.machine == self._machine and w.device in (None, "cpu"))
            self.own_worker = next(own, None)
            self._pool.start(worker for worker in granted.values() if worker is not self.own_worker)
            if granted != self._granted:
                self._granted = granted
                self._announce()
        elif self._granted is not None:
            self._granted = None
            claim.close()
        holds_results = idle_seconds > _HELPER_SECONDS and any(not stock.is_released for stock in self.results)
        suspects, self._suspects = self._suspects, []
        for executor, post in self._posts.items():
            post.outpost.flush()
            if executor.address in suspects or (idle_seconds > _HELPER_SECONDS and not holds_results):
                self._pool.stop(executor, failures=executor.address in suspects)
                self._lose(executor, "stopped answering")

    def _granted_or_none(self) -> list[WorkerInfo]:
        try:
            return self._cluster.granted()
        except UserError as error:
            self.tell_once(str(error))
            return []

    def _hear(self, executor: Executor, message: Any) -> None:
        match message:
            case m.Answer():
                self._posts[executor].outpost.hear(message)
            case Arrived():
                worker, outpost = executor.worker, Outpost(executor)
                executor.send(m.Setup(worker.threads_among(len(self._pool.executors))))
                post = _Post(
                    outpost,
                    ExecutorSeat(executor.name, outpost, False),
                    ExecutorSeat(f"{executor.name} (GPU)", outpost, True),
                )
                if self._pool.is_local:
                    post.cpu.link = post.gpu.link = _LOOPBACK_BYTES_A_SECOND
                self._posts = self._posts | {executor: post}
                self._announce()
            case Lost(reason):
                if self._users:
                    self.tell_once(f"{executor.name} {reason}. Others will compute its tiles.")
                self._lose(executor, reason)
            case Failed():
                self.tell_once(str(error_of(executor, message)))
                self._pool.stop(executor)
                self._lose(executor, "failed")

    def _lose(self, executor: Executor, reason: str) -> None:
        post, self._posts = self._posts.get(executor), {h: p for h, p in self._posts.items() if h is not executor}
        if post:
            post.outpost.lose(reason)
        self._announce()


def is_usable(is_hardware: Future[bool], backend: str) -> bool:
    """A software GPU is slower than the cores that it runs on, and so is used only on request."""
    return is_hardware.done() and not is_hardware.exception() and (is_hardware.result() or backend == "webgpu")
