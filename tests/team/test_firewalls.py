"""Machines that let nothing in, in network namespaces with nftables."""

import json
import shutil
import socket

import namespaces
import numpy as np
import pytest
import torch.nn.functional as F
from commands import succeed
from labs import Lab
from toys import adamw, assert_same, mlp, plain_loop, points
from workloads import Heavy

import oxteam
from oxteam.team.jobs.records import LaunchMode

pytestmark = pytest.mark.slow


@oxteam.kernel
def doubled(i, x):
    return 2 * x[i]


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    """The leader admits its one port, "a" and "b" nothing, and "open" everything. This process is on none of them."""
    if reason := namespaces.unavailable() or (None if shutil.which("nft") else "needs nftables"):
        pytest.skip(reason)
    with namespaces.Switch() as switch:
        switch.plug_in_this_process()
        machines = {name: switch.add_machine(name) for name in ("boss", "a", "b", "open")}
        with Lab(tmp_path_factory.mktemp("office"), machines["boss"].address, link_probe=0.02) as lab:
            machines["boss"].drop_inbound(but=lab.port)
            lab.lead("--no-work", prefix=machines["boss"].prefix)
            for name in "ab":
                machines[name].drop_inbound()
                lab.join(name, prefix=machines[name].prefix)
            yield lab, machines


@pytest.fixture
def team(office):
    with oxteam.Team.connect(office[0].invite) as team:
        yield team


@pytest.fixture
def jobs(office, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return office[0].queue()


def test_the_firewalls_are_real(team):
    for worker in team.status()["workers"]:
        host, port = worker["address"].removeprefix("tls://").split(":")
        with pytest.raises(TimeoutError):
            socket.create_connection((host, int(port)), 0.2)


def test_two_closed_machines_train_as_a_plain_loop_does(team):
    model, reference, settings = mlp(), mlp(), {"loss": F.cross_entropy, "epochs": 2, "batch_size": 32}
    result = oxteam.fit(model, Heavy(96, 0.01), optimizer=adamw(model), shuffle=False, team=team, **settings)
    plain_loop(reference, points(96), adamw(reference), **settings)
    assert_same(model, reference)
    assert result.samples["a"] and result.samples["b"]


def test_a_kernel_and_a_map_run_on_them(team):
    x, cells = np.arange(100_000.0), {}
    call = doubled.over(x.shape, team=team, spread=True, on_progress=lambda progress: cells.update(progress.cells))
    assert np.array_equal(call(x), 2 * x) and cells["a"] and cells["b"]
    assert team.map(abs, range(-9, 0)) == [*range(9, 0, -1)]


def test_a_job_runs_and_returns_its_files(jobs, tmp_path):
    shown, _ = jobs.finish(jobs.add("sh", "-c", "echo done > result"))
    assert shown["state"] == "done" and jobs.fetch(shown["id"], tmp_path, False)[0].read_text() == "done\n"


def test_ranks_wait_for_machines_with_open_ports_and_say_so(office, jobs):
    lab, machines = office
    job = jobs.add("true", nodes=2, launch=LaunchMode.ranks)
    assert "blocks on a, b" in jobs.shown(job)["reason"]
    with lab.joined("c", prefix=machines["open"].prefix), lab.joined("d", prefix=machines["open"].prefix):
        assert sorted(jobs.finish(job)[0]["machines"]) == ["c", "d"]


def test_each_pair_takes_the_best_route_that_it_has(office):
    """The doctor runs on a closed machine, so it needs the relay itself."""
    lab, machines = office
    with lab.joined("c", prefix=machines["open"].prefix):
        found = json.loads(succeed("doctor", "--json", prefix=machines["boss"].prefix, env=lab.home("boss")).stdout)
    routes = {link["from"] + link["to"]: link["route"] for link in found["links"] if link["megabits"]}
    assert routes == {"ab": "relay", "ba": "relay", "ac": "direct", "bc": "direct", "ca": "reverse", "cb": "reverse"}
    assert f"ufw allow {lab.port}/tcp" in found["firewall"] and found["firewall"] in lab.log("boss")
    assert any("with b goes through the leader" in each["problem"] for each in found["findings"])


def test_the_relay_serves_no_stranger(office):
    lab, _ = office
    with socket.create_connection((lab.host, lab.port), 5) as stranger:
        stranger.sendall(b"R" + bytes(16))
        assert stranger.recv(1) == b""
