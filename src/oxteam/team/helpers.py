"""Helpers: the child processes in which a Dask worker does long work.

The work then cannot hold the Dask worker's GIL, a crash costs only the helper, and each job starts clean.
"""

import asyncio
import multiprocessing
import multiprocessing.forkserver
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from distributed import Security, Worker

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Errand:
    """What a helper is to run, and the caller's surroundings, so that the user's own modules and paths work."""

    entry: str  # "module:function", called with a `Post`
    imports: Sequence[str]  # worth loading once for all helpers
    folder: str
    import_path: Sequence[str]


@dataclass(frozen=True)
class Post:
    """What a helper needs to open for business."""

    host: str
    security: Security
    announce: Callable[[str], None]  # tells the caller which address to dial


def _context() -> Any:
    # Forking from one server that has imported the libraries starts a helper in milliseconds and shares their
    # memory. It is not safe on macOS, nor beside a GPU driver, which some libraries touch as they are imported.
    can_fork = sys.platform == "linux" and not any(Path(driver).exists() for driver in _GPU_DRIVERS)
    return multiprocessing.get_context("forkserver" if can_fork else "spawn")


def preload(modules: Sequence[str]) -> None:
    """Begin to import `modules` for all later helpers. Only the first call counts."""
    if _context().get_start_method() == "forkserver":
        multiprocessing.set_forkserver_preload([__name__, *modules])
        multiprocessing.forkserver.ensure_running()


async def start(errand: Errand, dask_worker: Worker) -> tuple[int, str]:
    """Runs on a Dask worker. Returns the new helper's process id and address."""

    def launch() -> tuple[int, str]:
        preload(errand.imports)
        answer, reply = _context().Pipe(duplex=False)
        helper = _context().Process(target=_run, args=(errand, dask_worker.ip, dask_worker.security, reply))
        with answer:
            with reply:
                helper.start()
            return helper.pid, answer.recv()

    return await asyncio.to_thread(launch)


def stop(pid: int | None = None) -> None:
    """End the helper `pid`, or all of them, even if frozen or busy."""
    for helper in multiprocessing.active_children():
        if pid in (None, helper.pid):
            helper.kill()
            helper.join()


def _run(errand: Errand, host: str, security: Security, reply: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    entry = pkgutil.resolve_name(errand.entry)
    os.chdir(errand.folder)
    sys.path[:] = errand.import_path
    entry(Post(host, security, reply.send))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
