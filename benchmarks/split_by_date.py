"""Divide DeepWeeds photographs so that no capture date is in two of train.csv, val.csv and test.csv.

python benchmarks/split_by_date.py LABELS.csv DIR

A file's name starts with its date. The shares are near 60, 20 and 20%, and every species is among the training images.
"""

import csv
import itertools
import sys
from collections import Counter
from pathlib import Path

from sklearn.model_selection import StratifiedGroupKFold


def main(table, out):
    with table.open(newline="") as file:
        _, *rows = (row[:2] for row in csv.reader(file))
    labels, dates = [label for _, label in rows], [name[:8] for name, _ in rows]
    for seed in itertools.count():
        folds = [
            held for _, held in StratifiedGroupKFold(5, shuffle=True, random_state=seed).split(rows, labels, dates)
        ]
        parts = {"test": folds[0], "val": folds[1], "train": [*itertools.chain(*folds[2:])]}
        if {labels[at] for at in parts["train"]} == set(labels):
            break
    out.mkdir(parents=True, exist_ok=True)
    for part, members in parts.items():
        with (out / f"{part}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("Filename", "Label"), *(rows[at] for at in sorted(members))])
        by_class = dict(sorted(Counter(labels[at] for at in members).items()))
        print(f"{part}: {len(members):,} images of {len({dates[at] for at in members})} dates; by class {by_class}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
