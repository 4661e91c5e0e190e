"""The daemon: the process that holds a machine's Dask workers and its queue agent, and keeps them connected.

It takes commands as lines of JSON on standard input and ends when that closes, so it cannot outlive its parent,
however the parent dies.
"""

import asyncio
import io
import json
import os
import platform
import shutil
import signal
import sys
import tempfile
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager, suppress
from functools import partial
from typing import IO, Any, NoReturn

import dask
import psutil
from distributed import Worker

from oxteam import tls
from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.team.auth.credentials import LeaderUnreachable, Membership
from oxteam.team.cluster.client import follow_workers
from oxteam.team.executors.launcher import ExecutorSpec, Launcher, TeamNews
from oxteam.team.jobs.agent import Agent
from oxteam.team.jobs.records import Resources
from oxteam.team.net import addresses, sockets
from oxteam.team.net.dask_tls import DASK_SETTINGS, LOOPBACK, UNUSED_HTTP_PORT, TeamSecurity, quieten_dask
from oxteam.team.net.routing import SCHEDULER, Call, RoutedSecurity
from oxteam.team.node import FAILED, REFUSED
from oxteam.team.system import idle_detection, processes, resources
from oxteam.team.system.limits import NodeLimits
from oxteam.team.system.resources import WorkerSpec
from oxteam.timeouts import TIMEOUTS


