"""Executors: the child processes in which a Dask worker does long work.

The work then cannot hold the Dask worker's GIL, a crash costs only the executor, and each job starts clean.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import pkgutil
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from oxteam.team.executors.runtime import ExecutorContext
from oxteam.team.net.dask_tls import TeamSecurity, quieten_dask
from oxteam.team.net.routing import Call, Endpoint, RoutedSecurity
from oxteam.team.system import resources
from oxteam.tls import Identity


@dataclass(frozen=True)
class ExecutorSpec:
    entry: str  # "module:function", called with an `ExecutorContext`
    imports: Sequence[str]  # heavy ones, worth loading once for all executors
    host: str
    ports: Sequence[int]
    identity: Identity
    scratch: str


@dataclass(frozen=True)
class TeamNews:
    revoked: frozenset[str] = frozenset()
    leader: Endpoint | None = None  # None in a team of this machine alone


class Launcher:
    """Starts and stops the executors of one machine. Safe to call from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[int, tuple[Any, Connection]] = {}
        self._addresses: dict[int, str] = {}
        self._news = TeamNews()

    def preload(self, imports: Sequence[str]) -> Any:
        """Start importing `imports` for later executors; only the first call does. Returns a multiprocessing context.

        Forking from one server that has imported the libraries starts an executor in milliseconds and shares their
        memory. It is not safe on macOS, nor beside a GPU driver, which some libraries touch as they are imported.
        """
        if not imports or sys.platform != "linux" or resources.may_have_gpu():
            return multiprocessing.get_context("spawn")
        multiprocessing.set_forkserver_preload([__name__, *imports])
        multiprocessing.forkserver.ensure_running()
        return multiprocessing.get_context("forkserver")

    def start(self, spec: ExecutorSpec) -> tuple[int, str]:
        """Returns the new executor's process id and address."""
        context = self.preload(spec.imports)
        ours, theirs = context.Pipe()
        executor = context.Process(target=_run, args=(spec, theirs))
        with theirs:
            executor.start()
        with self._lock:
            for pid in [pid for pid, (process, _) in self._running.items() if not process.is_alive()]:
                self._end(pid)
            self._running[executor.pid] = executor, ours
            ours.send(self._news)
        address = self._addresses[executor.pid] = ours.recv()
        return executor.pid, address

    def tell(self, news: TeamNews) -> None:
        with self._lock:
            if news != self._news:
                self._news = news
                for _, pipe in self._running.values():
                    with suppress(OSError):
                        pipe.send(news)

    def pass_on(self, call: Call) -> None:
        """To the executor that it is for, if there is one."""
        with self._lock:
            for pid, (_, pipe) in self._running.items():
                if self._addresses.get(pid) == call.address:
                    with suppress(OSError):
                        pipe.send(call)

    def stop(self, pid: int | None = None) -> None:
        """End the executor `pid`, or all of them, even if frozen or busy."""
        with self._lock:
            for running in [running for running in self._running if pid in (None, running)]:
                self._end(running)

    def _end(self, pid: int) -> None:
        executor, pipe = self._running.pop(pid)
        self._addresses.pop(pid, None)
        if executor.is_alive():
            executor.kill()
        executor.join()
        executor.close()
        pipe.close()


def _run(spec: ExecutorSpec, parent: Connection) -> None:
    quieten_dask()
    news = parent.recv()
    security = RoutedSecurity(spec.identity, lambda: news.leader) if news.leader else TeamSecurity(spec.identity)
    security.guard.revoke(news.revoked)

    def follow_parent() -> None:
        nonlocal news
        with suppress(EOFError, OSError):
            while True:
                if isinstance(message := parent.recv(), Call):
                    context.network.answer(message)
                else:
                    security.guard.revoke((news := message).revoked)
        os._exit(1)

    entry = pkgutil.resolve_name(spec.entry)
    context = ExecutorContext(security, spec.host, spec.ports, spec.scratch)
    parent.send(context.address)
    threading.Thread(target=follow_parent, daemon=True).start()
    context.run(entry)
