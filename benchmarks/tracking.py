"""`oxteam tracks` with its defaults: python benchmarks/tracking.py [pixel] [graphs] [--out DIR]. Run nothing else.

pixel    trained on each pixel event, and scored on the other
graphs   each of the five events of sector graphs, held out in turn
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, stdev

DATA = Path(os.environ["OXTEAM_DATA"], "trackml")


def tracks(*words):
    started = time.perf_counter()
    command = [sys.executable, "-m", "oxteam", "tracks", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout, time.perf_counter() - started


def trained_and_scored(training, scored, run):
    _, training_seconds = tracks("train", *training, "--out", run, "--overwrite")
    printed, scoring_seconds = tracks("score", run, *scored, "--out", run / "scores.csv", "--json")
    return json.loads(printed), training_seconds, scoring_seconds


def pixel(out):
    events = [DATA / "pixel" / f"event00002100{number}" for number in (0, 1)]
    for training, scored in events, events[::-1]:
        figures, *seconds = trained_and_scored([training], [scored], out / training.name)
        print(
            f"{training.name} to {scored.name}: {seconds[0]:.0f} s + {seconds[1]:.0f} s",
            json.dumps(figures),
            flush=True,
        )


def graphs(out):
    files, aucs = sorted((DATA / "graphs").glob("*.npz")), []
    for event in sorted({file.name.split("_")[0] for file in files}):
        held_out = [file for file in files if file.name.startswith(event)]
        figures, seconds, _ = trained_and_scored(
            [DATA / "graphs", *(f"--val={file}" for file in held_out)], held_out, out / event
        )
        aucs.append(figures["auc"])
        print(f"{event}: AUC {aucs[-1]:.4f}, tracks {figures['tracks']}, {seconds:.0f} s", flush=True)
    print(f"AUC: mean {mean(aucs):.4f}, standard deviation {stdev(aucs):.4f}, least {min(aucs):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["pixel", "graphs"])
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OXTEAM_HOME"] = str(Path(scratch, "home"))  # so that no team is used
        for part in given.parts:
            {"pixel": pixel, "graphs": graphs}[part](given.out or Path(scratch))
