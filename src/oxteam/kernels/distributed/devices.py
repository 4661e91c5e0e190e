"""Who may take part in a call: the caller's own cores and GPU, and its team's fleet."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from oxteam.kernels.cpu.engine import CpuEngine
from oxteam.kernels.distributed.device import OwnSeat, Seat
from oxteam.kernels.gpu import native
from oxteam.kernels.python_backend import PythonEngine
from oxteam.team.system import resources

if TYPE_CHECKING:
    from oxteam.kernels.distributed.pool import Fleet
    from oxteam.team.team import Team

HERE = "this machine"
_rosters: dict["Team", "Roster"] = {}
_lock = threading.Lock()


def roster_of(team: "Team | None") -> "Roster":
    if team is None:
        return _alone()
    from oxteam.team.team import handle_of  # a kernel with no team is spared Dask's import

    handle = handle_of(team)
    with _lock:
        if team not in _rosters:

            def open_fleet() -> "Fleet":
                from oxteam.kernels.distributed.pool import Fleet

                fleet = Fleet(handle.cluster, handle.machine)
                handle.cleanup.callback(fleet.close)
                return fleet

            _rosters[team] = Roster(open_fleet, stands_by=handle.local is None or handle.local.fixed_size)
            handle.cleanup.callback(lambda: _rosters.pop(team).retire())
        return _rosters[team]


@cache
def _alone() -> "Roster":
    return Roster(None, stands_by=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_alone.cache_clear)


class Roster:
    def __init__(self, open_fleet: Callable[[], "Fleet"] | None, stands_by: bool) -> None:
        """With `stands_by`, the caller leaves the work to the team, unless its machine is one of the workers."""
        self.has_team = open_fleet is not None and stands_by
        self.fleet: Fleet | None = None
        self._open_fleet, self._cores = open_fleet, resources.cores()
        self._engine = CpuEngine(self._cores)
        self.cpu = OwnSeat(HERE, self._engine, False, lambda: self._fleet().peers)
        self.python = OwnSeat(HERE, PythonEngine(), False, lambda: self._fleet().peers)
        self._gpu: OwnSeat | None = None
        self.gpu_is_hardware: Future[bool] | None = None

    @property
    def may_have_gpu(self) -> bool:
        opened = self.gpu_is_hardware
        return _has_wgpu() if opened is None or not opened.done() else not opened.exception() and opened.result()

    def in_use(
        self, on_change: Callable[[], None], with_team: bool, offered: dict[str, memoryview]
    ) -> AbstractContextManager[None]:
        return self._fleet().in_use(on_change, offered) if with_team and self._open_fleet else nullcontext()

    def retire(self) -> None:
        """The team has closed. Calls that were made ready for it run here."""
        self.has_team, self._open_fleet = False, None

    def open_gpu(self) -> Future[bool]:
        with _lock:
            if self.gpu_is_hardware is None:
                self.gpu_is_hardware = ThreadPoolExecutor(1, "oxteam-gpu").submit(self._open_gpu)
            return self.gpu_is_hardware

    def own_seats(self, backend: str) -> list[Seat]:
        if backend == "python":
            return [self.python]
        own = self.fleet and self.fleet.own_worker
        self.cpu.name, self._engine.threads = (own.name, own.threads or self._cores) if own else (HERE, self._cores)
        seats: list[Seat] = [self.cpu] * (backend != "webgpu")
        wants_gpu = backend == "webgpu" or (backend == "auto" and self.may_have_gpu and not (own and own.device))
        if self._gpu and wants_gpu:
            self._gpu.name = f"{self.cpu.name} (GPU)"
            seats.append(self._gpu)
        return seats

    def _open_gpu(self) -> bool:
        engine, is_hardware = native.open_gpu()
        self._gpu = OwnSeat(f"{HERE} (GPU)", engine, True, lambda: self._fleet().peers)
        return is_hardware

    def _fleet(self) -> "Fleet":
        with _lock:
            if self.fleet is None:
                assert self._open_fleet
                self.fleet = self._open_fleet()
            return self.fleet


@cache
def _has_wgpu() -> bool:
    return find_spec("wgpu") is not None
