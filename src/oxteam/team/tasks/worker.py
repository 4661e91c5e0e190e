"""A Dask worker that runs users' tasks. It lives in an executor, and so cannot hold the GIL of the team's own."""

import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Worker
from distributed.threadpoolexecutor import ThreadPoolExecutor
from threadpoolctl import threadpool_limits

from oxteam.team.executors.runtime import ExecutorContext
from oxteam.team.net.dask_tls import DASK_SETTINGS, UNUSED_HTTP_PORT
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.routing import answer_calls
from oxteam.team.system.resources import THREAD_VARIABLES

_SETTINGS = {
    "distributed.worker.memory.pause": False,  # a task that needs more than its core's share would stop it for good
    "distributed.comm.timeouts.tcp": "5m",  # a peer whose task holds the GIL reads nothing meanwhile
}


@dataclass(frozen=True)
class WorkerOrder:
    """The driver's first message. Each later one says whether tasks may start."""

    scheduler: str
    name: str
    memory: int  # past most of which it spills data to disk


class GatedThreadPoolExecutor(ThreadPoolExecutor):
    """Dask knows a pool of threads by the name of its class."""

    def __init__(self) -> None:
        super().__init__(1)
        self.has_cores = threading.Event()

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:  # type: ignore[override]
        def run() -> Any:
            self.has_cores.wait()
            return fn(*args, **kwargs)

        future: Future[Any] = super().submit(run)
        return future


def serve(context: ExecutorContext) -> None:
    order: WorkerOrder = context.inbox.get()
    os.environ |= dict.fromkeys(THREAD_VARIABLES, "1")  # Dask runs a task on each core
    threadpool_limits(1)
    dask.config.set(DASK_SETTINGS | _SETTINGS)
    threads, loop = GatedThreadPoolExecutor(), BackgroundLoop("oxteam-dask-worker")
    worker = loop.submit(_start(context, order, threads)).result()
    loop.submit(_exit_with(worker))
    while True:
        (threads.has_cores.set if context.inbox.get() else threads.has_cores.clear)()


async def _start(context: ExecutorContext, order: WorkerOrder, threads: ThreadPoolExecutor) -> Worker:
    worker = Worker(
        order.scheduler,
        name=order.name,
        host=context.host,
        protocol="tls",
        security=context.security,
        nthreads=1,
        executor=threads,
        memory_limit=order.memory,
        local_directory=context.scratch,
        dashboard=False,
        dashboard_address=UNUSED_HTTP_PORT,
    )
    await worker.start()
    answer_calls(context.security, context.host, worker.listener)
    return worker


async def _exit_with(worker: Worker) -> None:
    await worker.finished()
    os._exit(0)
