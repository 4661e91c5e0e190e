"""Dask's settings, and its connections under our certificates."""

import asyncio
import logging
import random
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Security
from distributed.comm import Comm, connect, core, registry, tcp
from tornado.iostream import IOStream, SSLIOStream

from oxteam.team.net import sockets
from oxteam.timeouts import TIMEOUTS
from oxteam.tls import Guard, Identity

# Dask serves its logs over plain HTTP unless the routes are emptied, and profiles itself 100 times a second.
DASK_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.use-file-locking": False,  # a descriptor a worker, for a folder that is private anyway
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    # Its GPU monitor crashes under CUDA_VISIBLE_DEVICES=-1, which our own jobs set, and after a driver's update.
    "distributed.diagnostics.nvml": False,
}
LOOPBACK = "127.0.0.1"
UNUSED_HTTP_PORT = f"{LOOPBACK}:0"  # Dask opens this listener whether or not it serves anything

# Dask draws its pauses between attempts to connect from the global generator, which we seed for the user's code.
vars(core)["random"] = random.Random()


class _Connector(tcp.TLSConnector):
    """Dask's own, unless the connection's arguments say how to get its socket."""

    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Comm:
        if open_socket := arguments.pop("open_socket", None):
            vars(self)["client"] = _Client(open_socket)
        comm: Comm = await super().connect(address, deserialize, **arguments)
        return comm


class _Client:
    """Stands in for Tornado's `TCPClient`."""

    def __init__(self, open_socket: Callable[[str, int], Awaitable[socket.socket]]) -> None:
        self._open_socket = open_socket

    async def connect(self, host: str, port: int, max_buffer_size: int, ssl_options: Any) -> IOStream:
        stream = IOStream(await self._open_socket(host, port), max_buffer_size=max_buffer_size)
        return await stream.start_tls(False, ssl_options)


class _Backend(tcp.TLSBackend):
    _connector_class = _Connector


registry.backends["tls"] = _Backend()


def adopt(listener: Any, connection: socket.socket) -> None:
    """Have one of Dask's TLS listeners serve a connection that it did not accept itself."""
    try:
        if (server := listener.tcp_server) is None:
            raise ConnectionRefusedError("the listener has stopped")
        peer = connection.getpeername()
        secured = server.ssl_options.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
    except OSError:
        connection.close()
        raise
    sockets.in_background(server.handle_stream(SSLIOStream(secured, max_buffer_size=server.max_buffer_size), peer))


class TeamSecurity(Security):
    """Mutual TLS in every role. Dask knows no revocation, so each socket passes the guard."""

    def __init__(self, identity: Identity) -> None:
        super().__init__(require_encryption=True)
        self.identity = identity
        self.guard = Guard()
        self._as_client = self.guard.protect(identity.context(server=False))
        self._as_server = self.guard.protect(identity.context(server=True))

    async def connect(self, address: str, deserialize: bool = True) -> Comm:
        async with asyncio.timeout(TIMEOUTS.connect):
            comm: Comm = await connect(address, deserialize=deserialize, **self.get_connection_args("client"))
        return comm

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return {"ssl_context": self._as_client, "require_encryption": True}

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return {"ssl_context": self._as_server, "require_encryption": True}


def quieten_dask() -> None:
    """Lost peers and strangers are routine here, and are reported in the user's terms where they matter."""
    for name in ("distributed", "tornado.general", "tornado.application"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
