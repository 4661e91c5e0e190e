"""Reaching the coordinator through an HTTP proxy. It passes the bytes on, and TLS still runs from end to end."""

import base64
import socket
import urllib.request
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.parse import SplitResult, unquote, urlsplit

from oxteam.errors import UserError
from oxteam.federate.net import address

NONE = "none"


def routes(chosen: str | None, host: str, port: int) -> list[SplitResult | None]:
    """The proxies to try in turn, of which None is a direct connection. `chosen` is as --proxy."""
    if chosen == NONE:
        return [None]
    if chosen:
        if not (proxy := _parsed(chosen)):
            raise UserError(
                "--proxy must be none, or like http://proxy.example.org:3128 or http://USER:PASSWORD@HOST:PORT."
            )
        return [proxy]
    proxy = _parsed(urllib.request.getproxies().get("https", ""))
    is_of_no_use = proxy and _is_loopback(host) and not _is_loopback(proxy.hostname or "")
    return [None] if not proxy or is_of_no_use or urllib.request.proxy_bypass(address(host, port)) else [proxy, None]


def tunnel(proxy: SplitResult, target: tuple[str, int], timeout: float) -> socket.socket:
    login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
    with closing(HTTPConnection(proxy.hostname or "", proxy.port, timeout)) as connection:
        connection.set_tunnel(*target, {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {})
        connection.connect()
        opened: socket.socket = connection.sock.dup()
        opened.settimeout(timeout)
        return opened


def _parsed(url: str) -> SplitResult | None:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname:
            return parts if parts.port else parts._replace(netloc=f"{parts.netloc}:80")
    return None


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")
