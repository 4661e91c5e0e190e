"""A leader whose address changes, and a caller that sleeps."""

import itertools
import json
import signal
import sys
from contextlib import contextmanager
from dataclasses import replace
from subprocess import PIPE

import namespaces
import pytest
from commands import refusal, run, started, succeed, wait_until
from labs import Lab

from oxteam import tls

_FIT = """
import sys, torch.nn.functional as F, oxteam
from toys import adamw, assert_same, mlp, plain_loop, points
from workloads import Heavy
def pause(run):
    if run.step == 5:
        print(flush=True), input()
model, reference, settings = mlp(), mlp(), {"loss": F.cross_entropy, "epochs": 4, "batch_size": 32}
with oxteam.Team.connect(sys.argv[1]) as team:
    oxteam.fit(model, Heavy(96), optimizer=adamw(model), shuffle=False, team=team, callbacks=[pause], **settings)
plain_loop(reference, points(96), adamw(reference), **settings)
assert_same(model, reference)
"""


class Office:
    def __init__(self, lab, machines):
        self.lab, self.machines, self._numbers = lab, machines, itertools.count(100)

    def move_the_leader(self):
        self.lab.host = f"{self.lab.host.rpartition('.')[0]}.{next(self._numbers)}"
        self.machines["boss"].readdress(self.lab.host)

    @contextmanager
    def awaiting_anns_return(self):
        before = self.lab.log("ann").count("Working in")
        yield
        wait_until(lambda: self.lab.log("ann").count("Working in") > before, self.lab.processes["ann"])

    @contextmanager
    def fitting_on(self, name):
        """Yields at step 5. The run must then end as a plain loop does, after starting over from its own copy."""
        command = [*self.machines[name].prefix, sys.executable, "-c", _FIT, self.lab.invite]
        env = self.lab.home(name) | {"PYTHONPATH": ":".join(sys.path), "OXTEAM_TIMEOUTS": "executor_silence=3"}
        with started(command, env=env, stdin=PIPE) as fit:
            assert fit.stdout.readline(), fit.stderr.read()
            yield fit
            said = fit.communicate("\n")[1]
        assert fit.returncode == 0 and "takes over" in said, said


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.Switch() as switch:
        machines = {name: switch.add_machine(name) for name in ("boss", "ann", "laptop")}
        with Lab(tmp_path_factory.mktemp("office"), machines["boss"].address, connect=3, enrolment=2) as lab:
            lab.lead(prefix=machines["boss"].prefix)
            lab.join("ann", prefix=machines["ann"].prefix)
            yield Office(lab, machines)


@pytest.mark.slow
def test_an_idle_team_follows_its_leader(office, tmp_path):
    lab = office.lab
    (old := tmp_path / "old").write_text(lab.invite.read_text())
    with office.awaiting_anns_return():
        office.move_the_leader()
    assert f"Now leading at {lab.host}:" in lab.log("boss") and f"https://{lab.host}:" in lab.log("boss")
    assert tls.Invite.find(str(lab.invite)).host == tls.Invite.find(lab.invoke("boss", "invite")).host == lab.host
    newcomer = {"prefix": office.machines["laptop"].prefix, "env": lab.home("newcomer")}
    assert json.loads(succeed("status", "--team", old, "--json", **newcomer).stdout)["leader"].startswith(lab.host)


@pytest.mark.slow
def test_a_notebook_finds_the_leader_too(office):
    """Its thread runs an event loop."""
    stale = replace(invite := tls.Invite.find(str(office.lab.invite)), host=invite.host.rpartition(".")[0] + ".250")
    code = f"import asyncio, oxteam\nasync def cell(): oxteam.Team.connect({stale.token()!r})\nasyncio.run(cell())"
    done = run([*office.machines["laptop"].prefix, sys.executable, "-c", code], env=office.lab.home("notebook"))
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_run_on_the_leader_outlasts_a_change_of_its_address(office):
    with office.awaiting_anns_return(), office.fitting_on("boss"):
        office.move_the_leader()


@pytest.mark.slow
def test_members_find_a_leader_that_restarts_at_another_address(office):
    with office.awaiting_anns_return():
        office.lab.kill("boss")
        office.move_the_leader()
        office.lab.start("boss", "lead", prefix=office.machines["boss"].prefix)


@pytest.mark.slow
def test_a_run_goes_on_when_its_caller_wakes(office):
    """Its connections are cut at once, as the workers would otherwise keep them for half a minute."""
    with office.fitting_on("laptop") as fit:
        fit.send_signal(signal.SIGSTOP)
        for name in ("boss", "ann"):
            office.machines[name].run("ss", "--kill", "dst", office.machines["laptop"].address)
        fit.send_signal(signal.SIGCONT)


def test_a_new_invite_updates_the_stored_address(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("OXTEAM_HOME", str(tmp_path))
    succeed("status", "--team", lab.invite, in_process=True)
    (file,) = tmp_path.glob("teams/*/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"host": "127.0.0.2"}))
    assert "give a new invite" in refusal("status", in_process=True)
    succeed("status", "--team", lab.invite, in_process=True)
    succeed("status", in_process=True)
    succeed("status", "--team", replace(tls.Invite.find(str(lab.invite)), host="127.0.0.2").token(), in_process=True)
    assert json.loads(file.read_text())["host"] == lab.host
