"""Leading a team: starting its services, keeping them at this machine's address, and revoking members."""

import errno
import pkgutil
import socket
import ssl
import threading
from collections.abc import Callable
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
from oxteam.team.install.installer import Installer
from oxteam.team.install.line import FOR_INSTALLER
from oxteam.team.jobs.dispatcher import Dispatcher
from oxteam.team.net import addresses, discovery, leader_port
from oxteam.team.net.dask_tls import LOOPBACK, quieten_dask
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.relay import Relay
from oxteam.team.net.routing import FOR_RELAY, FOR_SCHEDULER, RoutedSecurity
from oxteam.team.page import plugin
from oxteam.team.page.history import History
from oxteam.team.page.server import serve
from oxteam.team.page.state import PageState
from oxteam.timeouts import TIMEOUTS


@dataclass(frozen=True)
class WebOptions:
    """What a leader serves to browsers."""

    share_status: bool
    admit_browsers: bool
    certificate: Path | None
    key: Path | None


class Leader:
    """Leads this machine's team until `cleanup` closes. What is not given is as it was last time."""

    def __init__(
        self, host: str | None, port: int | None, name: str | None, web: WebOptions, cleanup: ExitStack
    ) -> None:
        self._authority = authority = TeamAuthority()
        try:
            lock = FileLock(storage.private_folder(authority.folder) / "leading.lock", mode=0o600, thread_local=False)
            cleanup.enter_context(lock.acquire(blocking=False))
        except Timeout:
            raise UserError("This machine already leads a team. Stop that `oxteam lead` first, or use it.") from None
        last = authority.read() if authority.exists() else {}
        host = _bindable(host or _usual_host(last.get("host")))
        port = last.get("port", addresses.DEFAULT_PORT) if port is None else port or open_port(host)
        if not 0 < port <= 65536 - addresses.PORTS // 4:
            raise UserError(f"The port must be from 1 to {65536 - addresses.PORTS // 4}, not {port}.")
        name, self._installer = check_name(name or last.get("name") or credentials.machine_name()), Installer()
        identity = authority.open_at(host, port, name, self._installer.digest)
        self.membership = _own_membership(authority)
        self._links: dict[str, str] = {}  # by page, without their tokens
        self._page_tls = _page_context(identity, web)
        self._start_services(identity, web, cleanup)

        self._listening = cleanup.enter_context(ExitStack())  # all that is bound to the leader's address
        try:
            self._listen(host)
        except OSError as error:
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise UserError(f"Cannot listen at {host}:{port}: {cause}. Choose another --port or --host.") from error
        credentials.lock_name(self.membership.pin, name, cleanup)
        self.membership.save()

        ending = threading.Event()
        follower = threading.Thread(target=self._follow_address, args=(ending,), name="oxteam-address", daemon=True)
        follower.start()
        cleanup.callback(follower.join)
        cleanup.callback(ending.set)

    def link(self, page: str) -> str | None:
        """The address of "page" or "browser"."""
        return f"{self._links[page]}{self._authority.page_token(page)}/" if page in self._links else None

    def _start_services(self, identity: tls.Identity, web: WebOptions, cleanup: ExitStack) -> None:
        quieten_dask()
        authority, relay = self._authority, Relay()
        scheduler = TeamScheduler(RoutedSecurity(identity, self.membership.leader))
        scheduler.revoke(authority.revoked())
        dispatcher = Dispatcher(authority.folder, scheduler.workers, self.membership.name)
        cleanup.callback(dispatcher.lifecycle.store.close)
        gateway: plugin.PagePlugin | None = pkgutil.resolve_name(plugin.BROWSERS)() if web.admit_browsers else None
        scheduler.services |= {**dispatcher.services(), **relay.services(), **(gateway.services if gateway else {})}
        history = History(authority.folder)
        cleanup.callback(history.save)
        scheduler.services["run"] = history.record_run
        scheduler.on_change = dispatcher.review_soon
        self._loop = loop = BackgroundLoop("oxteam-leader")
        cleanup.callback(loop.close)
        loop.submit(scheduler.open(evict_silent=True)).result()
        cleanup.callback(lambda: loop.submit(scheduler.shutdown()).result())
        loop.submit(dispatcher.run())
        self._acceptors: dict[bytes, leader_port.Acceptor] = {
            leader_port.TLS_HANDSHAKE: EnrolServer(authority, identity, scheduler).accept,
            FOR_SCHEDULER: scheduler.accept,
            FOR_RELAY: relay.accept,
            FOR_INSTALLER: self._installer.accept,
        }
        state = PageState(authority, dispatcher, history, gateway.list_clients if gateway else list)
        loop.submit(history.keep(state.machines))
        scheduler.on_revocation = gateway.list_clients if gateway else list  # which checks each one's token
        self._shared_pages: dict[str, dict[str, Any]] = {}
        if web.share_status:
            self._shared_pages["page"] = {"handlers": {}, "state": state}
        else:
            port = self._open_page("page", LOOPBACK, None, cleanup, handlers={}, state=state)
            self._links["page"] = f"http://{LOOPBACK}:{port}/"
        if gateway:
            self._shared_pages["browser"] = {"handlers": gateway.handlers, "package": gateway.package}
            self._shared_pages["browser"] |= gateway.settings

    def _listen(self, host: str) -> None:
        async def open_port() -> Callable[[], None]:
            return leader_port.serve(host, self.membership.port, self._acceptors)

        self._listening.callback(self._loop.call, self._loop.submit(open_port()).result())
        context, certified = self._page_tls
        for page, settings in self._shared_pages.items():
            port = self._open_page(page, host, context, self._listening, **settings)
            self._links[page] = f"https://{certified or host}:{port}/"
        self._listening.enter_context(discovery.answering_searches(self.membership.pin, host, self.membership.port))

    def _open_page(
        self, page: str, host: str, context: ssl.SSLContext | None, cleanup: ExitStack, **settings: Any
    ) -> int:
        ports, token = addresses.ports_after(self.membership.port)[::-1], partial(self._authority.page_token, page)
        server, port = self._loop.submit(serve(host, ports, context, token, **settings)).result()
        cleanup.callback(self._loop.call, server.stop)
        return port

    def _follow_address(self, ending: threading.Event) -> None:
        """When the address is gone, move to the one that took its place on the same network."""
        own = self.membership
        interface, is_listening = addresses.interface_of(own.host), True
        while interface and not ending.wait(TIMEOUTS.address_check):
            if is_listening and own.host in addresses.own_addresses():
                continue
            for successor in addresses.on_the_network_of(own.host, interface)[:1]:
                is_listening = False
                self._listening.close()
                with suppress(OSError, UserError):  # it may have changed again, so this is tried again
                    self._listen(successor.host)
                    self._authority.open_at(successor.host, own.port, own.name, self._installer.digest)
                    own.host, interface, is_listening = successor.host, successor.name, True
                    own.save()


def _usual_host(last: str | None) -> str:
    own = addresses.own_addresses()
    successors = [each.host for each in addresses.on_the_network_of(last)] if last else []
    return last if last in own else [*successors, *own][0]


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


def _bindable(host: str) -> str:
    with suppress(OSError), socket.socket() as trial:
        trial.bind((host, 0))
        if (address := trial.getsockname()[0]) != "0.0.0.0":
            return str(address)
    own = some(addresses.own_addresses())
    raise UserError(f"--host must be one IPv4 address of this machine, which others will dial: {own}.")
