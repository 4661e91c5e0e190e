"""Starting and stopping the process that holds this machine's workers."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict

from oxteam.errors import UserError, require_positive
from oxteam.team import machine, malloc, membership
from oxteam.team.membership import Membership

_STOP_SECONDS = 10


class HostProcess:
    def __init__(self, own_session: bool) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "oxteam.team.host"],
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
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def work_for(standing: Membership, threads: int | None, device: str | None, held: ExitStack) -> HostProcess:
    """Keep this machine's workers in the team until `held` closes."""
    gpus = [] if threads or device else machine.gpus()
    seats = machine.seats(standing.name, threads, device, gpus, machine.cores())
    host = HostProcess(own_session=False)
    held.callback(host.stop)
    host.order(membership=asdict(standing), seats=[vars(seat) for seat in seats])
    return host


def join(
    invite: str | os.PathLike[str], *, name: str | None = None, threads: int | None = None, device: str | None = None
) -> None:
    """Work for a team until interrupted or revoked. Its members can run code on this machine.

    `invite` is the token, a file that holds it, or the name of a team that this machine has joined before.
    """
    require_positive(threads=threads)
    with ExitStack() as held:
        standing = membership.for_working(os.fspath(invite), name, held)
        while work_for(standing, threads, device, held).process.wait() < 0:
            pass  # killed, perhaps for memory
    standing.greet()  # raises the leader's reason, if that is what ended it
    raise UserError("This machine's workers have ended; the reason is above.")
