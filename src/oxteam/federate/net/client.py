"""A party's end. It dials out, and trusts only the certificate that its invite pins."""

import base64
import json
import queue
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult

import grpc
from cryptography import x509

from oxteam import storage, tls
from oxteam.errors import UserError
from oxteam.federate.net import SECRET_HEADER, SERVICE, address, channel_options, proxies
from oxteam.federate.net.wire import MAX_MESSAGE, SMALL, Malformed, Message, frames, messages
from oxteam.timeouts import TIMEOUTS


class CoordinatorUnreachable(Exception):
    """The coordinator does not answer, or has gone. It may come back."""


def read_invite(given: str) -> tls.Invite:
    with suppress(UserError):
        if invite := tls.Invite.find(given):
            return invite
    raise UserError("That is not a whole invite, nor a file with one. Copy all of what the coordinator printed.")


class FederationClient:
    def __init__(self, invite: tls.Invite, proxy: str | None = None) -> None:
        """`proxy` is as --proxy."""
        route, certificate = _find_route(invite, proxy)
        name = x509.load_der_x509_certificate(certificate).subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        keys = grpc.ssl_channel_credentials(ssl.DER_cert_to_PEM_cert(certificate).encode())
        options = [
            *channel_options(),
            ("grpc.http_proxy", route.geturl()) if route else ("grpc.enable_http_proxy", 0),
            ("grpc.ssl_target_name_override", name[0].value),
            ("grpc.default_authority", "oxteam"),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.service_config_disable_resolution", 1),
        ]
        self._channel = grpc.secure_channel(address(invite.host, invite.port), keys, options)
        self._metadata = [(SECRET_HEADER, invite.secret.hex())]
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def terms(self) -> Message:
        timeout = TIMEOUTS.party_ping + TIMEOUTS.party_silence
        call = self._channel.unary_stream(f"/{SERVICE}/Terms")(b"", metadata=self._metadata, timeout=timeout)
        return next(_incoming(call, SMALL))

    def requests(self) -> Iterator[Message]:
        call = self._channel.stream_stream(f"/{SERVICE}/Work")(iter(self._outbox.get, None), metadata=self._metadata)
        return _incoming(call, MAX_MESSAGE)

    def send(self, message: Message, log: Path | None = None) -> None:
        if log:  # first, so that nothing leaves unrecorded
            with storage.writing(log), log.open("a", encoding="utf-8") as file:
                file.write(_log_line(message))
        for frame in frames(message):
            self._outbox.put(frame)

    def finish_sending(self, requests: Iterator[Message]) -> None:
        """Close the outgoing stream, and wait until the coordinator has read it all and closed its own."""
        self._outbox.put(None)
        with suppress(CoordinatorUnreachable, Malformed):
            list(requests)

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()


def _incoming(call: Any, limit: int) -> Iterator[Message]:
    try:
        yield from (message for message, _ in messages(call, lambda: limit))
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise UserError("The coordinator does not know this invite. Ask it for a new one.") from error
        raise CoordinatorUnreachable(error.code().name.lower()) from error
    raise CoordinatorUnreachable("it hung up")


def _find_route(invite: tls.Invite, proxy: str | None) -> tuple[SplitResult | None, bytes]:
    problems = []
    for route in proxies.routes(proxy, invite.host, invite.port):
        try:
            return route, _pinned_certificate(invite, route)
        except CoordinatorUnreachable as error:
            problems.append(str(error))
    raise CoordinatorUnreachable("; and directly, ".join(problems))


def _pinned_certificate(invite: tls.Invite, proxy: SplitResult | None) -> bytes:
    """gRPC cannot check a pin, so a handshake of our own fetches the certificate that gRPC will then insist on."""
    host, port = invite.host, invite.port
    dial = partial(proxies.tunnel, proxy) if proxy else socket.create_connection
    try:
        with tls.connect_pinned(host, port, invite.pin, TIMEOUTS.party_connect, alpn=["h2"], dial=dial) as connection:
            return connection.getpeercert(binary_form=True) or b""
    except tls.PinMismatch as error:
        raise UserError(
            f"The server at {address(host, port)} is not the coordinator that made this invite. "
            "Nothing was sent. Ask for a new invite."
        ) from error
    except (OSError, HTTPException) as error:
        through = f"through the proxy {proxy.hostname}, " if proxy else ""
        raise CoordinatorUnreachable(through + (getattr(error, "strerror", None) or str(error))) from error


def _log_line(message: Message) -> str:
    arrays = {
        name: {"dtype": str(values.dtype), "shape": values.shape, "base64": base64.b64encode(values.tobytes()).decode()}
        for name, values in message.arrays.items()
    }
    entry = {"version": 1, "time": time.time(), "kind": message.kind, "fields": message.fields, "arrays": arrays}
    return json.dumps(entry) + "\n"
