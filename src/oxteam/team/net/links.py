"""Ordered messages between a team's processes, over Dask's mutually authenticated TLS comms."""

import asyncio
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from distributed.comm import Comm, listen
from distributed.comm.core import Listener
from distributed.protocol import Serialized

from oxteam.team.net.addresses import on_first_free
from oxteam.team.net.dask_tls import TeamSecurity
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.routing import Call, Route, RoutedSecurity


class Closed:
    """The last message that a link delivers, when it is lost."""


class Link:
    """One connection. Its methods return at once, and may be called from any thread."""

    def __init__(self, loop: BackgroundLoop, is_counted: bool = True) -> None:
        self._loop, self._is_counted = loop, is_counted
        self.has_connected = False
        self._outbox: asyncio.Queue[list[Any]] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    def send(self, message: object) -> None:
        """Queue `message`. Its NumPy arrays are not copied: leave them alone until the peer has them."""
        arrays: list[pickle.PickleBuffer] = []
        head = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
        self._loop.call(self._outbox.put_nowait, [head, *(array.raw() for array in arrays)])

    def close(self) -> None:
        """Close now, dropping what is unsent. This frees a link to a frozen peer too."""
        self._loop.call(lambda: self._task and self._task.cancel())


class Network:
    """A process's links. Every message of every link goes to `deliver`, on the network's own thread."""

    def __init__(self, security: TeamSecurity, deliver: Callable[[Link, Any], None]) -> None:
        self.loop = BackgroundLoop("oxteam-network")
        self.bytes_sent = 0
        self._security, self._deliver = security, deliver
        self._listen_args = security.get_listen_args("worker")
        self._listeners: list[Listener] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def listen(self, host: str, ports: Sequence[int]) -> str:
        """Accept members of the team on `host`. Returns the address to dial."""

        async def accept(comm: Comm) -> None:
            self._open(Link(self.loop), comm)

        async def start(port: int) -> str:
            listener = await listen(f"tls://{host}:{port}", accept, deserialize=False, **self._listen_args)
            self._listeners.append(listener)
            return str(listener.contact_address)

        return self.loop.submit(on_first_free(ports, start)).result()

    def dial(self, address: str, is_counted: bool = True) -> Link:
        """A link that can be written to at once. If `address` never answers, it delivers `Closed`."""
        link = Link(self.loop, is_counted)
        self.loop.call(self._open, link, address)
        return link

    def answer(self, call: Call) -> None:
        """From any thread: serve a member that could not dial this process."""
        assert isinstance(self._security, RoutedSecurity)
        self.loop.submit(self._security.answer(call, self._listeners[0]))

    def route_to(self, address: str) -> Route:
        return self._security.route_to(address) if isinstance(self._security, RoutedSecurity) else Route.direct

    def close(self) -> None:
        for listener in self._listeners:
            self.loop.call(listener.stop)
        self.loop.close()

    def _open(self, link: Link, peer: Comm | str) -> None:
        link._task = asyncio.create_task(self._serve(link, peer))
        self._tasks.add(link._task)
        link._task.add_done_callback(self._tasks.discard)

    async def _serve(self, link: Link, peer: Comm | str) -> None:
        try:
            comm = await self._security.connect(peer, deserialize=False) if isinstance(peer, str) else peer
            link.has_connected = True
            comm.allow_offload = False  # frames are passed on as they are, so there is nothing to offload
            try:
                async with asyncio.TaskGroup() as both:
                    both.create_task(self._write(link, comm))
                    both.create_task(self._read(link, comm))
            finally:
                comm.abort()
        except* OSError:
            pass
        finally:
            self._deliver(link, Closed())

    async def _write(self, link: Link, comm: Comm) -> None:
        while True:
            sent = await comm.write(Serialized({}, await link._outbox.get()))
            self.bytes_sent += sent * link._is_counted

    async def _read(self, link: Link, comm: Comm) -> None:
        while True:
            self._deliver(link, _unpack(await comm.read()))


def _unpack(message: Serialized) -> Any:
    head, *arrays = message.frames
    return pickle.loads(head, buffers=arrays)
