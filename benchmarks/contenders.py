"""Running one short training with oxteam or with the peer, and reading its speed. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from slowdown import CORES, busy_loops, pin


@dataclass(frozen=True)
class Task:
    model: str = "resnet18"
    image_size: int = 96
    batch_size: int = 128
    steps: int = 9
    warm_up: int = 3  # steps that are not timed

    def flags(self):
        return ["--model", self.model, "--image-size", str(self.image_size), "--batch-size", str(self.batch_size)]

    def speed(self, times):
        """Images a second, given when each step ended."""
        return self.batch_size / median(after - before for before, after in pairwise(times[self.warm_up - 1 :]))


def weeds():
    if not (folder := Path(os.environ.get("OXTEAM_DATA", "unset"), "deepweeds")).is_dir():
        sys.exit("Set OXTEAM_DATA to the folder that holds deepweeds/.")
    return folder.resolve()


def few_to_validate(scratch):
    """Validation is not timed, so it need not take long."""
    table = Path(scratch, "val.csv")
    table.write_text("\n".join((weeds() / "fold0" / "val.csv").read_text().splitlines()[:5]))
    return table


def train_command(task, scratch):
    data = ["--labels", weeds() / "fold0" / "train.csv", "--val", few_to_validate(scratch)]
    run = ["--no-pretrained", "--lr", "1e-4", "--max-steps", str(task.steps), "--out", Path(scratch, "run")]
    return [sys.executable, "-m", "oxteam", "train", weeds() / "images", *data, *task.flags(), *run]


def logged_steps(scratch):
    return [json.loads(line) for line in Path(scratch, "run", "steps.jsonl").read_text().splitlines()]


def trainers(process):
    """The processes that compute: the leaves of the tree that have threads of their own."""
    with suppress(psutil.Error):
        leaves = [child for child in psutil.Process(process.pid).children(recursive=True) if not child.children()]
        return sorted((leaf for leaf in leaves if leaf.num_threads() > 2), key=lambda leaf: leaf.pid)
    return []


def run_oxteam(task, slow):
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        command = [*train_command(task, scratch), "--processes", "2", "--device", "cpu"]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE))
        said = b""
        while b"Training on" not in said and process.poll() is None:
            said += process.stderr.readline()
        for trainer, core in zip(trainers(process), CORES[:2], strict=True):
            pin(trainer.pid, core)
        stack.enter_context(busy_loops(CORES[1], 2 * slow))
        said += process.stderr.read()
        if process.wait():
            sys.exit(said.decode())
        return task.speed([line["time"] for line in logged_steps(scratch)])


def run_ddp(task, slow, tuned=False):
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        rendezvous = Path(scratch, "rendezvous")
        command = [sys.executable, Path(__file__).with_name("stock_ddp.py"), "--data", weeds(), *task.flags()]
        command += ["--steps", str(task.steps), "--rendezvous", rendezvous.as_uri(), *["--tuned"] * tuned]
        ranks = []
        for rank, core in enumerate(CORES[:2]):
            pinned = ["taskset", "-c", str(core), *command, "--rank", str(rank)]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
            ranks.append(subprocess.Popen(pinned, stdout=subprocess.PIPE, env=environment, start_new_session=True))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        while not rendezvous.exists() and ranks[0].poll() is None:  # imports need not be slowed
            time.sleep(0.1)
        stack.enter_context(busy_loops(CORES[1], 2 * slow))
        return task.speed(json.loads(ranks[0].communicate()[0]))
