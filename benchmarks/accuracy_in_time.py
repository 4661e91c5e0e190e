"""The accuracy that three ways of training reach in the same time, one after another. Run nothing else meanwhile.

python benchmarks/accuracy_in_time.py IMAGES TABLES --out DIR [--minutes 10] [--only oxteam resnet18 plain]

TABLES is a folder with train.csv, val.csv and test.csv, each of file names and class numbers under a header.
`resnet18` is oxteam's recipe without --time, for as many epochs as fit. `plain` is a careful fine-tuning loop of
DINOv2 with transformers. Results are kept in DIR, and the table and accuracy.svg show all that are there.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARTS = ("train", "val", "test")
TITLES = {"oxteam": "oxteam --time", "plain": "a plain loop, DINOv2", "resnet18": "oxteam --model resnet18"}


def train(given, out, *flags):
    """Returns result.json, and the seconds of the whole command. Nothing is cached but the pretrained weights."""
    train, val, test = (given.tables / f"{part}.csv" for part in PARTS)
    command = ["train", given.images, "--labels", train, "--val", val, "--test", test, "--out", out, "--overwrite"]
    with tempfile.TemporaryDirectory() as home:
        started, env = time.monotonic(), os.environ | {"OXTEAM_HOME": home}
        subprocess.run([sys.executable, "-m", "oxteam", *command, *flags], check=True, stdout=sys.stderr, env=env)
        return json.loads((out / "result.json").read_text()), time.monotonic() - started


def timed(given):
    result, seconds = train(given, given.out / "oxteam", "--time", f"{given.minutes}m")
    curve = [(entry["seconds"], entry["val_accuracy"]) for entry in result["timeline"]]
    return {"seconds": seconds, "curve": curve, "val": result["val"]["accuracy"], "test": result["test"]["accuracy"]}


def resnet18(given):
    """One epoch is tried first, off the clock, to learn how many fit."""
    out = given.out / "resnet18"

    def ends_of_steps():
        return [json.loads(line)["time"] for line in (out / "steps.jsonl").read_text().splitlines()]

    result, seconds = train(given, out, "--model", "resnet18", "--epochs", "1")
    ends = ends_of_steps()
    an_epoch = result["seconds"] - ends[0] + (ends[-1] - ends[0]) / (len(ends) - 1)
    epochs = 1 + int((60 * given.minutes - seconds) / an_epoch)
    result, seconds = train(given, out, "--model", "resnet18", "--epochs", str(epochs))
    ends = ends_of_steps()  # counted from the start of training, which is some seconds in this recipe's favour
    curve = [(ends[entry["step"] - 1], entry["val_accuracy"]) for entry in result["history"]]
    return {"seconds": seconds, "curve": curve, "val": result["val"]["accuracy"], "test": result["test"]["accuracy"]}


def plain(given):
    """All layers, turns and mirror images, bf16 where the processor has it, and a rate that ends with the time."""
    started = time.monotonic()
    import numpy as np
    import torch
    from PIL import Image
    from transformers import AutoModelForImageClassification

    from oxteam.train.core.precision import native

    def read(part):
        with (given.tables / f"{part}.csv").open(newline="") as file:
            _, *rows = csv.reader(file)
        pixels = [np.array(Image.open(given.images / row[0]).resize((224, 224), Image.BILINEAR)) for row in rows]
        return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2), torch.tensor([int(row[1]) for row in rows])

    torch.manual_seed(0)
    data, in_16_bits = {part: read(part) for part in PARTS}, "bf16" in native(torch.device("cpu"))
    images, labels = data["train"]
    model = AutoModelForImageClassification.from_pretrained(
        "facebook/dinov2-small", num_labels=int(labels.max()) + 1, attn_implementation="eager" if in_16_bits else "sdpa"
    )
    groups = [
        {"params": model.dinov2.parameters(), "peak": 2e-5},
        {"params": model.classifier.parameters(), "peak": 1e-3},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    mean, std = (255 * torch.tensor(each)[:, None, None] for each in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))

    def logits(batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=in_16_bits):
            return model((batch - mean) / std).logits.float()

    @torch.no_grad()
    def accuracy(part, rows=slice(None)):
        answers = torch.cat([logits(batch).argmax(1) for batch in data[part][0][rows].split(16)])
        return float((answers == data[part][1][rows]).float().mean())

    watched, before = torch.randperm(len(data["val"][1]))[:160], time.monotonic()
    curve = [(time.monotonic() - started, accuracy("val", watched))]
    scoring = (time.monotonic() - before) / len(watched) * (len(data["val"][1]) + len(data["test"][1]))
    begun, end = time.monotonic(), started + 60 * given.minutes - scoring
    while time.monotonic() < end:
        for rows in torch.randperm(len(labels)).split(16):
            if (done := (time.monotonic() - begun) / (end - begun)) >= 1:
                break
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min(done / 0.1, (1 - done) / 0.9)
            draws = zip(images[rows], torch.randint(8, (len(rows),)).tolist(), strict=True)
            batch = torch.stack([(each.flip(2) if draw % 2 else each).rot90(draw // 2, (1, 2)) for each, draw in draws])
            torch.nn.functional.cross_entropy(logits(batch), labels[rows], label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        else:
            curve.append((time.monotonic() - started, accuracy("val", watched)))
    figures = {part: accuracy(part) for part in ("val", "test")}
    return {"seconds": time.monotonic() - started, "curve": curve, **figures}


CONTENDERS = {"oxteam": timed, "plain": plain, "resnet18": resnet18}


def show(out):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    print("| | validation accuracy | test accuracy | whole command, minutes |\n|---|---|---|---|")
    for name in (name for name in CONTENDERS if (out / f"{name}.json").exists()):
        each = json.loads((out / f"{name}.json").read_text())
        print(f"| {TITLES[name]} | {each['val']:.3f} | {each['test']:.3f} | {each['seconds'] / 60:.1f} |")
        seconds, accuracies = zip(*each["curve"], strict=True)
        (line,) = axes.plot([each / 60 for each in seconds], accuracies, ".-", label=TITLES[name])
        axes.plot(each["seconds"] / 60, each["test"], "*", color=line.get_color(), markersize=11)
    axes.set(xlabel="minutes", ylabel="validation accuracy (star: test)", xlim=(0, None), ylim=(0.4, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(out / "accuracy.svg", metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=[*CONTENDERS])
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.only:
        (given.out / f"{name}.json").write_text(json.dumps(CONTENDERS[name](given)))
    show(given.out)


if __name__ == "__main__":
    main()
