"""A step with a dataset that sleeps for as long as the step computes, beside one with a dataset that does not."""

import argparse
import time
from itertools import pairwise
from statistics import fmean, median

import timm
import torch
import torch.nn.functional as F

import oxteam

BATCH = 64


class Noise:
    def __init__(self, seconds_a_sample):
        self.seconds_a_sample = seconds_a_sample

    def __len__(self):
        return 100_000

    def __getitem__(self, row):
        time.sleep(self.seconds_a_sample)
        return torch.full((3, 32, 32), row % 7 / 7), row % 10


def step_seconds(team, sleep, steps, **options):
    """The mean of the later half of the steps. Loaders, if any, start in the earlier half."""
    ends, model = [], timm.create_model("resnet18", num_classes=10)
    settings = {"batch_size": BATCH, "max_steps": steps, "team": team, "progress": False, **options}
    note_time = [lambda _: ends.append(time.perf_counter())]
    oxteam.fit(model, Noise(sleep / BATCH), loss=F.cross_entropy, callbacks=note_time, **settings)
    return fmean(after - before for before, after in pairwise(ends[steps // 2 :]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    ratios = {"loading ahead": [], "loaders=0": []}
    with oxteam.Team.local(1, threads=1, device="cpu") as team:
        for _ in range(rounds):
            computing = step_seconds(team, 0, 20)
            ratios["loading ahead"].append(step_seconds(team, computing, 50) / computing)
            ratios["loaders=0"].append(step_seconds(team, computing, 8, loaders=0) / computing)
    for name, each in ratios.items():
        print(f"{name}: {median(each):.2f} times a step of {computing:.2f} s ({min(each):.2f} to {max(each):.2f})")


if __name__ == "__main__":
    main()
