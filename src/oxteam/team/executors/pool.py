"""The helpers at work on one job, as its caller sees them: starting them, serving them, and noticing their loss."""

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
from oxteam.team.cluster.client import Cluster, LocalCluster
from oxteam.team.cluster.scheduler import Entry
from oxteam.team.executors import runtime as a
from oxteam.team.net.links import Closed, Link, Network
from oxteam.team.transfer import remote_import
from oxteam.team.transfer.fetch import Depot, Parcel

_SILENT_SECONDS = 10  # with no pulse, after which a helper counts as frozen or unplugged
_LONGEST_PAUSE = 300  # before a worker that keeps failing is tried again


@dataclass(eq=False)
class Helper:
    worker: Entry
    started: Future[tuple[int, str]]  # its process id and address
    links: tuple[Link, ...] = ()  # for the work, and for its pulse
    silent_for: float = 0.0
    has_spoken: bool = False

    @property
    def name(self) -> str:
        return self.worker.name

    @property
    def address(self) -> str:
        return self.started.result()[1]

    def send(self, message: object) -> None:
        self.links[0].send(message)


class Arrived:
    """A helper's first event: it can now be sent messages."""


@dataclass(frozen=True)
class Lost:
    """A helper's last event."""

    reason: str


class WorkerTraceback(Exception):
    """The cause of an error, as it appeared on the worker."""


def error_of(helper: Helper, failed: a.Failed) -> UserError:
    text = f"{failed.text} (on {helper.name})"
    if module := failed.missing_module:
        machine = helper.worker.machine
        cure = f"On {machine}, run: {remote_import.install_line(module)}"
        text = f"{machine} lacks the module {module!r}, which this job uses. {cure}"
    error = UserError(text)
    error.__cause__ = WorkerTraceback(f"\n{failed.traceback}")
    return error


class Gang:
    def __init__(self, cluster: Cluster, entry: str, imports: Sequence[str], notify: Callable[[str], None]) -> None:
        self.helpers: dict[str, Helper] = {}
        self.is_local = isinstance(cluster, LocalCluster)
        self._depot = Depot()
        self.services: dict[str, Callable[..., Any]] = {
            name: getattr(self._depot, name) for name in ("blob", "file", "module")
        } | {"install_line": remote_import.install_line}
        self._cluster, self._entry, self._imports, self._notify = cluster, entry, imports, notify
        own = remote_import.own_names()
        self._greeting = a.SameMachine(str(Path.cwd()), list(sys.path), own) if self.is_local else a.OtherMachine(own)
        self._strikes: Counter[str] = Counter()  # by session, so a worker that reconnects starts afresh
        self._not_before: dict[str, float] = {}
        self._stopping: list[Future[None]] = []
        self._told: set[str] = set()
        self._last_look = monotonic()
        self._inbox: SimpleQueue[tuple[Link | Helper | None, Any]] = SimpleQueue()
        self._network = Network(cluster.security, lambda link, message: self._inbox.put((link, message)))

    def close(self) -> None:
        for helper in list(self.helpers.values()):
            self.dismiss(helper)
        self._network.close()
        # Elsewhere, a helper ends by itself when its link closes, and an unplugged machine is not worth a wait.
        wait(self._stopping, timeout=None if self.is_local else 1)

    def hire(self, workers: Iterable[Entry]) -> None:
        """Start a helper on each of `workers` that has none, unless its last one failed only lately."""
        for worker in workers:
            if worker.name not in self.helpers and monotonic() >= self._not_before.get(worker.session, 0):
                helper = Helper(worker, self._cluster.start_helper(worker, self._entry, self._imports))
                self.helpers[worker.name] = helper
                helper.started.add_done_callback(lambda started, helper=helper: self._inbox.put((helper, started)))  # type: ignore[misc]

    def dismiss(self, helper: Helper, strikes: int = 1) -> None:
        """End `helper`. The more `strikes` its worker gathers, the longer until it is hired again."""
        del self.helpers[helper.name]
        session = helper.worker.session
        self._strikes[session] += strikes
        self._not_before[session] = monotonic() + min(2 ** min(self._strikes[session] - 1, 20) - 1, _LONGEST_PAUSE)
        for link in helper.links:
            link.close()
        helper.started.add_done_callback(partial(self._stop, helper))

    def forgive(self, helper: Helper) -> None:
        self._strikes.pop(helper.worker.session, None)

    def wrap(self, content: Any, cuts: Callable[[Any], Iterable[memoryview]]) -> Parcel:
        """`content` for `Attendant.unwrap`. Between machines, its `cuts` travel by hash, and so only once."""
        return [content] if self.is_local else self._depot.wrap(cuts(content))

    def tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._notify(text)

    def wake(self) -> None:
        """From any thread: have `receive` return now."""
        self._inbox.put((None, None))

    def receive(self) -> tuple[Helper, Any] | None:
        """The next event: `Arrived`, a message, or `Lost`. None after a moment without one."""
        if frozen := self._find_frozen():
            return self._lose(frozen, f"gave no sign of life for {_SILENT_SECONDS} s")
        try:
            source, message = self._inbox.get(timeout=a.PULSE_SECONDS)
        except Empty:
            return None
        helper = next((helper for helper in self.helpers.values() if source in (helper, *helper.links)), None)
        if helper is None:
            return None
        helper.silent_for = 0.0
        match message:
            case Future():
                return self._greet(helper)
            case Closed():
                return self._lose(helper, "stopped answering")
            case a.Pulse():
                helper.has_spoken = True
            case a.Notice(text):
                self.tell_once(text)
            case a.Request():
                helper.send(self._serve(message))
            case _:
                return helper, message
        return None

    def _greet(self, helper: Helper) -> tuple[Helper, Any]:
        if helper.started.cancelled() or helper.started.exception():
            return self._lose(helper, "could not start")
        helper.links = self._network.dial(helper.address), self._network.dial(helper.address)
        helper.links[0].send(self._greeting)
        helper.links[1].send(a.Pulse())
        return helper, Arrived()

    def _serve(self, request: a.Request) -> a.Reply:
        try:
            return a.Reply(request.ticket, self.services[request.service](*request.arguments))
        except (OSError, UserError) as error:
            return a.Reply(request.ticket, error=error)

    def _lose(self, helper: Helper, reason: str) -> tuple[Helper, Lost]:
        self.dismiss(helper)
        if not helper.has_spoken and not self.is_local:
            reason += f" (at {helper.worker.address}; check that its firewall admits the team's ports)"
        return helper, Lost(reason)

    def _stop(self, helper: Helper, started: Future[tuple[int, str]]) -> None:
        with suppress(Exception):  # it never started, or the team has closed
            stopping = self._cluster.stop_helper(helper.worker, started.result()[0])
            self._stopping = [*(earlier for earlier in self._stopping if not earlier.done()), stopping]

    def _find_frozen(self) -> Helper | None:
        # Only time spent listening counts, so a caller that was itself busy or suspended blames nobody.
        now = monotonic()
        listened, self._last_look = min(now - self._last_look, a.PULSE_SECONDS), now
        linked = [helper for helper in self.helpers.values() if helper.links]
        for helper in linked:
            helper.silent_for += listened
        silent = [helper for helper in linked if helper.silent_for > _SILENT_SECONDS]
        # If all are silent, they are more likely inside a long call that holds the GIL, and nobody could take over.
        someone_lives = any(helper.silent_for < _SILENT_SECONDS / 2 for helper in linked)
        return silent[0] if silent and someone_lives else None
