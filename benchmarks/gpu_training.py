"""Training on one NVIDIA GPU, beside a tuned plain loop. Contenders take turns; run nothing else meanwhile.

The plain loop has autocast, channels last, a fused optimizer, cuDNN's autotuner, and a DataLoader with pinned memory.
It reads nothing back from the GPU. Both read the same JPEG files, turn and mirror them, and normalise them on the GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import oxteam

CLASSES, FILES, SIDE = 8, 2048, 256


def make_photographs(folder):
    """Smooth noise, which compresses about as photographs of plants do."""
    random = np.random.default_rng(0)
    for number in range(FILES):
        (file := Path(folder, f"class-{number % CLASSES}", f"{number}.jpg")).parent.mkdir(exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (64, 64, 3), dtype=np.uint8))
        coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(file, quality=85)


class Photographs(Dataset):
    """One long epoch over the files, so that no contender pays for starting another."""

    def __init__(self, folder, size):
        self.files, self.size = sorted(Path(folder).glob("*/*.jpg")), size

    def __len__(self):
        return 1_000_000

    def __getitem__(self, row):
        file = self.files[row % len(self.files)]
        image = Image.open(file).resize((self.size, self.size), Image.Resampling.BILINEAR)
        if turn := int(torch.randint(8, ())):
            image = image.transpose(Image.Transpose(turn - 1))
        return torch.from_numpy(np.array(image)), int(file.parent.name.removeprefix("class-"))


class Network(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.network = timm.create_model(name, num_classes=CLASSES).to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.network((images.permute(0, 3, 1, 2) - 127.5).mul_(1 / 64))


class Stopwatch:
    """Called after each step. Gives the mean speed over `seconds`, after the first steps and a time to settle."""

    def __init__(self, args, wait=lambda: None):
        self._args, self._wait, self._steps, self._first, self._start = args, wait, 0, None, None
        self.speed = None

    def __call__(self):
        self._steps += 1
        if self._steps == 3:
            self._first = perf_counter()
        elif self._first and not self._start and perf_counter() - self._first > self._args.settle:
            self._wait()
            self._start = perf_counter(), self._steps
        elif self._start and perf_counter() - self._start[0] > self._args.seconds:
            self._wait()
            self.speed = (self._steps - self._start[1]) * self._args.batch / (perf_counter() - self._start[0])
        return self.speed


def plain_loop(args, folder):
    model = Network(args.model).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    data = Photographs(folder, args.size)
    watch = Stopwatch(argparse.Namespace(**vars(args) | {"settle": 1}), torch.cuda.synchronize)
    for images, labels in DataLoader(data, args.batch, shuffle=True, num_workers=args.workers, pin_memory=True):
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(images.cuda(non_blocking=True)), labels.cuda(non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if watch():
            return watch.speed


def fit(args, folder):
    model, watch = Network(args.model), Stopwatch(args)
    oxteam.fit(
        model,
        Photographs(folder, args.size),
        loss=F.cross_entropy,
        optimizer=torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        batch_size=args.batch,
        precision="bf16",
        callbacks=[lambda run: watch() and run.stop()],
        progress=False,
    )
    return watch.speed


def train_command(args, folder):
    """The median step of the later half of a run, which leaves validation and checkpoints out."""
    with tempfile.TemporaryDirectory() as run:
        recipe = ["--model", args.model, "--no-pretrained", "--image-size", args.size, "--batch-size", args.batch]
        command = ["train", folder, *recipe, "--precision", "bf16", "--epochs", 14, "--device", "cuda", "--out", run]
        subprocess.run([sys.executable, "-m", "oxteam", *map(str, command)], check=True, stdout=subprocess.DEVNULL)
        lines = [json.loads(line) for line in Path(run, "steps.jsonl").read_text().splitlines()]
    later = lines[len(lines) // 2 :]
    pairs = zip(later, islice(later, 1, None), strict=False)
    return args.batch / median(after["time"] - before["time"] for before, after in pairs)


CONTENDERS = {"plain": plain_loop, "fit": fit, "train": train_command}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=["plain", "fit"], help=", ".join(CONTENDERS))
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batches", type=int, nargs="+", default=[256, 64])
    parser.add_argument("--workers", type=int, default=12, help="of the plain loop's DataLoader")
    parser.add_argument("--settle", type=float, default=14, help="seconds that `fit` has to start its loaders")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {args.model} at {args.size} px")
    with tempfile.TemporaryDirectory() as folder:
        make_photographs(folder)
        for batch in args.batches:
            args.batch, speeds = batch, {name: [] for name in args.contenders}
            for _ in range(args.rounds):
                for name, each in speeds.items():
                    each.append(CONTENDERS[name](args, folder))
                    print(f"batch {args.batch}: {name} {each[-1]:,.0f}", file=sys.stderr)
            first = median(speeds[args.contenders[0]])
            for name, each in speeds.items():
                spread = f"{min(each):,.0f} to {max(each):,.0f}"
                print(f"batch {args.batch}: {name} {median(each):,.0f} images/s ({spread}), {median(each) / first:.2f}")


if __name__ == "__main__":
    main()
