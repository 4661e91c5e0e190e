"""How well many or unequal workers add up, with a model that sleeps 20 ms a sample in place of computing.

python benchmarks/sleeping.py four     four machines at 1, 1/2, 1/3 and 1/5 of a speed, with fit's defaults
python benchmarks/sleeping.py many     32 workers with an ideal step of 0.5 s, under a limit of 256 open files
"""

import argparse
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import oxteam

SECONDS, SLOWNESS, WARM_UP = 0.02, (1, 2, 3, 5), 3


class Sleeper(nn.Sequential):
    def __init__(self, slowness=None, dropout=0.2):
        torch.manual_seed(0)
        super().__init__(nn.Linear(6, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 1))
        self.double().slowness = slowness

    def forward(self, x):
        time.sleep(
            SECONDS * len(x) * (float(os.environ.get("SLOWNESS", 1)) if self.slowness is None else self.slowness)
        )
        return super().forward(x)


class Augmented(TensorDataset):
    def __init__(self, rows):
        x = torch.randn(rows, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
        super().__init__(x, x.sum(1, keepdim=True).sin())

    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + 0.1 * random.random(), y


def mean_step(ends, warm_up=WARM_UP):
    return fmean(after - before for before, after in pairwise(ends[warm_up - 1 :]))


def fit(team, batch_size, steps, slowness=None, is_random=True):
    """The model, and when each step ended."""
    model, ends = Sleeper(slowness, 0.2 * is_random), []
    hooks = [lambda run: ends.append(time.monotonic())]
    dataset = Augmented(batch_size * steps)
    dataset = dataset if is_random else TensorDataset(*dataset.tensors)
    oxteam.fit(model, dataset, loss=F.mse_loss, batch_size=batch_size, callbacks=hooks, team=team, progress=False)
    return model, ends


def ddp_rank(rank, slowness, batch_size, steps, meeting, answers):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=len(slowness))
    model, ends = nn.parallel.DistributedDataParallel(Sleeper(slowness[rank])), []
    optimizer, share = torch.optim.AdamW(model.parameters()), batch_size // len(slowness)
    for x, y in torch.utils.data.DataLoader(Augmented(share * steps), share):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        ends.append(time.monotonic())
    if not rank:
        answers.put(mean_step(ends))
    dist.barrier()


def ddp_step(slowness, batch_size, steps):
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "oxteam"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = slowness, batch_size, steps, Path(folder, "meeting"), (answers := context.SimpleQueue())
        torch.multiprocessing.start_processes(ddp_rank, arguments, len(slowness), start_method="forkserver")
        return answers.get()


def start_machines(stack, folder):
    invite = folder / "invite"
    for at, slowness in enumerate(SLOWNESS):
        words = ["join", invite, "--dedicated"] if at else ["lead", "--host", "127.0.0.1", "--invite-file", invite]
        command = [sys.executable, "-m", "oxteam", *words, "--name", f"m{slowness}", "--threads", "1"]
        environment = os.environ | {"OXTEAM_HOME": str(folder / str(at)), "SLOWNESS": str(slowness)}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
        process = stack.enter_context(subprocess.Popen(command, env=environment, **options))
        stack.callback(os.killpg, process.pid, signal.SIGKILL)
        if not at:
            process.stdout.readline()
    return invite


def four():
    with ExitStack() as stack:
        invite = start_machines(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        team = stack.enter_context(oxteam.Team.connect(invite))
        team.wait_for(len(SLOWNESS))
        model, ends = fit(team, 64, 20)
    with oxteam.Team.local(1, threads=1) as one:
        alone = [64 / mean_step(fit(one, 64, 2, slowness)[1], 1) for slowness in SLOWNESS]
        pairs = zip(model.parameters(), fit(one, 64, 20, slowness=0)[0].parameters(), strict=True)
    speed, ddp = 64 / mean_step(ends), 64 / ddp_step(SLOWNESS, 64, 6)
    print(f"samples/s: oxteam {speed:.1f}, stock DDP {ddp:.1f}, alone {', '.join(f'{each:.1f}' for each in alone)}")
    print(
        f"oxteam / the sum: {speed / sum(alone):.3f}; / the fastest: {speed / alone[0]:.2f}; / DDP: {speed / ddp:.2f}"
    )
    print(f"largest difference from one worker's weights: {max((a - b).abs().max().item() for a, b in pairs):.1e}")


def many():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with oxteam.Team.local(32, threads=1) as team:
        plain, drawing = (mean_step(fit(team, 32 * 25, 25, is_random=each)[1]) for each in (False, True))
    print(f"a step, s: ideal 0.5, oxteam {plain:.3f}; with dropout and augmentation, oxteam {drawing:.3f}", flush=True)
    print(f"stock DDP, with dropout and augmentation: {ddp_step([1] * 32, 32 * 25, 15):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["four", "many"])
    {"four": four, "many": many}[parser.parse_args().case]()
