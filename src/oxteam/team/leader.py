"""Leading a team: the scheduler and the desk on this machine, and inviting and revoking members."""

import asyncio
import errno
import pkgutil
import socket
import ssl
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from oxteam import storage, tls
from oxteam.errors import UserError, some
from oxteam.team.auth import credentials
from oxteam.team.auth.authority import Registry, check_name
from oxteam.team.auth.credentials import Membership
from oxteam.team.auth.enrol_server import Desk
from oxteam.team.cluster.scheduler import TeamScheduler
from oxteam.team.jobs.dispatcher import Dispatcher
from oxteam.team.net import addresses
from oxteam.team.net.dask_tls import LOOPBACK, TeamSecurity, quieten_dask
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.page import plugin
from oxteam.team.page.server import serve
from oxteam.team.page.state import PageState


@dataclass(frozen=True)
class Pages:
    """What a leader serves to browsers."""

    share_status: bool
    admit_browsers: bool
    certificate: Path | None
    key: Path | None


def lead(
    host: str | None, port: int | None, name: str | None, pages: Pages, held: ExitStack
) -> tuple[Membership, dict[str, str]]:
    """Lead this machine's team until `held` closes. What is not given is as it was last time.

    Returns the leader's own standing, and by its token's name, each page's address up to that token.
    """
    registry = Registry()
    try:
        lock = FileLock(storage.private_folder(registry.folder) / "leading.lock", mode=0o600, thread_local=False)
        held.enter_context(lock.acquire(blocking=False))
    except Timeout:
        raise UserError("This machine already leads a team. Stop that `oxteam lead` first, or use it.") from None
    last = registry.read() if registry.exists() else {}
    own = addresses.own_addresses()
    host = _bindable(host or (last["host"] if last.get("host") in own else own[0]), own)
    port = last.get("port", addresses.DEFAULT_PORT) if port is None else port or _free_port(host)
    if not 0 < port <= 65536 - addresses.PORTS // 4:
        raise UserError(f"The port must be from 1 to {65536 - addresses.PORTS // 4}, not {port}.")
    name = check_name(name or last.get("name") or credentials.machine_name())
    identity = registry.open_at(host, port, name)

    quieten_dask()
    head = TeamScheduler(TeamSecurity(identity))
    head.revoke(registry.revoked())
    dispatcher = Dispatcher(registry.folder, head.entries)
    held.callback(dispatcher.ledger.store.close)
    gate: plugin.Annex | None = pkgutil.resolve_name(plugin.BROWSERS)() if pages.admit_browsers else None
    head.services, head.on_change = {**dispatcher.services(), **(gate.services if gate else {})}, dispatcher.review_soon
    loop = BackgroundLoop("oxteam-leader")
    held.callback(loop.close)
    desk = Desk(registry, identity, head)
    try:
        server = loop.submit(desk.open(host, port)).result()
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise UserError(f"Cannot listen at {host}:{port}: {cause}. Choose another --port or --host.") from error
    desk.scheduler = loop.submit(head.open(host, addresses.ports_after(port), evict_silent=True)).result()
    held.callback(lambda: loop.submit(_shut(server, head)).result())
    loop.submit(dispatcher.run())

    context, certified = _page_context(identity, pages)
    last_first = addresses.ports_after(port)[::-1]

    def open_page(page: str, is_shared: bool, handlers: Mapping[str, Any], **settings: Any) -> str:
        where, token = host if is_shared else LOOPBACK, partial(registry.page_token, page)
        serving = serve(where, last_first, context if is_shared else None, token, handlers, **settings)
        web_server, its_port = loop.submit(serving).result()
        held.callback(loop.call, web_server.stop)
        return f"https://{certified or host}:{its_port}/" if is_shared else f"http://{LOOPBACK}:{its_port}/"

    state = PageState(registry, dispatcher, gate.guests if gate else list)
    links = {"page": open_page("page", pages.share_status, {}, state=state)}
    if gate:
        links["browser"] = open_page("browser", True, gate.handlers, package=gate.package, **gate.settings)

    standing = _own_membership(registry)
    credentials.claim(standing.pin, name, held)
    standing.save()
    return standing, links


def _page_context(identity: tls.Identity, pages: Pages) -> tuple[ssl.SSLContext, str | None]:
    if pages.certificate:
        return plugin.own_certificate(pages.certificate, pages.key)
    if pages.key:
        raise UserError("A key needs its certificate. Give --certificate too.")
    context = identity.context(server=True)
    context.verify_mode = ssl.CERT_NONE  # a browser has the token instead
    return context, None


def revoke(name: str) -> None:
    registry = Registry()
    registry.revoke(name)
    with suppress(credentials.Unreachable):  # a leader that is not running reads the list when it starts
        _own_membership(registry).greet()  # any visit has the desk read it


async def _shut(server: asyncio.Server, head: TeamScheduler) -> None:
    server.close()
    await head.shut()


def _own_membership(registry: Registry) -> Membership:
    record = registry.read()
    identity = tls.Identity(**record["identity"])
    pin = tls.pin_of(ssl.PEM_cert_to_DER_cert(identity.certificate)).hex()
    return Membership(record["team"], record["name"], record["host"], record["port"], pin, identity)


def _bindable(host: str, own: list[str]) -> str:
    with suppress(OSError), socket.socket() as trial:
        trial.bind((host, 0))
        if (address := trial.getsockname()[0]) != "0.0.0.0":
            return str(address)
    raise UserError(f"--host must be one IPv4 address of this machine, which others will dial: {some(own)}.")


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as trial:
        return int(trial.getsockname()[1])
