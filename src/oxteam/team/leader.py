"""Leading a team: starting the scheduler, the enrolment server, the queue and the pages; and revoking members."""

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

from distributed.utils import open_port
from filelock import FileLock, Timeout

from oxteam import storage, tls
from oxteam.errors import UserError, some
from oxteam.team.auth import credentials
from oxteam.team.auth.authority import TeamAuthority, check_name
from oxteam.team.auth.credentials import Membership
from oxteam.team.auth.enrol_server import EnrolServer
from oxteam.team.cluster.scheduler import TeamScheduler
from oxteam.team.jobs.dispatcher import Dispatcher
from oxteam.team.net import addresses
from oxteam.team.net.dask_tls import LOOPBACK, TeamSecurity, quieten_dask
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.page import plugin
from oxteam.team.page.server import serve
from oxteam.team.page.state import PageState


@dataclass(frozen=True)
class WebOptions:
    """What a leader serves to browsers."""

    share_status: bool
    admit_browsers: bool
    certificate: Path | None
    key: Path | None


def lead(
    host: str | None, port: int | None, name: str | None, web: WebOptions, cleanup: ExitStack
) -> tuple[Membership, dict[str, str]]:
    """Lead this machine's team until `cleanup` closes. What is not given is as it was last time.

    Returns the leader's own membership, and the addresses of "page" and "browser" without their tokens.
    """
    authority = TeamAuthority()
    try:
        lock = FileLock(storage.private_folder(authority.folder) / "leading.lock", mode=0o600, thread_local=False)
        cleanup.enter_context(lock.acquire(blocking=False))
    except Timeout:
        raise UserError("This machine already leads a team. Stop that `oxteam lead` first, or use it.") from None
    last = authority.read() if authority.exists() else {}
    own = addresses.own_addresses()
    host = _bindable(host or (last["host"] if last.get("host") in own else own[0]), own)
    port = last.get("port", addresses.DEFAULT_PORT) if port is None else port or open_port(host)
    if not 0 < port <= 65536 - addresses.PORTS // 4:
        raise UserError(f"The port must be from 1 to {65536 - addresses.PORTS // 4}, not {port}.")
    name = check_name(name or last.get("name") or credentials.machine_name())
    identity = authority.open_at(host, port, name)

    quieten_dask()
    scheduler = TeamScheduler(TeamSecurity(identity))
    scheduler.revoke(authority.revoked())
    dispatcher = Dispatcher(authority.folder, scheduler.workers)
    cleanup.callback(dispatcher.lifecycle.store.close)
    gateway: plugin.PagePlugin | None = pkgutil.resolve_name(plugin.BROWSERS)() if web.admit_browsers else None
    scheduler.services |= {**dispatcher.services(), **(gateway.services if gateway else {})}
    scheduler.on_change = dispatcher.review_soon
    loop = BackgroundLoop("oxteam-leader")
    cleanup.callback(loop.close)
    enrol_server = EnrolServer(authority, identity, scheduler)
    try:
        server = loop.submit(enrol_server.open(host, port)).result()
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise UserError(f"Cannot listen at {host}:{port}: {cause}. Choose another --port or --host.") from error
    ports = addresses.ports_after(port)
    enrol_server.scheduler_address = loop.submit(scheduler.open(host, ports, evict_silent=True)).result()
    cleanup.callback(lambda: loop.submit(scheduler.shutdown()).result())
    cleanup.callback(loop.call, server.close)
    loop.submit(dispatcher.run())

    context, certified = _page_context(identity, web)

    def open_page(page: str, is_shared: bool, handlers: Mapping[str, Any], **settings: Any) -> str:
        where, token = host if is_shared else LOOPBACK, partial(authority.page_token, page)
        serving = serve(where, ports[::-1], context if is_shared else None, token, handlers, **settings)
        web_server, its_port = loop.submit(serving).result()
        cleanup.callback(loop.call, web_server.stop)
        return f"https://{certified or host}:{its_port}/" if is_shared else f"http://{LOOPBACK}:{its_port}/"

    state = PageState(authority, dispatcher, gateway.list_clients if gateway else list)
    links = {"page": open_page("page", web.share_status, {}, state=state)}
    if gateway:
        links["browser"] = open_page("browser", True, gateway.handlers, package=gateway.package, **gateway.settings)

    membership = _own_membership(authority)
    credentials.lock_name(membership.pin, name, cleanup)
    membership.save()
    return membership, links


def _page_context(identity: tls.Identity, web: WebOptions) -> tuple[ssl.SSLContext, str | None]:
    if web.certificate:
        return plugin.own_certificate(web.certificate, web.key)
    if web.key:
        raise UserError("A key needs its certificate. Give --certificate too.")
    context = identity.context(server=True)
    context.verify_mode = ssl.CERT_NONE  # a browser has the token instead
    return context, None


def revoke(name: str) -> None:
    authority = TeamAuthority()
    authority.revoke(name)
    with suppress(credentials.LeaderUnreachable):  # a leader that is not running reads the list when it starts
        _own_membership(authority).greet()  # any contact makes the enrolment server read the list again


def _own_membership(authority: TeamAuthority) -> Membership:
    record = authority.read()
    identity = tls.Identity(**record["identity"])
    pin = tls.pin_of(ssl.PEM_cert_to_DER_cert(identity.certificate)).hex()
    return Membership(record["team"], record["name"], record["host"], record["port"], pin, identity)


def _bindable(host: str, own: list[str]) -> str:
    with suppress(OSError), socket.socket() as trial:
        trial.bind((host, 0))
        if (address := trial.getsockname()[0]) != "0.0.0.0":
            return str(address)
    raise UserError(f"--host must be one IPv4 address of this machine, which others will dial: {some(own)}.")
