"""Leading a team: the scheduler and the desk on this machine, and inviting and revoking members."""

import asyncio
import errno
import socket
import ssl
from contextlib import ExitStack, suppress

from filelock import FileLock, Timeout

from oxteam import storage, tls
from oxteam.errors import UserError, some
from oxteam.team import addresses, membership
from oxteam.team.desk import Desk
from oxteam.team.head import Head
from oxteam.team.jobs.dispatcher import Dispatcher
from oxteam.team.loop import BackgroundLoop
from oxteam.team.membership import Membership
from oxteam.team.page.server import serve
from oxteam.team.page.state import PageState
from oxteam.team.registry import Registry, check_name
from oxteam.team.security import LOOPBACK, TeamSecurity, quieten_dask


def lead(
    host: str | None, port: int | None, name: str | None, share_page: bool, held: ExitStack
) -> tuple[Membership, str]:
    """Lead this machine's team until `held` closes. What is not given is as it was last time.

    Returns the leader's own standing, and the status page's address up to its token.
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
    name = check_name(name or last.get("name") or membership.machine_name())
    identity = registry.open_at(host, port, name)

    quieten_dask()
    head = Head(TeamSecurity(identity))
    head.revoke(registry.revoked())
    dispatcher = Dispatcher(registry.folder, head.entries)
    held.callback(dispatcher.ledger.store.close)
    head.services, head.on_change = dispatcher.services(), dispatcher.review_soon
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

    context = identity.context(server=True)
    context.verify_mode = ssl.CERT_NONE  # a browser has the token instead
    page_host, last_first = host if share_page else LOOPBACK, addresses.ports_after(port)[::-1]
    state, token = PageState(registry, dispatcher), registry.page_token
    page, address = loop.submit(serve(page_host, last_first, context if share_page else None, token, state)).result()
    held.callback(loop.call, page.stop)

    standing = _own_membership(registry)
    membership.claim(standing.pin, name, held)
    standing.save()
    return standing, address


def revoke(name: str) -> None:
    registry = Registry()
    registry.revoke(name)
    with suppress(membership.Unreachable):  # a leader that is not running reads the list when it starts
        _own_membership(registry).greet()  # any visit has the desk read it


async def _shut(server: asyncio.Server, head: Head) -> None:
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
