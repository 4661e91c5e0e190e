"""Finding a leader whose address has changed, by multicast DNS on one subnet.

An answer is only a hint. Whoever dials it still checks the leader's pinned certificate.
"""

import ipaddress
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from oxteam.team.net.addresses import Interface
from oxteam.timeouts import TIMEOUTS

_SERVICE = "_oxteam._tcp.local."


def _name(pin: str) -> str:
    return f"{pin[:16]}.{_SERVICE}"


@contextmanager
def answering_searches(pin: str, host: str, port: int) -> Iterator[None]:
    """Not on a thread that runs an event loop, which zeroconf would share."""
    if ipaddress.ip_address(host).is_loopback:
        yield
        return
    from zeroconf import IPVersion, ServiceInfo, Zeroconf

    service = ServiceInfo(_SERVICE, _name(pin), port, addresses=[socket.inet_aton(host)], server=f"{pin[:16]}.local.")
    try:
        responder = Zeroconf([host], ip_version=IPVersion.V4Only)
    except OSError:  # the team works without it, until the address changes
        yield
        return
    with responder:
        responder.register_service(service, cooperating_responders=True)
        yield


def search(pin: str, interfaces: Sequence[Interface]) -> list[tuple[str, int]]:
    """Where the leader says that it is, if that is on the subnet of one of `interfaces`."""
    if not interfaces:
        return []
    from zeroconf import IPVersion, Zeroconf

    with suppress(OSError), Zeroconf([each.host for each in interfaces], ip_version=IPVersion.V4Only) as searcher:
        found = searcher.get_service_info(_SERVICE, _name(pin), int(1000 * TIMEOUTS.search))
        if found and found.port:
            hosts = found.parsed_addresses(IPVersion.V4Only)
            return [(host, found.port) for host in hosts if any(each.is_near(host) for each in interfaces)]
    return []
