"""The coordinator's end: a gRPC server, and one queue of all that the parties say."""

import hmac
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import grpc

from oxteam import tls
from oxteam.errors import UserError, some
from oxteam.federate.net import SECRET_HEADER, SERVICE, address, channel_options, printable
from oxteam.federate.net.wire import SMALL, Malformed, Message, frames, messages
from oxteam.report.progress import say

_HELLO_LIMIT = 16 * SMALL
_FIRST_NOTICE, _NEXT_NOTICE = 3.0, 30.0  # seconds of silence before the server says whom it waits for


class PartyLeft(Exception):
    """A party left during an exchange that needs it. The exchange begins again when it is back."""


@contextmanager
def validating(name: str) -> Iterator[None]:
    """Turn any error in reading a party's message, whose fields may have any shape, into one that names the party."""
    try:
        yield
    except (Malformed, LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{name} sent a message that was refused: {error}. Check its data and its oxteam.") from error


class Connection:
    """One connection of one party, which answers requests in their order."""

    def __init__(self, name: str, sent: Counter[str]) -> None:
        self.name, self.hello, self.done = name, Message(""), False
        self.outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.awaited: deque[tuple[str, int]] = deque([("hello", _HELLO_LIMIT)])
        self._sent = sent

    def send(self, message: Message) -> None:
        for frame in frames(message):
            self._sent[self.name] += len(frame)
            self.outbox.put(frame)

    def ask(self, message: Message, max_bytes: int = 0) -> None:
        """The reply's arrays may take `max_bytes` bytes."""
        self.awaited.append((message.kind, SMALL + max_bytes))
        self.send(message)

    def close(self, reason: str | None = None) -> None:
        if reason:
            self.send(Message("stop", {"reason": reason}))
        self.outbox.put(None)


class FederationServer:
    def __init__(self, secrets: Mapping[str, str], say: Callable[[str], None], timeout: float | None) -> None:
        self.connections: dict[str, Connection] = {}
        self.sent: Counter[str] = Counter()
        self.received: Counter[str] = Counter()
        self.admit: Callable[[Connection], bool] = lambda connection: True
        self.say, self._secrets, self._timeout = say, secrets, timeout
        self._events: queue.SimpleQueue[tuple[Connection, Message | Malformed | None] | Exception] = queue.SimpleQueue()
        self._opened: set[Connection] = set()
        self._closed = False
        self._stop_reason: str | None = None
        self._quiet_since, self._notice = time.monotonic(), _FIRST_NOTICE

    def listen(self, host: str, port: int, authority: tls.Authority, terms: dict[str, Any]) -> int:
        """`terms` are what an invite's holder may read before it sends anything."""

        def read_terms(_: bytes, context: Any) -> Iterator[bytes]:
            yield from frames(Message("terms", terms | {"name": self._caller(context)}))

        methods = {
            "Terms": grpc.unary_stream_rpc_method_handler(read_terms),
            "Work": grpc.stream_stream_rpc_method_handler(self._serve_stream),
        }
        self._pool = ThreadPoolExecutor(3 * len(self._secrets) + 4)
        handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
        self._server = grpc.server(self._pool, handlers, options=[*channel_options(), ("grpc.so_reuseport", 0)])
        keys = grpc.ssl_server_credentials([(authority.key.encode(), authority.certificate.encode())])
        try:
            port = self._server.add_secure_port(address(host, port), keys)
        except RuntimeError as error:
            raise UserError(
                f"Cannot listen on {address(host, port)}: the port is in use, or the address is not this machine's. "
                "Give another with --listen."
            ) from error
        self._server.start()
        return port

    def close(self, reason: str | None) -> None:
        """With no reason, parties that are not done keep dialling, for a coordinator that resumes."""
        if self._closed:
            return
        self._closed, self._stop_reason = True, reason
        self.interrupt(UserError("The coordinator was closed."))  # for a thread that still waits
        for connection in list(self._opened):
            connection.close(reason)
        self._server.stop(2).wait()
        self._pool.shutdown()

    def warn(self, text: str) -> None:
        """Whether or not progress is shown."""
        say(f"Warning: {printable(text)}")

    def interrupt(self, error: Exception) -> None:
        """From any thread: have the coordinator raise `error`."""
        self._events.put(error)

    def next(self, awaited: Iterable[str], until: float | None = None) -> tuple[Connection, Message] | None:
        """The next reply. None when a party has come or gone instead, or at the moment `until`."""
        if (event := self._wait(list(awaited), until)) is None:
            return None
        if isinstance(event, Exception):
            raise event
        connection, message = event
        current = self.connections.get(connection.name) is connection
        if isinstance(message, Malformed):
            with validating(connection.name):
                raise message
        if message is None:
            if current:
                del self.connections[connection.name]
                if not connection.done:
                    self.say(f"{connection.name} has left.")
        elif message.kind == "refusal":
            raise UserError(f"{connection.name} cannot go on: {printable(str(message.fields.get('reason'))[:1000])}")
        elif message.kind == "hello":
            self._register(connection, message)
        elif current:
            connection.done = message.kind == "finish"
            return connection, message
        return None

    def require_unchanged(self, connections: Mapping[str, Connection]) -> None:
        if self.connections != connections:
            raise PartyLeft

    def gather(self, requests: Mapping[str, Message], max_bytes: int = 0) -> dict[str, Message]:
        """Ask, and return the replies of the parties that stay connected. No other request may be open."""
        asked = {name: self.connections[name] for name in requests if name in self.connections}
        for name, connection in asked.items():
            connection.ask(requests[name], max_bytes)
        replies: dict[str, Message] = {}
        while left := [name for name in asked if name not in replies and self.connections.get(name) is asked[name]]:
            if reply := self.next(left):
                replies[reply[0].name] = reply[1]
        return {name: replies[name] for name in requests if name in replies}

    def gather_all(self, requests: Mapping[str, Message], max_bytes: int = 0) -> dict[str, Message]:
        if len(replies := self.gather(requests, max_bytes)) < len(requests):
            raise PartyLeft
        return replies

    def _wait(self, awaited: list[str], until: float | None) -> Any:
        while True:
            now = time.monotonic()
            with suppress(queue.Empty):
                event = self._events.get(timeout=0.5 if until is None else min(0.5, max(0, until - now)))
                self._quiet_since, self._notice = time.monotonic(), _FIRST_NOTICE
                return event
            if until is not None and time.monotonic() >= until:
                return None
            quiet = time.monotonic() - self._quiet_since
            states = [f"{name} ({'at work' if name in self.connections else 'not connected'})" for name in awaited]
            if self._timeout is not None and quiet > self._timeout:
                raise UserError(f"Gave up after waiting {self._timeout:g} s for {some(states, 10)}.")
            if quiet > self._notice:
                self.say(f"Waiting for {some(states, 10)}.")
                self._notice += _NEXT_NOTICE

    def _register(self, connection: Connection, hello: Message) -> None:
        connection.hello = hello
        if self.admit(connection):
            if older := self.connections.get(connection.name):
                older.close(f"Another process has joined with the invite of {connection.name}.")
            self.connections[connection.name] = connection
            self.say(f"{connection.name} has joined.")

    def _caller(self, context: Any) -> str:
        presented = str(dict(context.invocation_metadata()).get(SECRET_HEADER, "")).encode()
        known = [name for name, secret in self._secrets.items() if hmac.compare_digest(secret.encode(), presented)]
        if not known:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "unknown invite")
        return known[0]

    def _serve_stream(self, incoming: Iterator[bytes], context: Any) -> Iterator[bytes]:
        connection = Connection(self._caller(context), self.sent)
        self._opened.add(connection)
        if self._stop_reason:
            connection.close(self._stop_reason)
        threading.Thread(target=self._read, args=(connection, incoming), daemon=True).start()
        yield from iter(connection.outbox.get, None)

    def _read(self, connection: Connection, incoming: Iterator[bytes]) -> None:
        try:
            awaited = connection.awaited
            for message, size in messages(incoming, lambda: awaited[0][1] if awaited else SMALL):
                self.received[connection.name] += size
                if message.kind != "refusal" and not (awaited and awaited.popleft()[0] == message.kind):
                    raise Malformed(f"nobody asked for {message.kind[:40]!r}")
                self._events.put((connection, message))
        except Malformed as error:
            self._events.put((connection, error))
            return
        except grpc.RpcError:
            pass
        self._events.put((connection, None))
        self._opened.discard(connection)
        connection.close()
