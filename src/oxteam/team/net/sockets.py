"""Plain TCP sockets on the running event loop, before TLS is started on them."""

import asyncio
import socket
from collections.abc import Coroutine
from types import SimpleNamespace
from typing import Any

from distributed.comm.tcp import set_tcp_timeout

_CHUNK = 1 << 19
_background: set[asyncio.Task[Any]] = set()


def in_background(work: Coroutine[Any, Any, Any]) -> None:
    """The loop itself holds tasks only weakly."""
    _background.add(task := asyncio.create_task(work))
    task.add_done_callback(_background.discard)


async def dial(host: str, port: int, seconds: float | None = None, first_bytes: bytes = b"") -> socket.socket:
    loop, connection = asyncio.get_running_loop(), socket.socket()
    connection.setblocking(False)
    try:
        async with asyncio.timeout(seconds):
            await loop.sock_connect(connection, (host, port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.sock_sendall(connection, first_bytes)
    except BaseException:
        connection.close()
        raise
    return connection


async def can_reach(host: str, port: int, seconds: float) -> bool:
    try:
        (await dial(host, port, seconds)).close()
    except OSError:
        return False
    return True


def listen(host: str, port: int = 0) -> socket.socket:
    listener = socket.create_server((host, port), backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


async def read_exactly(connection: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, size - len(received))):
            raise ConnectionResetError
        received += more
    return received


async def peek(connection: socket.socket) -> bytes:
    """The first byte, which is left to be read again. Empty if the peer has closed."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK)


async def splice(one: socket.socket, other: socket.socket) -> None:
    """Copy bytes both ways until both ends have finished, or one fails. Then close both."""
    with one, other:
        try:
            for each in (one, other):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # Dask's keep-alive: neither end could notice by itself that the other was unplugged.
                set_tcp_timeout(SimpleNamespace(socket=each, closed=lambda: False))
            async with asyncio.TaskGroup() as both:
                both.create_task(_copy(one, other))
                both.create_task(_copy(other, one))
        except* OSError:
            pass


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while chunk := await loop.sock_recv(source, _CHUNK):
        await loop.sock_sendall(sink, chunk)
        await asyncio.sleep(0)  # neither call above yields while data flows freely
    sink.shutdown(socket.SHUT_WR)