class Daemon:
    def __init__(self) -> None:
        # One folder for Dask's, multiprocessing's and executors' temporary files, as none of them gets to tidy up.
        self._scratch = tempfile.tempdir = tempfile.mkdtemp(prefix="oxteam-")
        self._executors = Launcher()
        self._workers: list[Worker] = []
        self._agent: Agent | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._ports: Sequence[int] = addresses.ANY_PORT

    async def run(self, commands: IO[bytes]) -> NoReturn:
        with self._ending_on_error():
            while line := await asyncio.to_thread(commands.readline):
                command = json.loads(line)
                if "preload" in command:
                    self._executors.preload(command["preload"])
                elif "membership" in command:
                    specs = [WorkerSpec(**spec) for spec in command["workers"]]
                    self._join(Membership.from_json(command["membership"]), specs, NodeLimits(**command["limits"]))
                else:
                    security = TeamSecurity(tls.Identity(**command["identity"]))
                    spec = WorkerSpec(**command["worker"])
                    await self._start_worker(spec, "this machine", command["scheduler"], LOOPBACK, security)
                    # A local team evicts nobody for silence, and heartbeats would only take time from the work.
                    for callback in self._workers[-1].periodic_callbacks.values():
                        callback.stop()
        self._exit(0)

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Exit at once: a task group would wait for the other tasks, for ever if one missed its cancellation."""
        try:
            yield
        except UserError:
            self._exit(REFUSED)  # the parent asks the leader why
        except Exception as error:
            _say(f"oxteam: a worker could not start: {error!r}")
            self._exit(FAILED)

    def _start_task(self, work: Awaitable[None]) -> None:
        async def watched() -> None:
            with self._ending_on_error():
                await work

        self._tasks.append(asyncio.create_task(watched()))

    def _join(self, membership: Membership, specs: list[WorkerSpec], limits: NodeLimits) -> None:
        cores = sum(spec.threads or 0 for spec in specs)
        detector = idle_detection.IdleDetector(cores, psutil.cpu_count(logical=False) or cores)
        if limits.cores:
            os.environ[resources.CORES_VARIABLE] = str(limits.cores)
            idle_detection.pin_to_cores(limits.cores)
        if limits.memory:
            os.environ[resources.MEMORY_VARIABLE] = str(limits.memory)
        security = RoutedSecurity(membership.identity, membership.leader)
        capacity = Resources(cores, resources.memory(), tuple(spec.gpu for spec in specs if spec.gpu))
        self._agent = agent = Agent(membership, security, capacity, lambda: detector.owner_is_active)
        self._start_task(self._stay_joined(membership, specs, security, agent))
        self._start_task(agent.run())
        if not limits.dedicated:
            self._start_task(_watch_owner(detector))

    async def _stay_joined(
        self, membership: Membership, specs: list[WorkerSpec], security: RoutedSecurity, agent: Agent
    ) -> None:
        """Executors and jobs outlive the connection: they go on while the leader restarts, or moves."""
        while True:
            joined = False
            with suppress(OSError, LeaderUnreachable), ExitStack() as connection:
                own_host, seen_as = await asyncio.to_thread(membership.greet, to_work=True)
                # Behind a router the team's ports are of no use, and another member may have the very same host.
                self._ports = addresses.ports_after(membership.port) if own_host == seen_as else addresses.ANY_PORT
                async with aclosing(follow_workers(SCHEDULER, security)) as updates:
                    await anext(updates)  # learn who is revoked before any port opens
                    self._executors.tell(TeamNews(security.guard.revoked, membership.leader()))
                    on_call = partial(self._answer, security)
                    connection.callback(asyncio.create_task(security.follow_calls(own_host, on_call)).cancel)
                    agent.connect(own_host, *await security.try_any_port(own_host))
                    for spec in specs:
                        await self._start_worker(spec, membership.name, SCHEDULER, own_host, security)
                    joined = True
                    _say(f"Working in the team {membership.team} as {', '.join(spec.name for spec in specs)}.")
                    async for listed in updates:
                        self._executors.tell(TeamNews(security.guard.revoked, membership.leader()))
                        if not {worker.id for worker in self._workers} <= {worker.session for worker in listed}:
                            break
            if joined:
                _say("Lost the leader. Trying again until it answers.")
            workers, self._workers = self._workers, []
            await asyncio.gather(*map(_close, workers))
            await asyncio.sleep(0 if joined else TIMEOUTS.retry)

    def _answer(self, security: RoutedSecurity, call: Call) -> None:
        self._executors.pass_on(call)
        for worker in self._workers:
            if worker.listener and worker.listener.contact_address == call.address:
                sockets.in_background(security.answer(call, worker.listener))

    async def _start_worker(
        self, spec: WorkerSpec, machine_name: str, scheduler: str, host: str, security: TeamSecurity
    ) -> None:
        async def start_executor(entry: str, imports: Sequence[str]) -> tuple[int, str]:
            ports = [*self._ports, *addresses.ANY_PORT]  # one outside the team's is reached as behind a firewall
            executor = ExecutorSpec(entry, imports, host, ports, security.identity, self._scratch)
            return await asyncio.to_thread(self._executors.start, executor)

        async def stop_executor(pid: int) -> None:
            await asyncio.to_thread(self._executors.stop, pid)

        description = vars(spec) | {
            "machine": machine_name,
            "slot": len(self._workers),
            "cores": resources.cores(),
            "memory": resources.memory(),
            "system": f"{platform.system()} {platform.machine()}",
            "serial": tls.serial_of(security.identity.certificate),
        }
        worker = Worker(
            scheduler,
            name=spec.name,
            host=host,
            port=f"{self._ports[0]}:{self._ports[-1]}" if len(self._ports) > 1 else 0,
            protocol="tls",
            security=security,
            nthreads=1,
            memory_limit=0,
            local_directory=self._scratch,
            dashboard=False,
            dashboard_address=UNUSED_HTTP_PORT,
            startup_information={"oxteam": lambda _: description},
            death_timeout=2 * TIMEOUTS.connect,
        )
        worker.handlers |= {"start_executor": start_executor, "stop_executor": stop_executor}
        self._workers.append(worker)
        try:
            await worker.start()
        except RuntimeError as error:
            raise OSError(f"{spec.name} could not register: {error.__cause__}") from error
        worker.http_server.stop()  # it serves nothing, and a machine with many workers is short of descriptors

    def _exit(self, status: int) -> NoReturn:
        self._executors.stop()
        if self._agent:
            self._agent.end_all()
        for child in psutil.Process().children():  # multiprocessing's own servers
            with suppress(psutil.NoSuchProcess):
                child.kill()
                child.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(status)  # an orderly close would wait for a scheduler that may be dead


async def _watch_owner(detector: idle_detection.IdleDetector) -> None:
    while True:
        await asyncio.sleep(TIMEOUTS.owner_check)
        was_active = detector.owner_is_active
        await asyncio.to_thread(detector.measure)
        if detector.owner_is_active != was_active:
            _say("Taking work again." if was_active else "Stepping aside: your own programs need this machine.")


async def _close(worker: Any) -> None:
    with suppress(Exception):
        async with asyncio.timeout(3):
            await worker.close(timeout=1, executor_wait=False)


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal may have closed
        say(text)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which may still need the workers
    if "--low-priority" in sys.argv:
        idle_detection.lower_priority()  # before any thread starts, as Linux gives each its own
    commands = io.BufferedReader(processes.take_standard_input())
    quieten_dask()
    with dask.config.set(DASK_SETTINGS), asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(Daemon().run(commands))
