"""Reaching a member whose firewall, or router, lets nothing in. relay.py has the leader's part.

This lies beneath Dask's comms: it finds a connected socket, on which the caller then starts TLS as on any other.
"""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from time import monotonic
from typing import Any

from distributed.comm import get_address_host_port
from distributed.comm.core import Listener

from oxteam.errors import UserError
from oxteam.team.net import addresses, sockets
from oxteam.team.net.dask_tls import LOOPBACK, TeamSecurity, adopt
from oxteam.team.net.rpc import RpcClient
from oxteam.timeouts import TIMEOUTS
from oxteam.tls import Identity

# The leader's scheduler, wherever the leader now is. Nothing real has port 0.
SCHEDULER = f"tls://{LOOPBACK}:0"
# The first byte of a connection to the leader's port says what it is for.
FOR_SCHEDULER, FOR_RELAY = b"S", b"R"
TICKET_BYTES = 16

_HEAD_START = 0.25  # seconds in which a direct connection is usually made, and before which the leader is not asked
_CALLBACK_PORTS = 12  # the last of the team's, as listeners that stay take the first

Endpoint = tuple[str, int]


class Route(StrEnum):
    direct = "direct"
    reverse = "reverse"  # the other end dialled
    relay = "relay"


Connected = tuple[Route, socket.socket]


@dataclass(frozen=True)
class Call:
    address: str
    ticket: str
    callback: Endpoint | None  # where the caller listens meanwhile


class RoutedSecurity(TeamSecurity):
    """For a team of machines. It may be used from several event loops."""

    def __init__(self, identity: Identity, leader: Callable[[], Endpoint]) -> None:
        super().__init__(identity)
        self.leader = leader
        self._routes: dict[Endpoint, Route] = {}
        self._silent_at: dict[str, float] = {}  # by host: when a direct connection last went unanswered

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return super().get_connection_args(role) | {"open_socket": self._open_socket}

    def route_to(self, address: str) -> Route:
        """Of the last connection to it."""
        return self._routes.get(get_address_host_port(address), Route.direct)

    def rpc_client(self, retrying: bool = False) -> RpcClient:
        return RpcClient(SCHEDULER, self, retrying)

    async def follow_calls(self, own_host: str, on_call: Callable[[Call], None]) -> None:
        """For ever: pass on each call for this host, once."""
        with closing(self.rpc_client(retrying=True)) as rpc:
            known: list[dict[str, Any]] = []
            while True:
                before, known = known, (await rpc.call("calls", {"host": own_host, "known": known})).body
                for call in (each for each in known if each not in before):
                    on_call(Call(**call))

    async def answer(self, call: Call, listener: Listener) -> None:
        """Connect to the caller, or else to the relay, and have `listener` serve that as if it had accepted it."""
        first_bytes = FOR_RELAY + bytes.fromhex(call.ticket)
        if call.callback and not self._is_silent(call.callback[0]):
            try:
                return adopt(listener, await sockets.dial(*call.callback, TIMEOUTS.dial, first_bytes))
            except TimeoutError:
                self._silent_at[call.callback[0]] = monotonic()
            except OSError:
                pass
        with suppress(OSError):
            adopt(listener, await sockets.dial(*self.leader(), TIMEOUTS.connect, first_bytes))

    async def try_any_port(self, own_host: str) -> tuple[bool, bool]:
        """Whether ports that the system picks can be reached: this machine's by the leader, and the leader's by it."""
        with closing(self.rpc_client()) as rpc, sockets.listen(own_host) as listener:
            host, port = self.leader()[0], (await rpc.call("open_port")).body
            asking = rpc.call("dial_back", listener.getsockname()[1])
            own, leaders = await asyncio.gather(asking, sockets.can_reach(host, port, TIMEOUTS.dial))
        return own.body, leaders

    def _is_silent(self, host: str) -> bool:
        return host in self._silent_at and monotonic() < self._silent_at[host] + TIMEOUTS.unreachable_retry

    async def _open_socket(self, host: str, port: int) -> socket.socket:
        if not port:
            return await sockets.dial(*self.leader(), first_bytes=FOR_SCHEDULER)

        async def directly() -> Connected:
            return Route.direct, await sockets.dial(host, port)

        async def otherwise() -> Connected:
            await asyncio.wait([direct], timeout=_HEAD_START)
            return await self._call(f"tls://{host}:{port}")

        direct = asyncio.create_task(directly())
        self._routes[host, port], connection = await _first_to_connect(direct, otherwise())
        return connection

    async def _call(self, address: str) -> Connected:
        ticket = secrets.token_bytes(TICKET_BYTES)

        async def at_the_relay(callback: Endpoint | None) -> Connected:
            try:
                with closing(self.rpc_client()) as rpc:
                    await rpc.call("call", asdict(Call(address, ticket.hex(), callback)))
            except UserError as refusal:
                raise ConnectionRefusedError(str(refusal)) from None
            return Route.relay, await sockets.dial(*self.leader(), first_bytes=FOR_RELAY + ticket)

        if (listener := self._listen_for_callback()) is None:
            return await at_the_relay(None)
        relayed = asyncio.create_task(at_the_relay(listener.getsockname()))
        called_back = asyncio.create_task(_await_callback(listener, FOR_RELAY + ticket))
        called_back.add_done_callback(lambda _: listener.close())
        relayed.add_done_callback(lambda _: called_back.cancel())
        return await _first_to_connect(called_back, relayed)

    def _listen_for_callback(self) -> socket.socket | None:
        leaders_host, leaders_port = self.leader()
        host = addresses.facing(leaders_host)
        for port in addresses.ports_after(leaders_port)[-_CALLBACK_PORTS:]:
            with suppress(OSError):
                return sockets.listen(host, port)
        return None


def answer_calls(security: TeamSecurity, host: str, listener: Any) -> None:
    """On the running loop, and for as long: let those reach `listener` who cannot dial it."""
    if isinstance(routed := security, RoutedSecurity):

        def on_call(call: Call) -> None:
            if call.address == listener.contact_address:
                sockets.in_background(routed.answer(call, listener))

        sockets.in_background(routed.follow_calls(host, on_call))


async def _await_callback(listener: socket.socket, first_bytes: bytes) -> Connected:
    while True:
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        with ExitStack() as unless_right, suppress(OSError):
            unless_right.enter_context(connection)
            async with asyncio.timeout(TIMEOUTS.dial):
                if secrets.compare_digest(await sockets.read_exactly(connection, len(first_bytes)), first_bytes):
                    unless_right.pop_all()
                    return Route.reverse, connection


async def _first_to_connect(*attempts: Awaitable[Connected]) -> Connected:
    """Ends the others. If all fail, raises the first error."""
    tasks = [asyncio.ensure_future(each) for each in attempts]
    try:
        while True:
            if winner := next(filter(_has_connected, tasks), None):
                tasks.remove(winner)
                return winner.result()
            if not (running := [task for task in tasks if not task.done()]):
                return next(task for task in tasks if not task.cancelled()).result()
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(_close_unused)


def _close_unused(attempt: asyncio.Future[Connected]) -> None:
    if _has_connected(attempt):
        attempt.result()[1].close()


def _has_connected(attempt: asyncio.Future[Connected]) -> bool:
    return attempt.done() and not attempt.cancelled() and attempt.exception() is None
