"""A Dask scheduler in this process, and its workers in another on this machine."""

import asyncio
import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Scheduler, Security

from oxteam.errors import UserError
from oxteam.team import helpers, host
from oxteam.team.loop import BackgroundLoop

_START_SECONDS = 300  # importing torch from a cold network disk takes minutes
_STOP_SECONDS = 10

# glibc hands large blocks back to the system, and faulting them in again each step costs more than the arithmetic.
_MALLOC_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Cluster:
    """Everything listens on loopback, and admits only holders of a key that is made for this cluster."""

    def __init__(self) -> None:
        self.security = Security.temporary()
        self._names: list[str] = []
        with ExitStack() as undo:
            self._host = subprocess.Popen(
                [sys.executable, "-P", "-m", host.__name__],
                stdin=subprocess.PIPE,
                stdout=2,  # users' prints must not mix with results
                env=_MALLOC_SETTINGS | os.environ,
                # Ctrl-C is for the caller alone, who still needs the workers to save a checkpoint.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            undo.callback(self._stop_host)
            dask_log = logging.getLogger("distributed")
            undo.callback(dask_log.setLevel, dask_log.level)
            dask_log.setLevel(logging.CRITICAL)
            self._loop = BackgroundLoop("oxteam-scheduler")
            undo.callback(self._loop.close)
            self._loop.submit(self._start()).result()
            undo.callback(lambda: self._loop.submit(self._stop()).result())
            self._undo = undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def preload(self, modules: Sequence[str]) -> None:
        self._order(preload=list(modules))

    def grow_to(self, size: int) -> None:
        """Add workers until there are `size`. They start in the background."""
        keys = {"require_encryption": True} | {
            field: getattr(self.security, field) for field in ("tls_ca_file", "tls_worker_cert", "tls_worker_key")
        }
        while len(self._names) < size:
            self._names.append(f"worker-{len(self._names) + 1}")
            self._order(scheduler=self._scheduler.address, name=self._names[-1], security=keys)

    def workers(self) -> list[str]:
        return list(self._names)

    def start_helper(self, worker: str, entry: str, imports: Sequence[str]) -> Future[tuple[int, str]]:
        """Run `entry` in a new process of `worker`. The future gives its process id and address."""
        errand = helpers.Errand(entry, imports, str(Path.cwd()), list(sys.path))
        return self._loop.submit(asyncio.wait_for(self._run_on(worker, helpers.start, errand), _START_SECONDS))

    def stop_helper(self, worker: str, pid: int) -> Future[None]:
        return self._loop.submit(asyncio.wait_for(self._run_on(worker, helpers.stop, pid), _STOP_SECONDS))

    async def _run_on(self, worker: str, function: Callable[..., Any], argument: object) -> Any:
        while self._host.poll() is None and worker not in self._scheduler.aliases:
            await asyncio.sleep(0.02)
        if self._host.poll() is not None:
            raise UserError("The process that holds this team's workers has ended. Start a new team.")
        address = self._scheduler.aliases[worker]
        return (await self._client.run(function, argument, workers=[address]))[address]

    async def _start(self) -> None:
        with dask.config.set(host.DASK_SETTINGS):
            self._scheduler = await Scheduler(
                host=host.LOOPBACK,
                port=0,
                protocol="tls",
                security=self.security,
                dashboard=False,
                dashboard_address=host.UNUSED_HTTP_PORT,
                worker_ttl=1e8,  # a paused caller (Ctrl-Z, a closed lid) must not lose its workers
            )
        self._client = await Client(
            self._scheduler.address, security=self.security, asynchronous=True, set_as_default=False
        )

    async def _stop(self) -> None:
        await asyncio.to_thread(self._stop_host)
        await self._client.close()
        await self._scheduler.close()

    def _order(self, **order: object) -> None:
        assert self._host.stdin is not None
        with suppress(BrokenPipeError):  # reported when a worker is next needed
            self._host.stdin.write(json.dumps(order).encode() + b"\n")
            self._host.stdin.flush()

    def _stop_host(self) -> None:
        assert self._host.stdin is not None
        with suppress(BrokenPipeError):
            self._host.stdin.close()
        try:
            self._host.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._host.kill()
            self._host.wait()
