"""The leader's websocket relay: it passes drivers' shaders and arrays to browsers, and results back.

A browser is not a member. Its token opens only this page and socket, and nothing that it sends is run or unpickled.
"""

import asyncio
import itertools
import json
import struct
from contextlib import suppress
from typing import Any

from tornado.websocket import WebSocketClosedError, WebSocketHandler

from oxteam.errors import UserError
from oxteam.kernels.gpu.device import MOST_RESULT_BYTES
from oxteam.team.net.pending import PendingRequests
from oxteam.team.net.rpc import LongPoll, RpcMessage
from oxteam.team.page.plugin import PagePlugin
from oxteam.team.page.server import has_token
from oxteam.timeouts import TIMEOUTS

MOST_BROWSERS = 64
_MOST_TEXT = 2**20
_TICKET = struct.Struct("<I")


class Gateway(PagePlugin):
    """Lives on the leader's event loop."""

    def __init__(self) -> None:
        self.sockets: set[_Socket] = set()
        self.numbers = itertools.count(1)
        self.polls = LongPoll()
        self.package, self.handlers = str(__package__), {"work": (_Socket, {"gateway": self})}
        self.services = {"browsers": self.listing, "browser_run": self.run, "browser_note": self.note}
        self.settings = {
            "websocket_max_message_size": MOST_RESULT_BYTES + 1024,
            "websocket_ping_interval": TIMEOUTS.browser_ping,
            "websocket_ping_timeout": TIMEOUTS.browser_ping,
        }

    def list_clients(self) -> list[dict[str, Any]]:
        return [{"name": name, "address": s.request.remote_ip, "tiles": s.tiles} for name, s in self._ready().items()]

    async def listing(self, call: RpcMessage) -> RpcMessage:
        return await self.polls.answer(lambda: {name: s.limits for name, s in self._ready().items()}, call.body)

    async def note(self, call: RpcMessage) -> None:
        with suppress(KeyError, WebSocketClosedError):
            self._named(call).write_message({"note": call.body["text"]})

    async def run(self, call: RpcMessage) -> RpcMessage:
        try:
            return await self._named(call).run(call)
        except (KeyError, WebSocketClosedError):
            raise UserError("has left") from None

    def _named(self, call: RpcMessage) -> "_Socket":
        return self._ready(only=call.body["name"])[call.body["name"]]

    def _ready(self, only: str | None = None) -> dict[str, "_Socket"]:
        """The browsers that can compute. Checking a token reads a file, so a tile checks `only` its own browser's."""
        checked = [socket for socket in self.sockets if only in (None, socket.name)]
        for socket in [socket for socket in checked if not has_token(socket)]:  # after a revocation
            socket.stop()
        return {socket.name: socket for socket in sorted(self.sockets, key=lambda s: s.name) if socket.limits}


class _Socket(WebSocketHandler):
    def initialize(self, gateway: Gateway) -> None:
        self.limits: dict[str, int] | None = None
        self.name, self.tiles = "", 0
        self._gateway, self._requests = gateway, PendingRequests[RpcMessage]()

    def prepare(self) -> None:
        if not has_token(self):
            self.send_error(403)
        elif len(self._gateway.sockets) >= MOST_BROWSERS:
            self.send_error(503)

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self.name = f"browser-{next(self._gateway.numbers)}"
        self._gateway.sockets.add(self)

    async def run(self, call: RpcMessage) -> RpcMessage:
        ticket, reply = self._requests.add()
        try:
            for piece in call.pieces:
                self.write_message(bytes(piece), binary=True)
            self.write_message(call.body | {"ticket": ticket})
            answer = asyncio.wrap_future(reply)
            while not (await asyncio.wait([answer], timeout=0.5))[0]:
                if call.comm and call.comm.closed():
                    self.write_message({"stop": ticket})
                    raise WebSocketClosedError
        finally:
            self._requests.discard(ticket)
        message = answer.result()
        self.tiles += bool(message.pieces)
        return message

    def on_message(self, message: str | bytes) -> None:
        try:
            if isinstance(message, bytes):
                self._requests.resolve(_TICKET.unpack_from(message)[0], RpcMessage({}, [message[_TICKET.size :]]))
            else:
                self._handle(json.loads(message[:_MOST_TEXT]))
        except (ValueError, TypeError, KeyError, struct.error, RecursionError, OverflowError):
            self.stop()

    def on_close(self) -> None:
        self._gateway.sockets.discard(self)
        self._requests.close(WebSocketClosedError)
        self._gateway.polls.notify()

    def stop(self) -> None:
        self.close(1008)
        self.on_close()

    def _handle(self, fields: Any) -> None:
        if "limits" in fields:
            bounds = {"buffer_bytes": 2**31 - 4, "storage_buffers": 64}
            self.limits = {name: min(max(int(fields["limits"][name]), 1), most) for name, most in bounds.items()}
            self.write_message({"name": self.name})
            self._gateway.polls.notify()
        elif "lacking" in fields:
            lacking = [str(digest)[:64] for digest in fields["lacking"]]
            self._requests.resolve(fields["ticket"], RpcMessage({"lacking": lacking}))
        else:
            printable = "".join(letter for letter in str(fields["error"])[:300] if letter.isprintable())
            self._requests.resolve(fields["ticket"], RpcMessage({"error": printable}))
