"""A driver's executors: starting them, answering their requests, and noticing their loss."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from oxteam.errors import UserError
from oxteam.team.cluster.client import Cluster
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.executors import runtime
from oxteam.team.net.links import Closed, Link, Network
from oxteam.team.transfer import remote_import
from oxteam.team.transfer.fetch import BlobServer, Manifest
from oxteam.timeouts import TIMEOUTS

_LONGEST_BACKOFF = 300  # before a worker that keeps failing is tried again


@dataclass(eq=False)
class Executor:
    worker: WorkerInfo
    started: Future[tuple[int, str]]  # its process id and address
    links: tuple[Link, ...] = ()  # for the work, and for its heartbeat
    silent_for: float = 0.0
    has_answered: bool = False

    @property
    def name(self) -> str:
        return self.worker.name

    @property
    def address(self) -> str:
        return self.started.result()[1]

    def send(self, message: object) -> None:
        self.links[0].send(message)


class Arrived:
    """An executor's first event: it can now be sent messages."""


@dataclass(frozen=True)
class Lost:
    """An executor's last event."""

    reason: str


class WorkerTraceback(Exception):
    """The cause of an error, as it appeared on the worker."""


def error_of(executor: Executor, failed: runtime.Failed) -> UserError:
    text = f"{failed.text} (on {executor.name})"
    if module := failed.missing_module:
        machine = executor.worker.machine
        cure = f"On {machine}, run: {remote_import.install_line(module)}"
        text = f"{machine} lacks the module {module!r}, which this job uses. {cure}"
    error = UserError(text)
    error.__cause__ = WorkerTraceback(f"\n{failed.traceback}")
    return error


