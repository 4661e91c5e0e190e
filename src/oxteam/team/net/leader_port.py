"""The leader's one port. It hands each connection to a service, by the connection's first byte."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress

from tornado.netutil import add_accept_handler

from oxteam.team.net import sockets
from oxteam.timeouts import TIMEOUTS

TLS_HANDSHAKE = b"\x16"  # which, unlike our own first bytes, is left for its service to read

Acceptor = Callable[[socket.socket], Awaitable[None]]  # takes the socket over, unless it raises OSError


def serve(host: str, port: int, services: Mapping[bytes, Acceptor]) -> Callable[[], None]:
    """On the running loop. Returns what closes the port."""

    async def hand_over(connection: socket.socket) -> None:
        with ExitStack() as unless_taken, suppress(OSError):
            unless_taken.enter_context(connection).setblocking(False)
            async with asyncio.timeout(TIMEOUTS.enrolment):
                if accept := services.get(first := await sockets.peek(connection)):
                    if first != TLS_HANDSHAKE:
                        connection.recv(1)
                    await accept(connection)
                    unless_taken.pop_all()

    listener = sockets.listen(host, port)
    stop_accepting = add_accept_handler(listener, lambda connection, _: sockets.in_background(hand_over(connection)))

    def close() -> None:
        stop_accepting()
        listener.close()

    return close
