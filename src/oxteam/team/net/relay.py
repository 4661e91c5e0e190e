"""The leader's part in connecting two members when one cannot dial the other. routing.py has the members' part.

The leader tells the machine that is being called. If that cannot dial the caller back, both dial the leader, which
copies the bytes between them. TLS runs from end to end, so the leader cannot read them.
"""

import asyncio
import socket
from contextlib import suppress
from time import monotonic
from typing import Any

from distributed.comm import get_address_host

from oxteam.errors import UserError
from oxteam.team.net import sockets
from oxteam.team.net.routing import TICKET_BYTES
from oxteam.team.net.rpc import LongPoll, RpcMessage, Service
from oxteam.timeouts import TIMEOUTS


class Relay:
    """Lives on the leader's event loop."""

    def __init__(self) -> None:
        self._calls: dict[str, dict[str, Any]] = {}  # by ticket, as are the next
        self._answers: dict[str, asyncio.Future[socket.socket]] = {}
        self._polled_at: dict[str, float] = {}  # by host
        self._polls = LongPoll()

    def services(self) -> dict[str, Service]:
        return {"call": self._call, "calls": self._calls_for, "dial_back": _dial_back, "open_port": _open_port}

    async def accept(self, connection: socket.socket) -> None:
        """A ticket is shown twice: by the one who was called, and then by the caller."""
        ticket = (await sockets.read_exactly(connection, TICKET_BYTES)).hex()
        if (answer := self._answers.get(ticket)) is None:
            raise ConnectionRefusedError
        if answer.done():
            sockets.in_background(sockets.splice(self._answers.pop(ticket).result(), connection))
        else:
            answer.set_result(connection)

    async def _call(self, request: RpcMessage) -> None:
        """Returns once the one who was called waits at the relay."""
        ticket, address = request.body["ticket"], request.body["address"]
        if monotonic() > self._polled_at.get(get_address_host(address), -1e9) + TIMEOUTS.worker_silence:
            raise UserError(f"No member is at {address}.")
        answer = self._answers[ticket] = asyncio.Future()
        asyncio.get_running_loop().call_later(2 * TIMEOUTS.connect, self._expire, ticket)
        self._calls[ticket] = request.body
        self._polls.notify()
        await asyncio.wait([answer], timeout=TIMEOUTS.connect)
        del self._calls[ticket]
        if not answer.done():
            raise UserError(f"{address} does not answer.")

    def _expire(self, ticket: str) -> None:
        if (answer := self._answers.pop(ticket, None)) and answer.done():
            answer.result().close()

    async def _calls_for(self, request: RpcMessage) -> RpcMessage:
        """Machines behind different routers may share a host, so each answers only the calls to its own ports."""
        self._polled_at[host := request.body["host"]] = monotonic()

        def waiting() -> list[dict[str, Any]]:
            return [call for call in self._calls.values() if get_address_host(call["address"]) == host]

        return await self._polls.answer(waiting, request.body["known"])


async def _dial_back(request: RpcMessage) -> RpcMessage:
    """Whether the leader can reach this port of the member that asks."""
    assert request.comm is not None
    return RpcMessage(await sockets.can_reach(get_address_host(request.comm.peer_address), request.body, TIMEOUTS.dial))


async def _open_port(request: RpcMessage) -> RpcMessage:
    """A port that the system picks, for the member to try. It closes at the first connection."""
    assert request.comm is not None
    listener = sockets.listen(get_address_host(request.comm.local_address))

    async def await_one() -> None:
        with listener, suppress(OSError):
            async with asyncio.timeout(TIMEOUTS.connect):
                (await asyncio.get_running_loop().sock_accept(listener))[0].close()

    sockets.in_background(await_one())
    return RpcMessage(listener.getsockname()[1])
