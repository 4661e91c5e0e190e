"""A two-layer MLP with no team: the time to its first step, and that of a step, beside a plain loop's."""

import argparse
import json
import subprocess
import sys
import time
from itertools import pairwise
from statistics import median

STEPS, BATCH = 1000, 64


def measure(contender):
    """In a fresh process that has imported torch, as a user's script has."""
    import torch
    import torch.nn.functional as F

    import oxteam

    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    data = torch.utils.data.TensorDataset(torch.randn(STEPS * BATCH, 64), torch.randint(10, (STEPS * BATCH,)))
    optimizer = torch.optim.AdamW(model.parameters())
    ends, started = [], time.perf_counter()
    if contender.startswith("oxteam"):
        options = {"batch_size": BATCH, **({"slice_size": BATCH} if "one slice" in contender else {})}
        note_time = [lambda _: ends.append(time.perf_counter())]
        oxteam.fit(model, data, loss=F.cross_entropy, optimizer=optimizer, callbacks=note_time, **options)
    else:
        for inputs, labels in torch.utils.data.DataLoader(data, BATCH, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            ends.append(time.perf_counter())
    print(json.dumps([ends[0] - started, 1000 * median(after - before for before, after in pairwise(ends))]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure)
    figures = {"oxteam": [], "oxteam, one slice a step": [], "plain loop": []}
    for _ in range(args.rounds):
        for name, found in figures.items():
            done = subprocess.run([sys.executable, __file__, "--measure", name], capture_output=True, check=True)
            found.append(json.loads(done.stdout))
    print("| | first step, s | a step, ms |\n|---|---|---|")
    for name, found in figures.items():
        cells = (f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in zip(*found, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
