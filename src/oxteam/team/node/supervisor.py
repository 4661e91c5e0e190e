"""Starting and stopping the process that holds this machine's workers."""

import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import asdict

from oxteam.errors import UserError
from oxteam.team.auth import credentials
from oxteam.team.auth.credentials import Membership
from oxteam.team.system import malloc, resources
from oxteam.team.system.limits import Offer, parse_size
from oxteam.timeouts import TIMEOUTS


class HostProcess:
    def __init__(self, own_session: bool, humble: bool = False) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "oxteam.team.node.daemon", *["--humble"] * humble],
            stdin=subprocess.PIPE,
            stdout=2,  # users' prints must not mix with results
            env=malloc.ENVIRONMENT | os.environ,
            start_new_session=own_session,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def order(self, **order: object) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # reported when a worker is next needed
            self.process.stdin.write(json.dumps(order).encode() + b"\n")
            self.process.stdin.flush()

    def stop(self) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            self.process.wait(TIMEOUTS.daemon_stop)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Supervisor:
    """Keeps this machine's workers in the team until `held` closes. If they are killed, it starts them again."""

    def __init__(self, standing: Membership, offer: Offer, held: ExitStack) -> None:
        gpus, cores = [] if offer.device == "cpu" else resources.gpus(), resources.cores()
        seats = resources.seats(standing.name, offer.threads, offer.device, gpus, min(cores, offer.cores or cores))
        self._order = {"membership": asdict(standing), "seats": [vars(seat) for seat in seats], "offer": vars(offer)}
        self._dedicated = offer.dedicated
        self._lock, self._stopping = threading.Lock(), False
        self._host = self._start()
        self._watcher = threading.Thread(target=self._watch, name="oxteam-supervisor", daemon=True)
        self._watcher.start()
        held.callback(self._stop)

    def wait(self) -> None:
        """Until the workers end of their own accord."""
        while self._watcher.is_alive():
            self._watcher.join(1)  # on Windows, Ctrl-C does not interrupt an endless wait

    def _start(self) -> HostProcess:
        host = HostProcess(own_session=False, humble=not self._dedicated)
        host.order(**self._order)
        return host

    def _watch(self) -> None:
        while self._host.process.wait() < 0:  # killed, perhaps for memory
            with self._lock:
                if self._stopping:
                    return
                self._host.stop()
                self._host = self._start()

    def _stop(self) -> None:
        with self._lock:
            self._stopping = True
        self._host.stop()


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
    offer = Offer(threads, device, cores, parse_size(memory), dedicated)
    with ExitStack() as held:
        standing = credentials.for_working(os.fspath(invite), name, held)
        Supervisor(standing, offer, held).wait()
    standing.greet()  # raises the leader's reason, if that is what ended it
    raise UserError("This machine's workers have ended; the reason is above.")
