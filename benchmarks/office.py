"""What firewalls and changing addresses cost, in network namespaces. Needs root and nftables; run nothing else.

python benchmarks/office.py relay      a link's speed between two members, direct and through the leader
python benchmarks/office.py address    how soon a member is back after the leader's address has changed
"""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import namespaces

OXTEAM = [sys.executable, "-m", "oxteam"]
_FIT = """
import torch, oxteam
model, rows = torch.nn.Linear(4, 1), torch.utils.data.TensorDataset(torch.rand(64, 4), torch.rand(64, 1))
with oxteam.Team.connect() as team:
    say = [lambda run: print(flush=True)]
    oxteam.fit(model, rows, loss=torch.nn.MSELoss(), epochs=10**6, team=team, callbacks=say, progress=False)
"""


class Office(ExitStack):
    def __init__(self, members, closed=False):
        super().__init__()
        switch = self.enter_context(namespaces.Switch())
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.machines = {name: switch.add_machine(name) for name in ("leader", *members)}
        self.lead()
        for name in members:
            if closed:
                self.machines[name].drop_inbound()
            self.member = self.start(name, *OXTEAM, "join", self.scratch / "invite", "--name", name, "--dedicated")
            self.await_member()

    def lead(self):
        self.leader = self.start("leader", *OXTEAM, "lead", "--no-work", "--invite-file", self.scratch / "invite")
        next(line for line in self.leader.stdout if line.startswith("oxteam join"))

    def await_member(self):
        next(line for line in self.member.stdout if line.startswith("Working in"))

    def start(self, name, *command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        environment = os.environ | {"OXTEAM_HOME": str(self.scratch / name)}
        process = subprocess.Popen([*self.machines[name].prefix, *command], env=environment, **options)
        self.enter_context(process)
        self.callback(end, process)
        return process

    def megabits(self, route):
        doctor = self.start("leader", *OXTEAM, "doctor", "--json")
        links = json.loads(doctor.communicate()[0].splitlines()[-1])["links"]
        assert {link["route"] for link in links} == {route}, links
        return [link["megabits"] for link in links]


def end(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def relay(rounds):
    figures = {}
    for _, (route, closed) in itertools.product(range(rounds), {"direct": False, "relay": True}.items()):
        with Office("ab", closed) as office:
            figures.setdefault(f"no limit, {route}, Mbit/s", []).extend(office.megabits(route))
            for machine in office.machines.values():
                machine.limit("1gbit")
            figures.setdefault(f"1 Gbit/s, {route}, Mbit/s", []).extend(office.megabits(route))
    return figures


def address(rounds):
    figures, numbers = {}, itertools.count(100)
    for _, case in itertools.product(range(rounds), ("idle", "across a restart", "in a run")):
        with Office("a") as office:
            leader = office.machines["leader"]
            if case == "in a run":
                (fit := office.start("leader", sys.executable, "-c", _FIT)).stdout.readline()
            elif case == "across a restart":
                end(office.leader)
            started = time.monotonic()
            leader.readdress(f"{leader.address.rpartition('.')[0]}.{next(numbers)}")
            if case == "across a restart":
                office.lead()
            office.await_member()
            figures.setdefault(f"{case}: the member is back, s", []).append(time.monotonic() - started)
            if case == "in a run":
                next(line for line in fit.stdout if "takes over" in line)
                assert fit.stdout.readline()
                figures.setdefault(f"{case}: the next step, s", []).append(time.monotonic() - started)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["relay", "address"])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if reason := namespaces.unavailable():
        sys.exit(reason)
    for name, each in {"relay": relay, "address": address}[args.case](args.rounds).items():
        print(f"| {name} | {median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f}) |")


if __name__ == "__main__":
    main()
