"""The devices that may take part in a call: the driver's own CPU and GPU, and its team's."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from oxteam.kernels.cpu.engine import CpuEngine
from oxteam.kernels.distributed.device import Device, LocalDevice
from oxteam.kernels.gpu import native
from oxteam.kernels.python_backend import PythonEngine
from oxteam.team.system import resources

if TYPE_CHECKING:
    from oxteam.kernels.distributed.pool import DevicePool
    from oxteam.team.team import Team

HERE = "this machine"
_HAS_WGPU = find_spec("wgpu") is not None
_registries: dict["Team", "DeviceRegistry"] = {}
_lock = threading.Lock()


def registry_of(team: "Team | None") -> "DeviceRegistry":
    if team is None:
        return _local_registry()
    from oxteam.team.team import handle_of  # imported late, as it brings in Dask

    handle = handle_of(team)
    with _lock:
        if team not in _registries:

            def open_pool() -> "DevicePool":
                from oxteam.kernels.distributed.pool import DevicePool

                pool = DevicePool(handle.cluster, handle.machine)
                handle.cleanup.callback(pool.close)
                return pool

            _registries[team] = DeviceRegistry(open_pool, stands_by=handle.local is None or handle.local.fixed_size)
            handle.cleanup.callback(lambda: _registries.pop(team).retire())
        return _registries[team]


@cache
def _local_registry() -> "DeviceRegistry":
    return DeviceRegistry(None, stands_by=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_local_registry.cache_clear)


class DeviceRegistry:
    def __init__(self, open_pool: Callable[[], "DevicePool"] | None, stands_by: bool) -> None:
        """With `stands_by`, the driver leaves the work to the team, unless its machine is one of the workers."""
        self.has_team = open_pool is not None and stands_by
        self.pool: DevicePool | None = None
        self._open_pool, self._cores = open_pool, resources.cores()
        self._engine = CpuEngine(self._cores)
        self.cpu = LocalDevice(HERE, self._engine, False, lambda: self._pool().peers)
        self.python = LocalDevice(HERE, PythonEngine(), False, lambda: self._pool().peers)
        self._gpu: LocalDevice | None = None
        self.gpu_is_hardware: Future[bool] | None = None

    @property
    def may_have_gpu(self) -> bool:
        opened = self.gpu_is_hardware
        return _HAS_WGPU if opened is None or not opened.done() else not opened.exception() and opened.result()

    def in_use(
        self, on_change: Callable[[], None], with_team: bool, served_blocks: dict[str, memoryview]
    ) -> AbstractContextManager[None]:
        return self._pool().in_use(on_change, served_blocks) if with_team and self._open_pool else nullcontext()

    def retire(self) -> None:
        """The team has closed. Kernels that were bound to it now run locally."""
        self.has_team, self._open_pool = False, None

    def open_gpu(self) -> Future[bool]:
        with _lock:
            if self.gpu_is_hardware is None:
                self.gpu_is_hardware = ThreadPoolExecutor(1, "oxteam-gpu").submit(self._open_gpu)
            return self.gpu_is_hardware

    def local_devices(self, backend: str) -> list[Device]:
        if backend == "python":
            return [self.python]
        own = self.pool and self.pool.own_worker
        self.cpu.name, self._engine.threads = (own.name, own.threads or self._cores) if own else (HERE, self._cores)
        devices: list[Device] = [self.cpu] * (backend != "webgpu")
        wants_gpu = backend == "webgpu" or (backend == "auto" and self.may_have_gpu and not (own and own.device))
        if self._gpu and wants_gpu:
            self._gpu.name = f"{self.cpu.name} (GPU)"
            devices.append(self._gpu)
        return devices

    def _open_gpu(self) -> bool:
        engine, is_hardware = native.open_gpu()
        self._gpu = LocalDevice(f"{HERE} (GPU)", engine, True, lambda: self._pool().peers)
        return is_hardware

    def _pool(self) -> "DevicePool":
        with _lock:
            if self.pool is None:
                assert self._open_pool
                self.pool = self._open_pool()
            return self.pool
