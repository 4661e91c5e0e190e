"""Two equal machines of `lab.py`, with exact and with compressed gradients. Needs root; run nothing else."""

import argparse
import sys
from statistics import fmean, median

import namespaces
from lab import TASK, Lab, fetch_weights

AUTO = "--compress", "auto"


def one_round(lab):
    lab.limit("1gbit")
    exact, one = lab.team(), fmean(lab.alone([TASK, TASK]))
    yield from {"one machine": one, "1 Gbit/s": exact, "1 Gbit/s / one machine": exact / one}.items()
    yield "1 Gbit/s, stock DDP", lab.peer("DDP", sys.executable)
    lab.limit("100mbit")
    compressed = lab.team(*AUTO)
    yield from {"100 Mbit/s, compressed": compressed, "100 Mbit/s, compressed / one machine": compressed / one}.items()


def accuracies(lab):
    fetch_weights()
    for seed in "012":
        for title, rate, flags in (("exact", "1gbit", ()), ("compressed", "100mbit", AUTO)):
            lab.limit(rate)
            yield f"test accuracy, {title}", lab.accuracy("--seed", seed, *flags, epochs=5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--accuracy", action="store_true", help="train for five epochs, with three seeds, instead")
    args = parser.parse_args()
    if reason := namespaces.unavailable():
        sys.exit(reason)

    figures, middle = {}, fmean if args.accuracy else median
    with Lab("1gbit", slowness=1) as lab:
        for _ in range(1 if args.accuracy else args.rounds):
            for name, figure in accuracies(lab) if args.accuracy else one_round(lab):
                figures.setdefault(name, []).append(figure)
                print(f"-- {name}: {figure:.3g}", file=sys.stderr)
    for name, each in figures.items():
        print(f"| {name} | {middle(each):.3g} ({min(each):.3g} to {max(each):.3g}) |")


if __name__ == "__main__":
    main()
