"""A team's remote devices. A background thread starts and stops their executors, which persist between calls."""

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
from oxteam.kernels.distributed.array import DistributedArray
from oxteam.kernels.distributed.device import Device, ExecutorDevice
from oxteam.kernels.distributed.peers import PeerFetcher
from oxteam.kernels.distributed.worker_proxy import WorkerProxy
from oxteam.report.progress import say
from oxteam.team.cluster.client import Cluster
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.executors.pool import Arrived, Executor, ExecutorPool, Lost, error_of
from oxteam.team.executors.runtime import Failed
from oxteam.team.net.links import Network

_LEASE_SECONDS = 2  # kept after the last call, so that a loop of calls takes one lease
_EXECUTOR_SECONDS = 300  # executors end this long after the last call, unless they hold a result
_LOOPBACK_BYTES_A_SECOND = 6e8

ServedBlocks = dict[str, memoryview]


@dataclass
class _ExecutorDevices:
    proxy: WorkerProxy
    cpu: ExecutorDevice
    gpu: ExecutorDevice
    is_hardware: Future[bool] | None = None


class DevicePool:
    def __init__(self, cluster: Cluster, machine: str | None) -> None:
        """The driver runs on `machine`, where it takes the place of that machine's CPU worker."""
        self.is_open = True
        self.own_worker: WorkerInfo | None = None
        self.results: weakref.WeakSet[DistributedArray] = weakref.WeakSet()
        self._cluster, self._machine = cluster, machine
        self._executors = ExecutorPool(cluster, f"{__package__}.worker:serve", (), say)
        self._executors.services["block"] = self._block
        self.tell_once = self._executors.tell_once
        self._network = Network(cluster.security, lambda link, message: self.peers.handle(link, message))  # type: ignore[arg-type]
        self.peers = PeerFetcher(self._network)
        self._browsers = Browsers(cluster, self._network.loop, self._notify) if machine else None
        self._entries: dict[Executor, _ExecutorDevices] = {}
        self._granted: dict[str, WorkerInfo] | None = None  # None while there is no lease
        self._calls: dict[Callable[[], None], ServedBlocks] = {}
        self._unreachable: list[str] = []
        self._last_use = monotonic()
        self._thread = threading.Thread(target=self._maintain, name="oxteam-device-pool", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.is_open = False
        self._executors.wake()
        self._thread.join()
        self._network.close()

    @contextmanager
    def in_use(self, on_change: Callable[[], None], served_blocks: ServedBlocks) -> Iterator[None]:
        self._calls[on_change] = served_blocks
        if self._granted is None:
            self._executors.wake()
        try:
            yield
        finally:
            self._last_use = monotonic()
            del self._calls[on_change]

    @property
    def is_leased(self) -> bool:
        return self._granted is not None or not self.is_open

    @property
    def is_settled(self) -> bool:
        """No executor or GPU is still starting."""
        entries = self._entries
        starting = [executor for executor in list(self._executors.executors.values()) if executor not in entries]
        opening = [entry for entry in entries.values() if entry.is_hardware and not entry.is_hardware.done()]
        is_listed = self._browsers is None or self._browsers.is_listed
        return not self.is_open or (self.is_leased and is_listed and not starting and not opening)

    def devices(self, backend: str) -> list[Device]:
        found: list[Device] = []
        for executor, entry in self._entries.items():
            if (grant := (self._granted or {}).get(executor.name)) is None:
                continue
            found += [entry.cpu] if backend != "webgpu" else []
            if backend == "webgpu" or (backend == "auto" and grant.device != "cpu"):
                if entry.is_hardware is None:
                    number = int((grant.device or "").partition(":")[2] or 0)
                    entry.is_hardware = entry.proxy.request(partial(m.OpenGpu, number=number))
                    entry.is_hardware.add_done_callback(lambda _: self._notify())
                is_open = entry.is_hardware.done() and not entry.is_hardware.exception()
                # A software GPU is slower than the cores that it runs on, and so is used only on request.
                if is_open and (entry.is_hardware.result() or backend == "webgpu"):
                    found.append(entry.gpu)
        found += self._browsers.devices.values() if self._browsers and self.is_open and backend != "cpu" else []
        return found

    def report_unreachable(self, address: str) -> None:
        """The driver cannot fetch rows from that executor, which therefore counts as lost."""
        for entry in self._entries.values():
            if entry.proxy.executor.address == address:
                entry.proxy.is_alive = False
        self._unreachable.append(address)
        self._executors.wake()

    def _block(self, digest: str) -> bytes:
        for served_blocks in list(self._calls.values()):
            if digest in served_blocks:
                return bytes(served_blocks[digest])  # a copy, as the call may end before it is sent
        raise UserError("The call has ended.")

    def _notify(self) -> None:
        for on_change in list(self._calls):
            on_change()

    def _maintain(self) -> None:
        with closing(self._executors), ExitStack() as lease:
            try:
                while self.is_open:
                    with suppress(UserError):  # if the leader is lost, keep the last worker list
                        self._reconcile(lease)
                    if event := self._executors.receive():
                        self._handle(*event)
            finally:
                self.is_open, self.own_worker = False, None
                for executor in list(self._entries):
                    self._lose(executor, "has left")

    def _reconcile(self, lease: ExitStack) -> None:
        idle_seconds = 0 if self._calls else monotonic() - self._last_use
        if idle_seconds <= _LEASE_SECONDS:
            if self._granted is None:
                lease.enter_context(self._cluster.leasing(None))
            granted = {worker.name: worker for worker in self._granted_or_none()}
            own = (w for w in granted.values() if w.machine == self._machine and w.device in (None, "cpu"))
            self.own_worker = next(own, None)
            self._executors.start(worker for worker in granted.values() if worker is not self.own_worker)
            if granted != self._granted:
                self._granted = granted
                self._notify()
        elif self._granted is not None:
            self._granted = None
            lease.close()
        holds_results = idle_seconds > _EXECUTOR_SECONDS and any(not array.is_released for array in self.results)
        unreachable, self._unreachable = self._unreachable, []
        for executor, entry in self._entries.items():
            entry.proxy.flush()
            if executor.address in unreachable or (idle_seconds > _EXECUTOR_SECONDS and not holds_results):
                self._executors.stop(executor, failures=executor.address in unreachable)
                self._lose(executor, "stopped answering")

    def _granted_or_none(self) -> list[WorkerInfo]:
        try:
            return self._cluster.granted()
        except UserError as error:
            self.tell_once(str(error))
            return []

    def _handle(self, executor: Executor, message: Any) -> None:
        match message:
            case m.Answer():
                self._entries[executor].proxy.requests.resolve(message.ticket, message.value, message.error)
            case Arrived():
                worker, proxy = executor.worker, WorkerProxy(executor)
                executor.send(worker.threads_among(len(self._executors.executors)))
                cpu = ExecutorDevice(worker.name, proxy, on_gpu=False)
                gpu = ExecutorDevice(f"{worker.name} (GPU)", proxy, on_gpu=True)
                if self._executors.is_local:
                    cpu.bandwidth = gpu.bandwidth = _LOOPBACK_BYTES_A_SECOND
                self._entries = self._entries | {executor: _ExecutorDevices(proxy, cpu, gpu)}
                self._notify()
            case Lost(reason):
                if self._calls:
                    self.tell_once(f"{executor.name} {reason}. Others will compute its tiles.")
                self._lose(executor, reason)
            case Failed():
                self.tell_once(str(error_of(executor, message)))
                self._executors.stop(executor)
                self._lose(executor, "failed")

    def _lose(self, executor: Executor, reason: str) -> None:
        entry = self._entries.get(executor)
        self._entries = {other: kept for other, kept in self._entries.items() if other is not executor}
        if entry:
            entry.proxy.lose(reason)
        self._notify()
