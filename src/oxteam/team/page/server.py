"""Serves a page behind a token. The status page only shows: nothing can be changed from a browser."""

import hmac
import json
import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, RequestHandler

from oxteam.errors import UserError
from oxteam.team.net.addresses import on_first_free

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


def has_token(handler: RequestHandler) -> bool:
    return hmac.compare_digest(handler.path_args[0].encode(), handler.settings["token"]().encode())


class _Page(RequestHandler):
    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    async def get(self, token: str, name: str) -> None:
        # The token is needed on loopback too: the page shows an invite, and a machine may have other users.
        if not has_token(self):
            self.send_error(403)
        elif self.request.path == f"/{token}":  # the page's own links are relative
            self.redirect(f"/{token}/")
        elif (job := re.fullmatch(r"job-([0-9]{1,18})\.txt", name)) and "state" in self.settings:
            await self._send_log(int(job[1]))
        elif name == "state.json" and "state" in self.settings:
            self.set_header("Content-Type", "application/json")
            self.write(json.dumps(self.settings["state"]()))
        elif name in _FILES:
            package = __package__ if name == "page.css" else self.settings.get("package", __package__)
            self.set_header("Content-Type", f"{_FILES[name][1]}; charset=utf-8")
            self.write(resources.files(package).joinpath(_FILES[name][0]).read_bytes())
        else:
            self.send_error(404)

    async def _send_log(self, job: int) -> None:
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        try:
            for text in self.settings["state"].log(job):
                self.write(text)
                await self.flush()
        except UserError:
            self.send_error(404)

    def write_error(self, status_code: int, **_: Any) -> None:
        self.set_header("Content-Type", "text/plain")
        self.finish("Use the whole address that the leader printed last. It changes whenever a machine is revoked.\n")


async def serve(
    host: str,
    ports: Sequence[int],
    context: ssl.SSLContext | None,
    token: Callable[[], str],
    handlers: Mapping[str, tuple[Any, dict[str, Any]]],
    **settings: Any,
) -> tuple[HTTPServer, int]:
    """Returns the server and its port. `settings` has the status page's `state`, or another page's `package`."""
    routes: list[Any] = [(rf"/([^/]*)/{name}", *handler) for name, handler in handlers.items()]
    routes.append((r"/([^/]*)/?(.*)", _Page))
    application = Application(routes, token=token, log_function=lambda _: None, **settings)
    server = HTTPServer(application, ssl_options=context, max_body_size=1024, idle_connection_timeout=30)

    async def start(port: int) -> int:
        server.add_sockets(bind_sockets(port, host))
        return port

    return server, await on_first_free(ports, start)
