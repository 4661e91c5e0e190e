"""One client's Dask cluster: a scheduler in the user's own process, and workers on the cores that the queue grants.

The leader's scheduler runs no tasks. It would have to import users' modules, and to hold their graphs.
"""

import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.team.cluster.scheduler import WorkerInfo, start_scheduler
from oxteam.team.executors.pool import Arrived, Executor, ExecutorPool, Lost, error_of
from oxteam.team.executors.runtime import Failed
from oxteam.team.handle import TeamHandle
from oxteam.team.net import addresses
from oxteam.team.net.dask_tls import LOOPBACK
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.routing import answer_calls
from oxteam.team.system.processes import WAKE_SECONDS
from oxteam.team.tasks import worker as task_worker
from oxteam.timeouts import TIMEOUTS

_LEASE_SECONDS = 2  # kept after the last task, so that a loop of computations takes one lease


class TaskCluster(SchedulerPlugin):
    """Holds a lease only while it has tasks. Without one its workers stay, with their data, but start nothing."""

    def __init__(self, team: TeamHandle, cleanup: ExitStack) -> None:
        self._team, entry = team, f"{task_worker.__name__}:serve"
        self._pool = ExecutorPool(team.cluster, entry, [task_worker.__name__], say, may_hold_gil=True)
        self._allowed: dict[Executor, bool] = {}  # what each worker was last told
        self._retiring: dict[Executor, Future[Any]] = {}
        self._ready, self._closing = Future[None](), threading.Event()
        self._needed_at, self._first_worker_at = monotonic(), 0.0
        self._loop = cleanup.enter_context(closing(BackgroundLoop("oxteam-dask-scheduler")))
        self._scheduler = self._loop.submit(self._open()).result()
        self.address: str = self._scheduler.address
        cleanup.callback(lambda: self._loop.submit(self._shut_down()).result())
        thread = threading.Thread(target=self._run, name="oxteam-dask-workers", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(self._pool.wake)
        cleanup.callback(self._closing.set)
        while not self._ready.done():
            with suppress(TimeoutError):
                self._ready.exception(WAKE_SECONDS)
        self._ready.result()

    def update_graph(self, *_: Any, **__: Any) -> None:
        self._needed_at = monotonic()
        self._pool.wake()

    def add_worker(self, *_: Any, **__: Any) -> None:
        self._pool.wake()

    async def _open(self) -> Scheduler:
        membership, security = self._team.membership, self._team.cluster.security
        host = addresses.facing(membership.host) if membership else LOOPBACK
        scheduler = await start_scheduler(security, host, evict_silent=False, plugin=self)
        answer_calls(security, host, scheduler.listener)
        return scheduler

    async def _shut_down(self) -> None:
        await self._remove(*(each.name for each in self._scheduler.workers.values()))
        await self._scheduler.close()

    async def _look(self) -> tuple[bool, set[str]]:
        """Whether there are tasks to run, and the workers that have registered."""
        scheduler, workers = self._scheduler, self._scheduler.workers.values()
        has_tasks = bool(scheduler.queued or scheduler.unrunnable or any(each.processing for each in workers))
        return has_tasks, {str(each.name) for each in workers}

    async def _remove(self, *names: Any) -> None:
        for each in [each for each in self._scheduler.workers.values() if each.name in names]:
            await self._scheduler.remove_worker(each.address, stimulus_id="oxteam-lost")

    def _run(self) -> None:
        try:
            self._keep_workers()
        except Exception as error:
            if not self._ready.done():
                return self._ready.set_exception(error)
            self._loop.submit(self._shut_down())  # or the client would wait for its tasks for ever
            raise

    def _keep_workers(self) -> None:
        with closing(self._pool), ExitStack() as lease:
            is_leased, idle_since = False, monotonic()
            while not self._closing.is_set():
                has_tasks, registered = self._loop.submit(self._look()).result()
                if has_tasks or not registered or not self._ready.done():  # scattering data needs a worker
                    self._needed_at = monotonic()
                is_needed = monotonic() < self._needed_at + _LEASE_SECONDS
                if is_needed and not is_leased:
                    lease.enter_context(self._team.cluster.leasing(None))
                granted = self._processes() if is_needed else []
                self._follow(granted, registered)
                if not is_needed:
                    lease.close()
                is_leased, idle_since = is_needed, idle_since if is_needed and not granted else monotonic()
                if monotonic() > idle_since + _LEASE_SECONDS:
                    self._pool.tell_once("No machine is free for Dask's tasks. Waiting for one.")
                self._note_readiness(registered)
                if event := self._pool.receive():
                    self._handle(*event)

    def _processes(self) -> list[WorkerInfo]:
        """One for each granted core, so that no task waits for another's GIL."""
        granted = self._team.granted()
        return [
            replace(worker, name=f"{worker.name}/{core + 1}")
            for worker in granted
            for core in range(worker.threads_among(len(granted)))
        ]

    def _follow(self, granted: list[WorkerInfo], registered: set[str]) -> None:
        """Start workers where there are grants. Retire the others, once somebody can take their data."""
        self._pool.start(granted)
        names = {each.name for each in granted}
        for executor, was_allowed in list(self._allowed.items()):
            if (is_allowed := executor.name in names) != was_allowed:
                executor.send(is_allowed)
                self._allowed[executor] = is_allowed
            if retiring := self._retiring.get(executor):
                if retiring.done():
                    del self._retiring[executor]
                    if executor.name not in registered:
                        self._forget(executor)
                        self._pool.stop(executor, failures=0)
            elif not is_allowed and names & registered:
                self._retiring[executor] = self._loop.submit(self._scheduler.retire_workers(names=[executor.name]))

    def _note_readiness(self, registered: set[str]) -> None:
        """Once all workers have registered, or some have and the others are late."""
        if registered and not self._ready.done():
            self._first_worker_at = self._first_worker_at or monotonic()
            if registered >= self._pool.executors.keys() or monotonic() > self._first_worker_at + TIMEOUTS.late_start:
                self._ready.set_result(None)

    def _handle(self, executor: Executor, message: Any) -> None:
        match message:
            case Arrived():
                memory = executor.worker.memory // executor.worker.cores
                executor.send(task_worker.WorkerOrder(self.address, executor.name, memory))
                self._allowed[executor] = False
            case Lost(reason):
                if executor not in self._retiring:
                    self._pool.tell_once(f"{executor.name} {reason}. Dask runs its tasks again.")
                self._forget(executor)
            case Failed():
                error = error_of(executor, message)
                self._forget(executor)
                self._pool.stop(executor)
                if not (self._ready.done() or self._pool.executors):
                    raise UserError(f"No Dask worker could start: {error}")
                self._pool.tell_once(f"{executor.name} cannot run Dask's tasks: {error}")

    def _forget(self, executor: Executor) -> None:
        self._allowed.pop(executor, None)
        self._retiring.pop(executor, None)
        self._loop.submit(self._remove(executor.name)).result()
