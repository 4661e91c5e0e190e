"""Real teams for tests: a leader and members in processes of their own, each with its own home."""

import json
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from commands import OXTEAM, oxteam, started, wait_until
from torch.utils.data import Dataset
from toys import points

from oxteam.team.jobs.client import QueueClient
from oxteam.team.jobs.records import JobSpec, ResourceRequest


class Lab(ExitStack):
    def __init__(self, folder, host="127.0.0.1"):
        super().__init__()
        self.folder, self.host, self.invite = folder, host, folder / "invite"
        self.processes = {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            # Below the ports that the system hands out, and apart from those of tests that run meanwhile.
            runner = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8
            self.port = 20_000 + (48 * runner + free.getsockname()[1] % 48) * 32

    def home(self, name):
        return {"OXTEAM_HOME": str(self.folder / name)}

    def start(self, name, *words, prefix=(), env=None):
        (self.folder / name).mkdir(exist_ok=True)
        log = self.enter_context((self.folder / f"{name}.log").open("a"))
        command = [*prefix, *OXTEAM, *words, "--name", name, *([] if "--threads" in words else ["--threads", 1])]
        options = {"stdout": log, "stderr": log, "start_new_session": True, "cwd": self.folder / name}
        self.processes[name] = self.enter_context(started(command, 20, self.home(name) | (env or {}), **options))
        return self.processes[name]

    def lead(self, *words, **options):
        self.invite.unlink(missing_ok=True)
        where = ["--host", self.host, "--port", self.port, "--invite-file", self.invite]
        wait_until(self.invite.exists, self.start("boss", "lead", *where, *words, **options))

    def join(self, name, words=("--dedicated",), **options):
        before = self.log(name).count("Working in")
        process = self.start(name, "join", self.invite, *words, **options)
        wait_until(lambda: self.log(name).count("Working in") > before, process)

    def kill(self, name):
        os.killpg(self.processes[name].pid, signal.SIGKILL)
        self.processes[name].wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text() if (self.folder / f"{name}.log").exists() else ""

    def on(self, name, *words):
        return oxteam(*words, env=self.home(name))

    def queue(self):
        """A client in this process, which spares each call a command's start."""
        return Jobs(str(self.invite))

    def workers(self):
        return sorted(worker["name"] for worker in json.loads(self.on("boss", "status", "--json").stdout)["workers"])


class Jobs(QueueClient):
    def add(self, *command, data=(), requirements=None, **choices):
        request = ResourceRequest(
            **{key: choices.pop(key) for key in [*choices] if key in ResourceRequest.__dataclass_fields__}
        )
        return self.submit(JobSpec([str(word) for word in command], [], request, **choices), data, requirements)["id"]

    def shown(self, job):
        return next(shown for shown in self.jobs() if shown["id"] == job)

    def finish(self, job):
        """The job as it ended, and its output."""
        output = []
        return self.logs(job, True, output.append), b"".join(output).decode(errors="surrogateescape")

    def wait_for_output(self, job, text):
        def output():
            seen = []
            assert not self.logs(job, False, seen.append)["ended"], seen
            return text in b"".join(seen).decode()

        wait_until(output)


def hiding(folder):
    """Put before a command, so that it cannot see into `folder`."""
    script = f'mount -t tmpfs none "{folder}" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


class Heavy(Dataset):
    """Rows that take time without taking a core, so that on any machine every worker is worth its place.

    A machine's OXTEAM_HOME may hold a file `slowness`, with a factor.
    """

    def __init__(self, rows, seconds=0.004):
        self.plain, self.seconds = points(rows), seconds

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, row):
        slowness = Path(os.environ["OXTEAM_HOME"], "slowness")
        time.sleep(self.seconds * (float(slowness.read_text() or 1) if slowness.exists() else 1))
        return self.plain[row]


class Faulty(torch.nn.Module):
    """A network with dropout, BatchNorm and two buckets. The first trainer to find `folder/<phase>` acts it out."""

    def __init__(self, folder, width=730):
        super().__init__()
        nn = torch.nn
        self.folder = folder
        self.first = nn.Sequential(nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Tanh())
        self.rest = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))

    def forward(self, x):
        strike(self.folder, "compute" if self.training else "validation")
        hidden = self.first(x)
        if hidden.requires_grad:  # by then the last layers' bucket has left, if this is the worker's last slice
            hidden.register_hook(lambda _: strike(self.folder, "exchange"))
        return self.rest(hidden)


class FaultySGD(torch.optim.SGD):
    def step(self):
        strike(self.folder, "commit")
        super().step()


def strike(folder, phase):
    """The file holds Python to run. Renaming it makes sure that only one trainer does."""
    try:
        taken = (folder / phase).rename(folder / f"taken-{os.getpid()}")
    except FileNotFoundError:
        return
    code = taken.read_text()
    taken.unlink()
    exec(code, {"os": os, "sys": sys, "signal": signal, "Path": Path})


def arm(folder, phase, code):
    (folder / "draft").write_text(code)
    (folder / "draft").rename(folder / phase)
