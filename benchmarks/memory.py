"""Each worker's peak memory, and whether it grows with the number of images. Linux only."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from contenders import few_to_validate, trainers, weeds


def peak_megabytes(model, size, copies, *flags):
    """Train on `copies` links to each weed photograph, and return the larger worker's peak resident memory."""
    with tempfile.TemporaryDirectory() as scratch:
        (images := Path(scratch, "images")).mkdir()
        rows = []
        for row in (weeds() / "labels_present.csv").read_text().splitlines()[1:]:
            name, label, _ = row.split(",")
            for prefix in ("", *range(1, copies)):
                (images / f"{prefix}{name}").symlink_to(weeds() / "images" / name)
                rows.append(f"{prefix}{name},{label}")
        Path(scratch, "labels.csv").write_text("\n".join(rows))
        command = [sys.executable, "-m", "oxteam", "train", images, "--labels", Path(scratch, "labels.csv")]
        command += ["--val", few_to_validate(scratch), "--model", model, "--no-pretrained", "--image-size", str(size)]
        command += ["--processes", "2", "--device", "cpu", "--out", Path(scratch, "run"), *flags]
        peak = 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                for trainer in trainers(process):
                    with suppress(OSError, TypeError):  # it has just ended
                        status = Path(f"/proc/{trainer.pid}/status").read_text()
                        peak = max(peak, int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024)
                time.sleep(0.2)
        if process.returncode:
            sys.exit(process.returncode)
    return f"| {model}, {size} px, {len(rows):,} images, `{' '.join(flags)}` | {peak / 1e6:,.0f} MB |"


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| run | peak a worker |\n|---|---|")
    print(peak_megabytes("resnet18", 96, 1, "--batch-size", "128", "--max-steps", "6"), flush=True)
    print(peak_megabytes("resnet18", 224, 1, "--max-steps", "4"), flush=True)
    # A small network, so that whole epochs are quick. The 4,400 images are 54 MB and the 17,600 are 216 MB.
    for copies in (2, 8):
        print(peak_megabytes("test_resnet", 64, copies, "--epochs", "1", "--cache-mb", "10"), flush=True)


if __name__ == "__main__":
    main()
