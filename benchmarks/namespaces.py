"""A lab on one Linux machine: network namespaces on a bridge that has no route out. Needs root and iproute2."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass


def _run(*command):
    subprocess.run(command, check=True, capture_output=True)


def unavailable():
    """Why there can be no lab here, or None."""
    if not hasattr(os, "geteuid") or os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need Linux, root and iproute2"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "this container may not make network namespaces"
    return None


def limit(device, rate, prefix=()):
    """Cap what a device sends, such as at "100mbit"."""
    _run(*prefix, *f"tc qdisc replace dev {device} root tbf rate {rate} burst 512kb latency 20ms".split())


@dataclass(frozen=True)
class Machine:
    namespace: str
    address: str

    @property
    def prefix(self):
        """Put before a command to run it on this machine."""
        return ["ip", "netns", "exec", self.namespace]

    def run(self, *command):
        _run(*self.prefix, *command)

    def limit(self, rate):
        limit("eth0", rate, self.prefix)

    def drop_inbound(self, but=None):
        """As a desktop's firewall does. `but` is a TCP port. Needs nftables."""
        allowed = f"tcp dport {but} accept;" if but else ""
        rules = f"type filter hook input priority 0; policy drop; iif lo accept; ct state established accept; {allowed}"
        self.run("nft", f"table inet firewall {{ chain inbound {{ {rules} }}; }}")

    def readdress(self, address):
        """As DHCP may. `self.address` stays the first."""
        self.run("ip", "address", "flush", "dev", "eth0")
        self.run("ip", "address", "add", f"{address}/24", "dev", "eth0")


class Switch(ExitStack):
    """Everything is removed on leaving. The addresses are from the range that is set aside for benchmarks."""

    def __enter__(self):
        self._name, self._ports = f"ox{os.getpid()}", 0
        self._network = f"198.18.{os.getpid() % 250}"
        self._namespace(self._name)
        _run("ip", "-n", self._name, "link", "add", "bridge", "up", "type", "bridge")
        return self

    def add_machine(self, name):
        namespace = self._namespace(f"{self._name}-{name}")
        return Machine(namespace, self._cable("eth0", ["-n", namespace]))

    def plug_in_this_process(self):
        """Returns its address in the lab."""
        address = self._cable(self._name, [])
        self.callback(_run, "ip", "link", "delete", self._name)
        return address

    def _namespace(self, name):
        _run("ip", "netns", "add", name)
        self.callback(_run, "ip", "netns", "delete", name)
        _run("ip", "-n", name, "link", "set", "lo", "up")
        return name

    def _cable(self, device, where):
        self._ports += 1
        port, address = f"port{self._ports}", f"{self._network}.{self._ports}"
        _run("ip", *where, "link", "add", device, "type", "veth", "peer", "name", port, "netns", self._name)
        _run("ip", "-n", self._name, "link", "set", "dev", port, "master", "bridge", "up")
        _run("ip", *where, "address", "add", f"{address}/24", "dev", device)
        _run("ip", *where, "link", "set", "dev", device, "up")
        return address
