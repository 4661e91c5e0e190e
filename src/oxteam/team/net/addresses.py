"""Which address and ports a team uses."""

import errno
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import psutil

from oxteam.errors import UserError

T = TypeVar("T")

DEFAULT_PORT = 7340
PORTS = 32  # the leader's own, then those that schedulers, workers and executors take the first free one of
ANY_PORT = (0,)
_VIRTUAL = ("docker", "br-", "veth", "virbr", "vbox", "vmnet", "vmware", "tun", "utun", "tailscale")


def ports_after(leader_port: int) -> list[int]:
    return list(range(leader_port + 1, min(leader_port + PORTS, 65536)))


async def on_first_free(ports: Sequence[int], start: Callable[[int], Awaitable[T]]) -> T:
    for port in ports:
        try:
            return await start(port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise UserError(f"Ports {ports[0]} to {ports[-1]} are all in use. End some jobs, or lead with another --port.")


def own_addresses() -> list[str]:
    """This machine's IPv4 addresses, the likeliest to be the office network's first. No packet is sent to find out."""
    states = psutil.net_if_stats()
    found = [
        (ipaddress.ip_address(address.address), name.lower())
        for name, addresses in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
        for address in addresses
        if address.family == socket.AF_INET
    ]
    found.sort(key=lambda entry: (entry[0].is_loopback, entry[0].is_link_local, entry[1].startswith(_VIRTUAL)))
    return [str(address) for address, _ in found]
