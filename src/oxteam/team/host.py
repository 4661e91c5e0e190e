"""The process that holds a machine's Dask workers.

It takes orders as lines of JSON on standard input and ends when that closes, so it cannot outlive its owner,
however the owner dies.
"""

import asyncio
import json
import logging
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from typing import Any

import dask
import psutil
from distributed import Security, Worker

from oxteam.team import helpers

# Dask serves its logs over plain HTTP unless the routes are emptied, and profiles itself 100 times a second.
DASK_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
}
LOOPBACK = "127.0.0.1"
UNUSED_HTTP_PORT = f"{LOOPBACK}:0"  # Dask opens this listener whether or not it serves anything


async def _obey_orders(scratch: str) -> None:
    workers = []
    while line := await asyncio.to_thread(sys.stdin.readline):
        order = json.loads(line)
        if "preload" in order:
            helpers.preload(order["preload"])
        else:
            workers.append(await _start_worker(order, scratch))


async def _start_worker(order: dict[str, Any], scratch: str) -> Worker:
    worker = Worker(
        order["scheduler"],
        name=order["name"],
        host=LOOPBACK,
        protocol="tls",
        security=Security(**order["security"]),
        nthreads=1,
        memory_limit=0,
        local_directory=scratch,
        dashboard=False,
        dashboard_address=UNUSED_HTTP_PORT,
    )
    await worker.start()
    return worker


def _end_children() -> None:
    helpers.stop()
    for child in psutil.Process().children():  # multiprocessing's own servers
        with suppress(psutil.NoSuchProcess):
            child.kill()
            child.wait()


async def _serve() -> None:
    # One folder for Dask's and multiprocessing's temporary files, as neither gets to tidy up.
    scratch = tempfile.tempdir = tempfile.mkdtemp(prefix="oxteam-")
    try:
        await _obey_orders(scratch)
    except Exception as error:
        print(f"oxteam: a worker could not start: {error!r}", file=sys.stderr)
    finally:
        _end_children()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # an orderly close would wait for a scheduler that may be dead


if __name__ == "__main__":
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with dask.config.set(DASK_SETTINGS), asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(_serve())
