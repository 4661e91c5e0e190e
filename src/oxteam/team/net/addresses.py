"""Which address and ports a team uses."""

import errno
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import psutil

from oxteam.errors import UserError

T = TypeVar("T")

DEFAULT_PORT = 7340
PORTS = 32  # the leader's own, then those that schedulers, workers and executors take the first free one of
ANY_PORT = (0,)
LOCAL_NETWORK_ON_A_MAC = (
    "On macOS 15 and later, allow Python or your terminal in System Settings, Privacy & Security, Local Network."
)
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


@dataclass(frozen=True)
class Interface:
    name: str
    address: ipaddress.IPv4Interface

    @property
    def host(self) -> str:
        return str(self.address.ip)

    def is_near(self, host: str) -> bool:
        return ipaddress.ip_address(host) in self.address.network


def interfaces() -> list[Interface]:
    """The likeliest to be the office network's first. No packet is sent to find out."""
    states = psutil.net_if_stats()
    found = [
        Interface(name, ipaddress.IPv4Interface(f"{address.address}/{address.netmask or 32}"))
        for name, addresses in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
        for address in addresses
        if address.family == socket.AF_INET
    ]

    def unlikeliness(each: Interface) -> tuple[bool, ...]:
        return each.address.ip.is_loopback, each.address.ip.is_link_local, each.name.lower().startswith(_VIRTUAL)

    return sorted(found, key=unlikeliness)


def own_addresses() -> list[str]:
    return [each.host for each in interfaces()]


def interface_of(host: str) -> str | None:
    return next((each.name for each in interfaces() if each.host == host), None)


def on_the_network_of(host: str, last_interface: str | None = None) -> list[Interface]:
    """Those on `host`'s subnet. If the whole network has been renumbered, the one that last reached `host`."""
    real = [each for each in interfaces() if not each.address.ip.is_loopback]
    # A link-local address is what a machine gives itself while it waits for DHCP.
    same = [each for each in real if each.name == last_interface and not each.address.ip.is_link_local]
    return [each for each in real if each.is_near(host)] or same


def facing(host: str) -> str:
    """This machine's address on its route to `host`. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as unused:
        unused.connect((host, DEFAULT_PORT))
        return str(unused.getsockname()[0])


def firewall_line(system: str, port: int, whole_range: bool = False) -> str:
    """What opens the team's first port, or all of them. `system` is as `platform.system()`."""
    ports = f"{port}-{ports_after(port)[-1]}" if whole_range else str(port)
    if system == "Windows":
        return f"netsh advfirewall firewall add rule name=oxteam dir=in action=allow protocol=TCP localport={ports}"
    if system == "Darwin":
        return "allow incoming connections for Python in System Settings, Network, Firewall"
    return f"sudo ufw allow {ports.replace('-', ':')}/tcp; or: sudo firewall-cmd --add-port={ports}/tcp"
