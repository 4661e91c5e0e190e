"""Starting, restarting and stopping this machine's daemon; and `oxteam.join`."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import asdict
from time import monotonic

from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.team.auth import credentials
from oxteam.team.auth.credentials import Membership
from oxteam.team.node import FAILED, REFUSED
from oxteam.team.system import malloc, resources
from oxteam.team.system.gpus import DeviceTrial, try_gpus
from oxteam.team.system.limits import NodeLimits, parse_size
from oxteam.timeouts import TIMEOUTS

_MOST_DEATHS, _DEATHS_SECONDS = 4, 20  # a daemon that dies this often cannot start at all


class DaemonProcess:
    def __init__(self, own_session: bool, low_priority: bool = False) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "oxteam.team.node", *["--low-priority"] * low_priority],
            stdin=subprocess.PIPE,
            stdout=2,  # users' prints must not mix with results
            env=malloc.ENVIRONMENT | os.environ,
            start_new_session=own_session,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def send(self, **command: object) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):  # it has ended, which is reported when a worker is next needed
            self.process.stdin.write(json.dumps(command).encode() + b"\n")
            self.process.stdin.flush()

    def stop(self) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.close()
        try:
            self.process.wait(TIMEOUTS.daemon_stop)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def _worker_specs(name: str, limits: NodeLimits) -> list[resources.WorkerSpec]:
    """Each card is tried now: one that failed in a run would stop it for the whole team."""
    trial, cores = DeviceTrial([], {}, None) if limits.device == "cpu" else try_gpus(), resources.cores()
    for problem, cure in trial.problems():
        say(f"This machine works without its GPU. {problem.rstrip('.')}. {cure}")
    device = trial.instead_of(limits.device)
    return resources.worker_specs(name, limits.threads, device, trial.usable_gpus, min(cores, limits.cores or cores))


class Supervisor:
    """Keeps this machine's workers in the team until `cleanup` closes. If they are killed, it starts them again."""

    def __init__(self, membership: Membership, limits: NodeLimits, cleanup: ExitStack) -> None:
        specs = _worker_specs(membership.name, limits)
        self._command = {
            "membership": asdict(membership),
            "workers": [vars(spec) for spec in specs],
            "limits": vars(limits),
        }
        self._dedicated = limits.dedicated
        self._lock, self._stopping = threading.Lock(), False
        self._daemon = self._start()
        self._watcher = threading.Thread(target=self._watch, name="oxteam-supervisor", daemon=True)
        self._watcher.start()
        cleanup.callback(self._stop)

    def wait(self) -> None:
        """Until the workers end of their own accord."""
        while self._watcher.is_alive():
            self._watcher.join(1)  # on Windows, Ctrl-C does not interrupt an endless wait

    def _start(self) -> DaemonProcess:
        daemon = DaemonProcess(own_session=False, low_priority=not self._dedicated)
        daemon.send(**self._command)
        return daemon

    def _watch(self) -> None:
        deaths: deque[float] = deque(maxlen=_MOST_DEATHS)
        while self._daemon.process.wait() not in (REFUSED, FAILED):  # stopped, or killed, perhaps for memory
            deaths.append(monotonic())
            with self._lock:
                if self._stopping or (len(deaths) == _MOST_DEATHS and deaths[-1] - deaths[0] < _DEATHS_SECONDS):
                    return
                self._daemon.stop()
                self._daemon = self._start()

    def _stop(self) -> None:
        with self._lock:
            self._stopping = True
        self._daemon.stop()


def join(
    invite: str | os.PathLike[str],
    *,
    name: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    cores: int | None = None,
    memory: str | int | None = None,
    dedicated: bool = False,
) -> None:
    """Work for a team until interrupted or revoked. Its members can run code on this machine.

    `invite` is the token, a file that holds it, or the name of a team that this machine has joined before.
    `cores` and `memory` are caps. Unless `dedicated`, the work has low priority and steps aside for the owner's.
    """
    limits = NodeLimits(threads, device, cores, parse_size(memory), dedicated)
    with ExitStack() as cleanup:
        membership = credentials.for_worker(os.fspath(invite), name, cleanup)
        Supervisor(membership, limits, cleanup).wait()
    membership.greet()  # raises the leader's reason, if that is what ended it
    raise UserError("This machine's workers have ended; the reason is above.")
