"""Time and memory of reading a label table and checking its images, as their number grows. Run nothing else."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
from contenders import weeds
from PIL import Image

from oxteam.vision.data import images
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import read_splits


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def measure(folder):
    before, times = peak_megabytes(), []
    for _ in range(2):
        started = perf_counter()
        read_splits(Sources(folder, folder / "labels.csv"), 0)
        times.append(perf_counter() - started)
    print(json.dumps([*times, peak_megabytes() - before]))


def fill(folder, count):
    """With the weeds over and over, each file made unlike the others by bytes after its end."""
    photographs = sorted((weeds() / "images").iterdir())
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(photographs[number % len(photographs)].read_bytes() + b"%d" % number)
    (folder / "labels.csv").write_text("".join(f"{number}.jpg,weed {number % 9}\n" for number in range(count)))


def twelve_megapixels(folder):
    tile = np.asarray(Image.open(min((weeds() / "images").iterdir())))
    Image.fromarray(np.tile(tile, (12, 16, 1))).save(path := folder / "large.jpg", quality=90)
    for name, work in {"whole": lambda: Image.open(path).load(), "for 224 px": lambda: images.load(path, 224)}.items():
        times = []
        for _ in range(9):
            started = perf_counter()
            work()
            times.append(perf_counter() - started)
        print(f"a 12-megapixel JPEG, {name}: {1000 * np.median(times):.0f} ms")


def main():
    print("| images | first time | again | memory added |\n|---|---|---|---|")
    for count in (2_000, 20_000):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
            fill(Path(folder), count)
            printed = subprocess.check_output(
                [sys.executable, __file__, folder], env=os.environ | {"OXTEAM_HOME": home}
            )
        first, again, memory = json.loads(printed)
        print(f"| {count:,} | {first:.1f} s | {again:.2f} s | {memory:.0f} MB |")
    with tempfile.TemporaryDirectory() as folder:
        twelve_megapixels(Path(folder))


if __name__ == "__main__":
    measure(Path(sys.argv[1])) if sys.argv[1:] else main()
