"""Phones of unequal speed, which drop out and return, learn to tell activities apart. Each keeps a head of its own.

python examples/federated/phones.py DATA/motionsense [--compress loss-aware]
"""

import copy
import itertools
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from comparing import arguments, batches, compare, fit, grid
from torch import nn
from torch.utils.data import TensorDataset

from oxteam import federate

# The trials of each activity. All but the last train. Its first half validates, and its second half tests.
TRIALS = {"dws": [1, 2, 11], "ups": [3, 4, 12], "wlk": [7, 8, 15], "jog": [9, 16], "sit": [5, 13], "std": [6, 14]}
WINDOW, STRIDE, BATCH, STEPS_A_ROUND, FOLDS = 128, 32, 32, 5, 4


def features(signal):
    """For each window of each channel: its mean, spread and skew, and its power in six bands."""
    windows = np.lib.stride_tricks.sliding_window_view(signal, WINDOW, axis=0)[::STRIDE]
    centred, spread = windows - windows.mean(2, keepdims=True), windows.std(2) + 0.01
    power = np.add.reduceat(np.abs(np.fft.rfft(centred * np.hanning(WINDOW))) ** 2, [1, 3, 6, 9, 14, 24], axis=2)
    bands = np.log(power + 0.01).reshape(len(windows), -1) / 4
    return np.hstack([windows.mean(2), np.log(spread) / 2 + 1, (centred**3).mean(2) / spread**3, bands])


def read_person(folder, person):
    """Datasets by use. No window of one overlaps a window of another, but "first" is a part of "train"."""
    parts = {"train": [], "first": [], "validation": [], "test": []}
    for label, (activity, trials) in enumerate(TRIALS.items()):
        paths = [next(folder.glob(f"*/{activity}_{trial}/sub_{person}.csv*")) for trial in trials]
        *training, last = (pd.read_csv(path).filter(regex="gravity|rotation|Acc").to_numpy() for path in paths)
        halves = np.array_split(last, 2)
        for use, signals in zip(parts, (training, training[:1], halves[:1], halves[1:]), strict=True):
            parts[use] += [(row, label) for signal in signals for row in features(signal)]
    return {
        use: TensorDataset(torch.tensor(np.array([x for x, _ in rows])).float(), torch.tensor([y for _, y in rows]))
        for use, rows in parts.items()
    }


class Recogniser(nn.Module):
    """The personal head adds to the shared one, and is penalised, so that it learns only what is this person's own."""

    def __init__(self, shared=None):
        super().__init__()
        self.body, self.common = shared or (
            nn.Sequential(nn.Linear(81, 128), nn.ReLU(), nn.Dropout(0.2)),
            nn.Linear(128, 6),
        )
        self.head = nn.Parameter(torch.zeros(128, 6))

    def forward(self, x):
        return self.common(hidden := self.body(x)) + hidden @ self.head


def loss(module, batch):
    return nn.functional.cross_entropy(module(batch[0]), batch[1]) + 0.05 * module.head.square().sum()


def centrally(datasets, lr, steps, start=None):
    """One body for all of `datasets`, and a head each. With `start`, only the head learns."""
    first = Recogniser(start and copy.deepcopy((start.body.requires_grad_(False), start.common.requires_grad_(False))))
    modules = nn.ModuleList([first, *(Recogniser((first.body, first.common)) for _ in datasets[1:])])
    sources = [batches(one, BATCH) for one in datasets]

    def total():
        return sum(loss(module, next(source)) for module, source in zip(modules, sources, strict=True)) / len(modules)

    return list(fit(modules, torch.optim.AdamW(modules.parameters(), lr, foreach=True), total, steps))


class Offline(Exception):
    pass


def phone(invite, dataset, lr, run, chance):
    """It is up to five times slower than the fastest, and loses its connection in about one step of 150."""
    module, pause = Recogniser(), chance.uniform(0, 0.004)

    def step(module, batch):
        time.sleep(pause)
        if chance.random() < 1 / 150:
            raise Offline
        return loss(module, batch)

    optimizer = torch.optim.AdamW(module.parameters(), lr, foreach=True)
    own = federate.OwnModel(module, dataset, step=step, optimizer=optimizer, personal="head", steps=STEPS_A_ROUND)
    for drops in itertools.count():
        with suppress(Offline):
            federate.join(invite, own, approve=True, run=run, progress=False)
            return module.eval(), drops
        time.sleep(chance.uniform(0.2, 1))


def jointly(datasets, lr, rounds, seed, compress):
    names = [f"phone{at}" for at in range(len(datasets))]
    settings = {"algorithm": "sgd", "staleness": 2, "quorum": len(names) // 2, "rounds": rounds, "compress": compress}
    settings |= {"proximal": 0, "timeout": 60, "progress": False}
    with (
        tempfile.TemporaryDirectory() as out,
        ThreadPoolExecutor(len(names)) as pool,
        federate.serve(names, out=out, listen="127.0.0.1:0", **settings) as coordinator,
    ):
        phones = [
            pool.submit(phone, coordinator.invites[name], dataset, lr, Path(out, name), random.Random(f"{seed}{name}"))
            for name, dataset in zip(names, datasets, strict=True)
        ]
        moved = [sum(one.values()) for one in coordinator.wait()["bytes"].values()]
        modules, drops = zip(*(one.result() for one in phones), strict=True)
    return modules, {"kB a phone, both ways": np.mean(moved) / 1000, "dropouts a phone": np.mean(drops)}


@torch.no_grad()
def accuracy(modules, people, use):
    tests = [person[use].tensors for person in people]
    return np.mean(
        [(module(x).argmax(1) == y).float().mean().item() for module, (x, y) in zip(modules, tests, strict=True)]
    )


def main(options):
    people = [read_person(options.data, person) for person in range(1, 5 if options.quick else 25)]
    rounds = 2 if options.quick else 40

    def method(name):
        def train(members, use, seed, lr):
            datasets = [person[use] for person in members]
            if name == "joint":
                return jointly(datasets, lr, rounds, seed, options.compress)
            groups = [datasets] if name == "pooled" else [[one] for one in datasets]
            return [module for group in groups for module in centrally(group, lr, 2 * rounds * STEPS_A_ROUND)], {}

        def run(seed, lr):
            torch.manual_seed(seed)
            modules, costs = train(people, "train", seed, lr)
            newcomers = people[seed % FOLDS :: FOLDS]  # they take no part, and then have one trial of each activity
            if name == "alone":
                heads = train(newcomers, "first", seed, lr)[0]
            else:
                others = [one for at, one in enumerate(people) if at % FOLDS != seed % FOLDS]
                start = train(others, "train", seed, lr)[0][0]
                heads = [centrally([one["first"]], 0.01, 60, start)[0] for one in newcomers]
            return [
                {
                    "accuracy, held-out trials": accuracy(modules, people, use),
                    "accuracy, held-out people": accuracy(heads, newcomers, use),
                }
                | costs
                for use in ("validation", "test")
            ]

        return run

    methods = {name: method(name) for name in ("alone", "joint", "pooled")}
    settings = grid(lr=[0.01] if options.quick else [0.01, 0.03])
    compare(methods, settings, lambda found: sum(found[key] for key in found if "accuracy" in key), options.seeds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parser = arguments(__doc__)
    parser.add_argument("--compress", default="none")
    main(parser.parse_args())
