"""Inside an executor: its link to the driver, its heartbeat, and the messages that all kinds of executor share."""

import asyncio
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np

from oxteam.errors import UserError, is_out_of_memory
from oxteam.team.net.dask_tls import TeamSecurity
from oxteam.team.net.links import Closed, Link, Network
from oxteam.team.net.pending import PendingRequests
from oxteam.team.net.routing import Route
from oxteam.team.transfer.fetch import BlobFetcher, Manifest, SharedFiles
from oxteam.team.transfer.remote_import import DriverModuleFinder
from oxteam.timeouts import TIMEOUTS

_SHARD_BYTES, _COLD_BYTES = 2**21, 2**25  # a probe cycles through more than the CPU's cache, as gradients do
_LARGEST_PROBE = 2**27


@dataclass(frozen=True)
class SameMachine:
    """The first message of a driver on this machine, so that its modules and relative paths work here too."""

    folder: str
    import_path: list[str]
    own_modules: frozenset[str]  # some may have been loaded from outside that path


@dataclass(frozen=True)
class OtherMachine:
    """The first message of a driver elsewhere, from which these modules are then imported."""

    own_modules: frozenset[str]


@dataclass(frozen=True)
class Heartbeat:
    """Has a link of its own, so that it never queues behind a model."""


@dataclass(frozen=True)
class Together:
    messages: tuple[Any, ...]


@dataclass(frozen=True)
class ServiceRequest:
    ticket: int
    service: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class ServiceReply:
    ticket: int
    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class Probe:
    """Bytes to time a link with. One that carries None is answered."""

    payload: Any


@dataclass(frozen=True)
class Probed:
    pass


@dataclass(frozen=True)
class LinkSpeed:
    bytes_per_second: float  # 0 if the other end cannot be reached
    route: Route | None = None

    @property
    def megabits(self) -> float:
        return 8 * self.bytes_per_second / 1e6


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Failed:
    text: str
    traceback: str
    out_of_memory: bool
    missing_module: str | None

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        missing = next((e.name for e in (error, error.__cause__) if isinstance(e, ModuleNotFoundError)), None)
        return cls(text, "".join(traceback.format_exception(error)), is_out_of_memory(error), missing)


def follow_driver(greeting: SameMachine | OtherMachine, ask: Callable[..., Future[Any]]) -> BlobFetcher | None:
    """Let this process import the driver's own modules. On another machine, returns what fetches its files too."""
    fetcher = BlobFetcher(ask)
    finder = DriverModuleFinder(greeting.own_modules, fetcher.module)
    if isinstance(greeting, SameMachine):
        sys.meta_path.append(finder)
        return None
    sys.meta_path.insert(0, finder)
    SharedFiles.fetcher = fetcher
    return fetcher


class ExecutorContext:
    """The work's own messages go to `inbox`, unless `intercept` deals with them on the network's thread."""

    def __init__(self, security: TeamSecurity, host: str, ports: Sequence[int], scratch: str) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.intercept: Callable[[Link, Any], bool] = lambda link, message: False
        self.fetcher: BlobFetcher | None = None
        self.security, self.host = security, host
        self.scratch = scratch
        self._driver: Link | None = None
        self._greeting: Future[SameMachine | OtherMachine] = Future()
        self._requests = PendingRequests[Any]()
        self._probes: dict[Link, Future[None]] = {}
        self.network = Network(security, self._deliver)
        self.address = self.network.listen(host, ports)

    def run(self, work: Callable[["ExecutorContext"], None]) -> None:
        try:
            greeting = self._greeting.result(TIMEOUTS.executor_unused)
        except TimeoutError:
            os._exit(0)
        try:
            self._set_up_imports(greeting)
            work(self)
        except BaseException as error:
            self.send(Failed.of(error))
        threading.Event().wait()  # until the driver disconnects

    @property
    def greeting(self) -> SameMachine | OtherMachine:
        return self._greeting.result()

    def send(self, message: object) -> None:
        assert self._driver is not None
        self._driver.send(message)

    def ask(self, service: str, *arguments: Any) -> Future[Any]:
        ticket, answer = self._requests.add()
        self.send(ServiceRequest(ticket, service, arguments))
        return answer

    def unwrap(self, manifest: Manifest) -> Any:
        return self.fetcher.unwrap(manifest) if self.fetcher else manifest[0]

    def measure_link(self, address: str, enough_bytes: float = _LARGEST_PROBE) -> LinkSpeed:
        """To the executor at `address`."""
        link, size = self.network.dial(address, is_counted=False), 0
        with closing(link), suppress(OSError):
            while True:
                answer = self._probes[link] = Future()
                payload = np.ones(min(size, _COLD_BYTES), dtype=np.uint8)
                started = perf_counter()
                for sent in range(0, size, _SHARD_BYTES):
                    link.send(Probe(payload[sent % _COLD_BYTES :][:_SHARD_BYTES]))
                link.send(Probe(None))
                answer.result(2 * TIMEOUTS.connect)
                seconds = perf_counter() - started
                if size and (seconds > TIMEOUTS.link_probe or size >= min(enough_bytes, _LARGEST_PROBE)):
                    return LinkSpeed(size / seconds, self.network.route_to(address))
                size = 2 * size or 2**17
        return LinkSpeed(0.0)

    def _set_up_imports(self, greeting: SameMachine | OtherMachine) -> None:
        warnings.showwarning = lambda message, *_, **__: self.send(Notice(str(message)))
        if isinstance(greeting, SameMachine):
            if sys.platform == "linux":
                os.setsid()  # Linux shares cores out by session: on a busy machine, all executors would split one share
            os.chdir(greeting.folder)
            sys.path[:] = greeting.import_path
        else:
            # An empty folder, so that a relative path cannot find some other file of that name.
            (empty := Path(self.scratch, "work")).mkdir(exist_ok=True)
            os.chdir(empty)
        self.fetcher = follow_driver(greeting, self.ask)

    def _deliver(self, link: Link, message: Any) -> None:
        match message:
            case SameMachine() | OtherMachine():
                self._driver = link
                self._greeting.set_result(message)
            case Closed() if link is self._driver:
                os._exit(0)
            case Together(messages):
                for each in messages:
                    self._deliver(link, each)
            case Heartbeat():
                self.network.loop.submit(_send_heartbeats(link))
            case ServiceReply(ticket, value, error):
                self._requests.resolve(ticket, value, error)
            case Probe(payload):
                if payload is None:
                    link.send(Probed())
            case Probed() if link in self._probes:
                self._probes.pop(link).set_result(None)
            case Closed() if link in self._probes:
                self._probes.pop(link).set_exception(ConnectionError())
            case _ if not self.intercept(link, message) and not isinstance(message, Closed):
                self.inbox.put(message)


async def _send_heartbeats(link: Link) -> None:
    while True:
        link.send(Heartbeat())
        await asyncio.sleep(TIMEOUTS.heartbeat)
