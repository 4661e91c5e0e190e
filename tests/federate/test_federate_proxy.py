"""Parties behind an HTTP proxy, which alone knows the coordinator's name."""

import base64
import select
import socket
import socketserver
import threading

import pytest
from federations import by_samples, people, serving

from oxteam import UserError, federate

LOGIN = b"Basic " + base64.b64encode(b"ann:secret")


class Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        request, *headers = iter(self.rfile.readline, b"\r\n")
        if not any(LOGIN in header for header in headers):
            self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            return
        self.server.targets.append(target := request.split()[1].decode())
        with socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2]))) as onward:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {onward: self.connection, self.connection: onward}
            while chunk := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(chunk)


@pytest.fixture
def proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.targets, server.daemon_threads, server.at = [], True, f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_parties_train_through_a_proxy_given_by_flag_or_by_the_environment(tmp_path, monkeypatch, proxy):
    sites, url = by_samples(people(), 2), f"http://ann:secret@{proxy.at}"
    monkeypatch.setenv("https_proxy", url)
    with serving(tmp_path, sites, rounds=3, advertise="hub.invalid") as coordinator:
        with pytest.raises(UserError, match=r"through the proxy 127\.0\.0\.1.*407"):
            federate.dry_run(coordinator.invites["clinic0"], sites["clinic0"], proxy=proxy.at, timeout=0)
        coordinator.join("clinic0", sites["clinic0"], proxy=url)
        coordinator.join("clinic1", sites["clinic1"])
        assert coordinator.outcome.result()["rounds"] == 3
    assert len(proxy.targets) == 4 and all(target.startswith("hub.invalid:") for target in proxy.targets)


def test_a_run_on_one_machine_uses_no_proxy(tmp_path, monkeypatch, proxy):
    monkeypatch.setenv("https_proxy", f"http://ann:secret@{proxy.at}")
    federate.run(by_samples(people(), 2), out=tmp_path, label_column="y", rounds=1, progress=False)
    assert not proxy.targets
