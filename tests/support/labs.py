"""Real teams for tests: a leader and members in processes of their own, each with its own home."""

import errno
import json
import os
import random
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest
from commands import OXTEAM, invoke, oxteam, started, wait_until

from oxteam.team.jobs.client import QueueClient
from oxteam.team.jobs.records import JobSpec, ResourceRequest
from oxteam.team.net.addresses import PORTS

FOR_EVER = "sh", "-c", "echo started; exec tail -f /dev/null"


class Lab(ExitStack):
    """`timeouts` replace those of `oxteam.timeouts` in all of its processes."""

    def __init__(self, folder, host="127.0.0.1", **timeouts):
        super().__init__()
        self.folder, self.host, self.invite = folder, host, folder / "invite"
        self.processes = {}
        self.port = self.enter_context(reserved_ports())
        pairs = ",".join(f"{name}={seconds}" for name, seconds in timeouts.items())
        self._timeouts = {"OXTEAM_TIMEOUTS": pairs} if pairs else {}

    def home(self, name):
        return {"OXTEAM_HOME": str(self.folder / name)}

    def start(self, name, *words, prefix=(), env=None):
        (self.folder / name).mkdir(exist_ok=True)
        log = self.enter_context((self.folder / f"{name}.log").open("a"))
        command = [*prefix, *OXTEAM, *words, "--name", name, *([] if "--threads" in words else ["--threads", 1])]
        options = {"stdout": log, "stderr": log, "start_new_session": True, "cwd": self.folder / name}
        env = self.home(name) | self._timeouts | (env or {})
        self.processes[name] = self.enter_context(started(command, 20, env, **options))
        return self.processes[name]

    def lead(self, *words, **options):
        self.invite.unlink(missing_ok=True)
        where = ["--host", self.host, "--port", self.port, "--invite-file", self.invite]
        wait_until(self.invite.exists, self.start("boss", "lead", *where, *words, **options))

    def join(self, name, words=("--dedicated",), **options):
        before = self.log(name).count("Working in")
        process = self.start(name, "join", self.invite, *words, **options)
        wait_until(lambda: self.log(name).count("Working in") > before, process)

    @contextmanager
    def joined(self, name, **options):
        """A member for one test, after which a shared lab is as it was."""
        self.join(name, **options)
        try:
            yield
        finally:
            if self.processes[name].poll() is None:
                self.kill(name)
            wait_until(lambda: name not in self.workers())

    def kill(self, name):
        os.killpg(self.processes[name].pid, signal.SIGKILL)
        self.processes[name].wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text() if (self.folder / f"{name}.log").exists() else ""

    def on(self, name, *words):
        return oxteam(*words, env=self.home(name))

    def invoke(self, name, *words):
        """The output of a command as that machine would run it, but in this process, which has done its imports."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OXTEAM_HOME", self.home(name)["OXTEAM_HOME"])
            return invoke(*words)

    def queue(self):
        """A client in this process, which spares each call a command's start."""
        return Jobs(str(self.invite))

    def workers(self):
        return sorted(worker["name"] for worker in json.loads(self.invoke("boss", "status", "--json"))["workers"])


@contextmanager
def reserved_ports():
    """The first of a team's TCP ports. Holding the UDP port of that number reserves them against other labs."""
    blocks = range(20_000, 32_000, PORTS)  # below the ports that the system hands out
    with socket.socket(type=socket.SOCK_DGRAM) as reservation:
        for port in random.SystemRandom().sample(blocks, len(blocks)):
            try:
                reservation.bind(("127.0.0.1", port))
                break
            except OSError as error:
                assert error.errno == errno.EADDRINUSE
        yield port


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


@contextmanager
def small_disk(folder, megabytes):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "none", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("only root can mount a small disk")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder])


@contextmanager
def full(folder, but=0):
    with (folder / "filler").open("wb", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(4096))
        file.truncate(file.tell() - but)
    try:
        yield
    finally:
        (folder / "filler").unlink()
