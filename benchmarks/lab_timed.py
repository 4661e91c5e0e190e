"""`oxteam train --time` on the two unequal machines of `lab.py`, beside each alone. Needs root; run nothing else.

Each command is ended once it has shown its speed. Alone, a machine repeats the plan that the team made on a gigabit.
"""

import argparse
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import namespaces
from contenders import weeds
from lab import OXTEAM, Lab

BACKBONE, VALIDATED = "facebook/dinov2-small", 32


def run(lab, at, name, flags, steps=0):
    """Until it has planned, and taken `steps`. Returns its folder."""
    out, val = lab.scratch / name, lab.scratch / f"{name}.csv"
    val.write_text("\n".join((weeds() / "fold0" / "val.csv").read_text().splitlines()[: 1 + VALIDATED]))
    shutil.rmtree(lab.scratch / f"home{at}" / "cache" / "features", ignore_errors=True)
    data = [weeds() / "images", "--labels", weeds() / "fold0" / "train.csv", "--val", val]
    with lab.start(at, [*OXTEAM, "train", *data, *flags, "--out", out]) as process:
        while not (out / "plan.json").exists() or len(logged(out)) < steps:
            if (process.poll() is not None and not (out / "plan.json").exists()) or process.returncode:
                sys.exit(f"{name} ended too soon")
            time.sleep(1)
    return out


def logged(out):
    return (out / "steps.jsonl").read_text().splitlines() if (out / "steps.jsonl").exists() else []


def feature_speed(out):
    return json.loads((out / "plan.json").read_text())["images_per_second"]


def tuning_speed(out, warm_up):
    lines = [json.loads(line) for line in logged(out)][warm_up - 1 :]
    return sum(sum(line["samples"].values()) for line in lines[1:]) / (lines[-1]["time"] - lines[0]["time"])


def alone(lab, at, team_run, name):
    """Its speeds at features, and at tuning."""
    one = ["--processes", "1"]
    features = run(lab, at, f"{name}-features", [*one, "--time", "70s", "--tune", "head", "--image-size", "224"])
    return feature_speed(features), tuning_alone(lab, at, team_run, name, 3 if at else 7)


def tuning_alone(lab, at, team_run, name, steps):
    plan = shutil.copytree(team_run, lab.scratch / f"{name}-plan") / "plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"head_images": 18}))
    return tuning_speed(run(lab, at, name, ["--processes", "1", "--repeat", plan.parent], steps), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", default="30m")
    flags = ["--time", parser.parse_args().time]
    if reason := namespaces.unavailable():
        sys.exit(reason)
    from huggingface_hub import snapshot_download  # the lab has no route out, so the weights are fetched first

    snapshot_download(BACKBONE, allow_patterns=["*.json", "*.safetensors"])
    os.environ["HF_HUB_OFFLINE"] = "1"
    with Lab("1gbit") as lab, ThreadPoolExecutor() as both:
        gigabit = run(lab, 0, "gigabit", flags, steps=8)
        features, tuning = zip(*both.map(lambda at: alone(lab, at, gigabit, f"alone{at}"), (0, 1)), strict=True)
        print(f"alone: features {features[0]:.1f} and {features[1]:.1f}; tuning {tuning[0]:.1f} and {tuning[1]:.1f}")
        ours = feature_speed(gigabit), tuning_speed(gigabit, 3)
        print(f"1 Gbit/s: features {ours[0]:.1f}, {ours[0] / sum(features):.2f} of the sum")
        print(f"1 Gbit/s: tuning {ours[1]:.1f}, {ours[1] / sum(tuning):.2f} of the sum", flush=True)
        lab.limit("100mbit")
        slow = run(lab, 0, "slow-link", flags, steps=12)
        ours, fast = (feature_speed(slow), tuning_speed(slow, 3)), tuning_alone(lab, 0, slow, "fast", 10)
        print(f"100 Mbit/s: features {ours[0]:.1f}, {ours[0] / sum(features):.2f} of the sum")
        print(f"100 Mbit/s: tuning {ours[1]:.1f}, {ours[1] / fast:.2f} of the fast machine's {fast:.1f}")


if __name__ == "__main__":
    main()
