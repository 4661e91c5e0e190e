"""What a killed or frozen worker costs: the disturbed step's time, less a usual step and the work that was redone."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

import oxteam
from oxteam.tls import SECRET_BYTES, Invite, pin_of

SLICE_SECONDS = 0.2


class Rows(torch.utils.data.Dataset):
    """Whoever finds `order` sends itself the signal in it, before it has done any of its slice."""

    def __init__(self, order):
        self.order = order

    def __len__(self):
        return 24 * 8

    def __getitem__(self, row):
        try:
            os.kill(os.getpid(), int(self.order.rename(self.order.with_suffix(".taken")).read_text()))
        except FileNotFoundError:
            time.sleep(SLICE_SECONDS / 8)
        return torch.ones(1000), 0


def cost(team, fault):
    with tempfile.TemporaryDirectory() as scratch:
        order, ends = Path(scratch, "order"), []

        def watch(run):
            ends.append(time.monotonic())
            if run.step == 4:
                order.write_text(str(int(fault)))

        settings = {"loss": F.cross_entropy, "batch_size": 24, "slice_size": 8, "progress": False}
        model = torch.nn.Linear(1000, 11_000)  # as many weights as resnet18
        oxteam.fit(model, Rows(order), team=team, callbacks=[watch], **settings)
    steps = [after - before for before, after in pairwise(ends)]
    return steps[3] - median(steps[:3]) - SLICE_SECONDS


def until_a_silent_leader_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as silent, tempfile.TemporaryDirectory() as home:
        token = Invite(*silent.getsockname(), pin_of(b""), bytes(SECRET_BYTES)).token()
        command, started = [sys.executable, "-m", "oxteam", "join", token], time.monotonic()
        said = subprocess.run(command, env=os.environ | {"OXTEAM_HOME": home}, capture_output=True, text=True).stderr
    assert "Cannot reach the leader" in said
    return time.monotonic() - started


if __name__ == "__main__":
    print(f"| a silent leader is reported | {until_a_silent_leader_is_reported():.1f} s |")
    with oxteam.Team.local(3, device="cpu") as three:
        for name, number in (("kill -9", signal.SIGKILL), ("freeze", signal.SIGSTOP)):
            print(f"| {name} | {max(cost(three, number) for _ in range(2)):.1f} s |")
