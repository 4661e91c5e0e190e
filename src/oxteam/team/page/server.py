"""Serves the page and its figures. They only show: nothing can be changed from a browser."""

import hmac
import json
import ssl
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, RequestHandler

from oxteam.team.addresses import on_first_free

_FILES = {
    "": ("index.html", "text/html"),
    "page.js": ("page.js", "text/javascript"),
    "page.css": ("page.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class _Page(RequestHandler):
    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def get(self, token: str, name: str) -> None:
        # The token is needed on loopback too: the page shows an invite, and a machine may have other users.
        if not hmac.compare_digest(token.encode(), self.settings["token"]().encode()):
            self.send_error(403)
        elif name == "state.json":
            self.set_header("Content-Type", "application/json")
            self.write(json.dumps(self.settings["state"]()))
        elif name in _FILES:
            self.set_header("Content-Type", f"{_FILES[name][1]}; charset=utf-8")
            self.write(resources.files(__package__).joinpath(_FILES[name][0]).read_bytes())
        else:
            self.send_error(404)

    def write_error(self, status_code: int, **_: Any) -> None:
        self.set_header("Content-Type", "text/plain")
        self.finish("Use the whole address that the leader printed.\n")


async def serve(
    host: str, ports: Sequence[int], context: ssl.SSLContext | None, token: Callable[[], str], state: Callable[[], Any]
) -> tuple[HTTPServer, str]:
    """Returns the server, and the page's address up to its token."""
    application = Application([(r"/([^/]*)/?(.*)", _Page)], token=token, state=state, log_function=lambda _: None)
    server = HTTPServer(application, ssl_options=context, max_body_size=1024, idle_connection_timeout=30)

    async def start(port: int) -> int:
        server.add_sockets(bind_sockets(port, host))
        return port

    return server, f"{'https' if context else 'http'}://{host}:{await on_first_free(ports, start)}/"