class ExecutorPool:
    def __init__(
        self,
        cluster: Cluster,
        entry: str,
        imports: Sequence[str],
        notify: Callable[[str], None],
        may_hold_gil: bool = False,
    ) -> None:
        """If the work `may_hold_gil`, a silent executor counts as lost only when its whole machine does."""
        self.executors: dict[str, Executor] = {}
        self._may_hold_gil = may_hold_gil
        self.is_local = cluster.is_local
        self._blob_server = BlobServer()
        self.services: dict[str, Callable[..., Any]] = {
            name: getattr(self._blob_server, name) for name in ("blob", "blobs", "file", "files", "module")
        } | {"install_line": remote_import.install_line}
        self._cluster, self._entry, self._imports, self._notify = cluster, entry, imports, notify
        own = remote_import.own_names()
        self._greeting = (
            runtime.SameMachine(str(Path.cwd()), list(sys.path), own) if self.is_local else runtime.OtherMachine(own)
        )
        self._failures: Counter[str] = Counter()  # by session, so a worker that reconnects starts afresh
        self._not_before: dict[str, float] = {}
        self._stopping: list[Future[None]] = []
        self._told: set[str] = set()
        self._last_check = monotonic()
        self._inbox: SimpleQueue[tuple[Link | Executor | None, Any]] = SimpleQueue()
        self._network = Network(cluster.security, lambda link, message: self._inbox.put((link, message)))

    def close(self) -> None:
        for executor in list(self.executors.values()):
            self.stop(executor)
        self._network.close()
        # Elsewhere, an executor ends by itself when its link closes, and an unplugged machine is not worth a wait.
        wait(self._stopping, timeout=None if self.is_local else 1)

    def start(self, workers: Iterable[WorkerInfo]) -> None:
        """Start an executor on each of `workers` that has none, unless its last one failed only lately."""
        for worker in workers:
            if worker.name not in self.executors and monotonic() >= self._not_before.get(worker.session, 0):
                executor = Executor(worker, self._cluster.start_executor(worker, self._entry, self._imports))
                self.executors[worker.name] = executor
                executor.started.add_done_callback(partial(self._note_started, executor))

    def stop(self, executor: Executor, failures: int = 1) -> None:
        """End `executor`. The more `failures` its worker has had, the longer until `start` uses it again."""
        del self.executors[executor.name]
        session = executor.worker.session
        self._failures[session] += failures
        self._not_before[session] = monotonic() + min(2 ** min(self._failures[session] - 1, 20) - 1, _LONGEST_BACKOFF)
        for link in executor.links:
            link.close()
        executor.started.add_done_callback(partial(self._stop, executor))

    def reset_backoff(self, executor: Executor) -> None:
        self._failures.pop(executor.worker.session, None)

    def wrap(self, content: Any, cuts: Callable[[Any], Iterable[memoryview]]) -> Manifest:
        """Prepare `content` for `ExecutorContext.unwrap`. Between machines, `cuts` splits it into cached pieces."""
        return [content] if self.is_local else self._blob_server.wrap(cuts(content))

    def tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._notify(text)

    def wake(self) -> None:
        """From any thread: have `receive` return now."""
        self._inbox.put((None, None))

    def receive(self) -> tuple[Executor, Any] | None:
        """The next event: `Arrived`, a message, or `Lost`. None after a moment without one."""
        if frozen := self._find_frozen():
            return self._lose(frozen, f"gave no sign of life for {TIMEOUTS.executor_silence:g} s")
        try:
            source, message = self._inbox.get(timeout=TIMEOUTS.heartbeat)
        except Empty:
            return None
        executor = next((each for each in self.executors.values() if source in (each, *each.links)), None)
        if executor is None:
            return None
        executor.silent_for = 0.0
        match message:
            case Future():
                return self._greet(executor)
            case Closed():
                return self._lose(executor, "stopped answering")
            case runtime.Heartbeat():
                executor.has_answered = True
            case runtime.Notice(text):
                self.tell_once(text)
            case runtime.ServiceRequest():
                executor.send(self._serve(message))
            case _:
                return executor, message
        return None

    def _note_started(self, executor: Executor, started: Future[tuple[int, str]]) -> None:
        self._inbox.put((executor, started))

    def _greet(self, executor: Executor) -> tuple[Executor, Any]:
        if executor.started.cancelled() or executor.started.exception():
            return self._lose(executor, "could not start")
        executor.links = self._network.dial(executor.address), self._network.dial(executor.address)
        executor.links[0].send(self._greeting)
        executor.links[1].send(runtime.Heartbeat())
        return executor, Arrived()

    def _serve(self, request: runtime.ServiceRequest) -> runtime.ServiceReply:
        try:
            return runtime.ServiceReply(request.ticket, self.services[request.service](*request.arguments))
        except (OSError, UserError) as error:
            return runtime.ServiceReply(request.ticket, error=error)

    def _lose(self, executor: Executor, reason: str) -> tuple[Executor, Lost]:
        self.stop(executor)
        if not executor.has_answered and not self.is_local:
            reason += f" (at {executor.worker.address}, neither directly nor through the leader)"
        return executor, Lost(reason)

    def _stop(self, executor: Executor, started: Future[tuple[int, str]]) -> None:
        with suppress(Exception):  # it never started, or the team has closed
            stopping = self._cluster.stop_executor(executor.worker, started.result()[0])
            self._stopping = [*(earlier for earlier in self._stopping if not earlier.done()), stopping]

    def _find_frozen(self) -> Executor | None:
        # Only time spent listening counts, so a driver that was itself busy or suspended gives up nobody.
        now = monotonic()
        listened, self._last_check = min(now - self._last_check, TIMEOUTS.heartbeat), now
        linked = [executor for executor in self.executors.values() if executor.links]
        for executor in linked:
            executor.silent_for += listened
        silent = [executor for executor in linked if executor.silent_for > TIMEOUTS.executor_silence]
        # If all are silent, they are more likely inside a long call that holds the GIL, and nobody could take over.
        someone_lives = not self._may_hold_gil and any(e.silent_for < TIMEOUTS.executor_silence / 2 for e in linked)
        if silent and not someone_lives and not self.is_local:  # unless the leader too has lost sight of them
            sessions = {worker.session for worker in self._cluster.workers()}
            return next((executor for executor in silent if executor.worker.session not in sessions), None)
        return silent[0] if silent and someone_lives else None
