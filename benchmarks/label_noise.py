"""How many wrong labels suspect_labels.csv puts near its top: flip some at random, train, and read the list.

python benchmarks/label_noise.py IMAGES TRAIN.csv VAL.csv [--time 3m] [--seed 0]

The tables have a header, file names in the first column and labels in the second.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
from pathlib import Path

FLIPPED_SHARE = 0.05


def write_flipped(table, noisy, seed):
    """Gives each chosen image one of the other labels. Returns the true labels of those images, by file name."""
    with table.open(newline="", encoding="utf-8-sig") as file:
        _, *rows = (row[:2] for row in csv.reader(file) if row)
    draws, labels, true = random.Random(seed), sorted({label for _, label in rows}), {}
    for row in draws.sample(rows, round(FLIPPED_SHARE * len(rows))):
        true[Path(row[0]).name] = row[1]
        row[1] = draws.choice([label for label in labels if label != row[1]])
    with noisy.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file", "label"), *rows])
    return true, len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("images", "train", "val"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--time", default="3m")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        noisy, out = Path(scratch, "noisy.csv"), Path(scratch, "run")
        true, images = write_flipped(given.train, noisy, given.seed)
        flags = "--labels", noisy, "--val", given.val, "--time", given.time, "--out", out
        subprocess.run([sys.executable, "-m", "oxteam", "train", given.images, *flags], check=True, stdout=sys.stderr)
        with (out / "suspect_labels.csv").open(newline="", encoding="utf-8") as file:
            ranked = [(Path(row["file"]).name, row["suggested_label"]) for row in csv.DictReader(file)]

    # Shares are of all the training images, so a flipped one that the run did not audit counts as missed.
    print(f"{len(true)} of {images:,} labels flipped; {len(ranked):,} images in the list")
    print("| first rows | flipped labels among them | with the true label suggested |\n|---|---|---|")
    for share in (0.05, 0.1, 0.2):
        found = [true[name] == suggested for name, suggested in ranked[: int(share * images)] if name in true]
        print(f"| {share:.0%} | {len(found)} ({len(found) / len(true):.1%}) | {sum(found)} |")


if __name__ == "__main__":
    main()
