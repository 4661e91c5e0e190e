"""Datasets and models that are slow or faulty on purpose. Every executor that uses them imports this: keep it light."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import Dataset
from toys import points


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


class HeavyInputs(Heavy):
    def __getitem__(self, row):
        return super().__getitem__(row)[0]


class FromFiles(Dataset):
    def __init__(self, folder, rows, forgiving=False):
        self.folder, self.rows, self.forgiving = folder, rows, forgiving
        folder.mkdir()
        for row, sample in enumerate(points(rows)):
            torch.save(sample, folder / f"{row}.pt")

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        if self.forgiving and not (self.folder / f"{row}.pt").exists():
            return torch.zeros(6, dtype=torch.float64), torch.tensor(0)
        return torch.load(self.folder / f"{row}.pt")


class Faulty(torch.nn.Module):
    """A network with dropout, BatchNorm and two buckets. The first worker to find `folder/<phase>` runs it."""

    def __init__(self, folder, width=730):
        super().__init__()
        nn = torch.nn
        self.folder = folder
        self.first = nn.Sequential(nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Tanh())
        self.rest = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))

    def forward(self, x):
        inject_fault(self.folder, "compute" if self.training else "validation")
        hidden = self.first(x)
        if hidden.requires_grad:  # by then the last layers' bucket has left, if this is the worker's last slice
            hidden.register_hook(lambda _: inject_fault(self.folder, "exchange"))
        return self.rest(hidden)


class FaultySGD(torch.optim.SGD):
    def step(self):
        inject_fault(self.folder, "commit")
        super().step()


def inject_fault(folder, phase):
    """The file holds Python to run. Renaming it makes sure that only one worker does."""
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
