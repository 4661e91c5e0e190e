"""Training speed on two workers of one core each, beside DDP. Contenders take turns; run nothing else meanwhile."""

import argparse
import sys
from functools import partial
from statistics import median

from contenders import Task, run_ddp, run_oxteam

CASES = {
    "equal": ("resnet18, 96 px, batch 128, equal workers", Task(), False),
    "slow": ("resnet18, 96 px, batch 128, one worker at a third", Task(steps=7), True),
    "vgg16": ("vgg16, 64 px, batch 64, equal workers", Task("vgg16", 64, 64, 4, 2), False),
    "inception": ("inception_v3, 96 px, batch 64, equal workers", Task("inception_v3", 96, 64, 6, 2), False),
}
CONTENDERS = {"oxteam": run_oxteam, "stock DDP": run_ddp, "tuned DDP": partial(run_ddp, tuned=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print(f"| images/s, median (range) | {' | '.join(CONTENDERS)} | to stock | to tuned |\n{'|---' * 6}|")
    for title, task, slow in (CASES[name] for name in args.cases):
        speeds = {name: [] for name in CONTENDERS}
        for _ in range(args.rounds):
            for name, run in CONTENDERS.items():
                speeds[name].append(run(task, slow))
                print(f"{title}: {name} {speeds[name][-1]:.1f}", file=sys.stderr)
        ours, *peers = map(median, speeds.values())
        cells = [f"{median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in speeds.values()]
        print(f"| {' | '.join([title, *cells, *(f'{ours / peer:.2f}' for peer in peers)])} |", flush=True)


if __name__ == "__main__":
    main()
