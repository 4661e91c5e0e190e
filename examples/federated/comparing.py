"""What the three applications share: plain training for the baselines, equal tuning, and the table of results."""

import argparse
import itertools
import math
from pathlib import Path
from statistics import mean, stdev

import torch
from torch.utils.data import DataLoader


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="a few steps and no tuning, to see that it runs")
    return parser


def batches(dataset, size):
    """Shuffled, without end."""
    while True:
        for rows in DataLoader(range(len(dataset)), size, shuffle=True):
            yield dataset[rows]


def fit(module, optimizer, loss, steps):
    """On one machine, with the falling rate that a federation has. `loss()` draws its own batch."""
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
    module.train()
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    return module.eval()


def grid(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def compare(methods, settings, merit, seeds):
    """Each method takes the settings with the best `merit` on the first seed's validation data.

    `method(seed, **settings)` returns its figures on the validation data and on the test data.
    """
    found = {}
    for name, method in methods.items():
        tried = [(method(0, **one), one) for one in settings]
        (_, first), best = max(tried, key=lambda trial: merit(trial[0][0]))
        found[name] = [first, *(method(seed, **best)[1] for seed in range(1, seeds))]
        print(f"{name}: chose {best}", flush=True)
    print(f"{'':34}{'alone':>18}{'joint':>18}{'pooled':>18}  gap closed")
    for figure in found["joint"][0]:
        runs = {name: [run[figure] for run in found[name] if figure in run] for name in ("alone", "joint", "pooled")}
        cells = [f"{mean(one):.4g} ± {stdev(one) if seeds > 1 else 0:.2g}" if one else "" for one in runs.values()]
        print(f"{figure:34}" + "".join(f"{cell:>18}" for cell in cells), _gap_closed(figure, **runs), flush=True)


def _gap_closed(figure, alone, joint, pooled):
    if not alone:
        return ""
    gap = mean(pooled) - mean(alone)
    if not (gap < 0 if "RMSE" in figure else gap > 0):
        return " pooling does not help"
    gaps = [with_all - own for with_all, own in zip(pooled, alone, strict=True)]  # a seed gives both the same data
    is_noise = len(gaps) > 1 and abs(gap) < 2 * stdev(gaps) / math.sqrt(len(gaps))
    return f" {(mean(joint) - mean(alone)) / gap:.0%}" + (", of a gap within the noise" if is_noise else "")
