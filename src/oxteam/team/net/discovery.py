"""Finding a leader whose address has changed, by multicast DNS on one subnet.

An answer is only a hint. Whoever dials it still checks the leader's pinned certificate.
"""

import ipaddress
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic

import zeroconf

from oxteam.team.net.addresses import Interface
from oxteam.timeouts import TIMEOUTS

_SERVICE = "_oxteam._tcp.local."
_unanswered_at: dict[str, float] = {}  # by the leader's pin


@contextmanager
def answering_searches(pin: str, host: str, port: int) -> Iterator[None]:
    with ExitStack() as held:
        if not ipaddress.ip_address(host).is_loopback:
            where = [socket.inet_aton(host)]
            service = zeroconf.ServiceInfo(_SERVICE, _name(pin), port, addresses=where, server=f"{pin[:16]}.local.")
            with suppress(OSError, zeroconf.Error):  # the team works without it, until the address changes
                held.enter_context(_open([host])).register_service(service, cooperating_responders=True)
        yield


def search(pin: str, interfaces: Sequence[Interface]) -> list[tuple[str, int]]:
    """Where the leader says that it is, if that is on the subnet of one of `interfaces`."""
    if not interfaces or (pin in _unanswered_at and monotonic() < _unanswered_at[pin] + TIMEOUTS.search_pause):
        return []
    with suppress(OSError, zeroconf.Error), _open([each.host for each in interfaces]) as searcher:
        found = searcher.get_service_info(_SERVICE, _name(pin), int(1000 * TIMEOUTS.search))
        if found and found.port:
            hosts = found.parsed_addresses(zeroconf.IPVersion.V4Only)
            return [(host, found.port) for host in hosts if any(each.is_near(host) for each in interfaces)]
    _unanswered_at[pin] = monotonic()
    return []


def _name(pin: str) -> str:
    return f"{pin[:16]}.{_SERVICE}"


def _open(hosts: Sequence[str]) -> zeroconf.Zeroconf:
    """From another thread, or it would use this one's event loop, as in a notebook, and then wait on it."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(zeroconf.Zeroconf, hosts, ip_version=zeroconf.IPVersion.V4Only).result()
