"""oxteam.ops beside its peers. Contenders take turns, and each time is a median. Run nothing else.

Under glibc the process keeps the memory that it frees, so that no contender pays for fresh pages: those that make
several temporaries would lose most.
"""

import argparse
import os
import sys
from statistics import median
from time import perf_counter

from oxteam.team.system import malloc

if not malloc.ENVIRONMENT.items() <= os.environ.items():
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | malloc.ENVIRONMENT)

import cv2
import kornia
import numpy as np
import torch
from torchvision.transforms.v2 import functional as v2

from oxteam import ops

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHAPES = (3, 512, 512), (32, 3, 224, 224)
TURNS, SECONDS_A_TURN = 15, 0.02


def fused(shape, device):
    """uint8 (N)HWC to contiguous, normalised float32 (N)CHW."""
    images = torch.randint(256, shape, dtype=torch.uint8, device=device).movedim(-3, -1).contiguous()
    mean, std = torch.tensor(MEAN, device=device), torch.tensor(STD, device=device)
    scale, shift = (1 / (255 * std)).view(3, 1, 1), (-mean / std).view(3, 1, 1)
    compiled = torch.compile(lambda x: (x.movedim(-1, -3) * scale + shift).contiguous(), dynamic=False)

    def planes():
        return images.movedim(-1, -3).contiguous()

    contenders = {
        "oxteam": lambda: ops.to_normalized(images, MEAN, STD),
        "torchvision v2": lambda: v2.normalize(v2.to_dtype(planes(), scale=True), MEAN, STD, inplace=True),
        "kornia": lambda: kornia.enhance.normalize(planes().view(-1, *shape[-3:]) / 255, mean, std).view(shape),
        "torch.compile": lambda: compiled(images),
    }
    if device == "cpu":
        arrays = list(images.view(-1, *images.shape[-3:]).numpy())
        settings = cv2.dnn.Image2BlobParams([1 / (255 * s) for s in STD], mean=[255 * m for m in MEAN])

        def by_planes():
            out = np.empty((len(arrays), *shape[-3:]), np.float32)
            for image, filled in zip(arrays, out, strict=True):
                for plane, into, m, s in zip(cv2.split(image), filled, MEAN, STD, strict=True):
                    cv2.addWeighted(plane, 1 / (255 * s), plane, 0, -m / s, into, cv2.CV_32F)
            return out.reshape(shape)

        contenders["OpenCV blob"] = lambda: cv2.dnn.blobFromImagesWithParams(arrays, settings).reshape(shape)
        contenders["OpenCV, by hand"] = by_planes
    return contenders, images.float


def normalisers(device):
    mean, std = torch.tensor(MEAN, device=device), torch.tensor(STD, device=device)
    return {
        "oxteam": lambda x: ops.normalize(x, MEAN, STD),
        "torchvision v2": lambda x: v2.normalize(x, MEAN, STD),
        "kornia": lambda x: kornia.enhance.normalize(x.view(-1, *x.shape[-3:]), mean, std).view(x.shape),
        "torch.compile": torch.compile(lambda x: (x - mean.view(3, 1, 1)) / std.view(3, 1, 1), dynamic=False),
    }


def forward(shape, device):
    x = torch.rand(shape, device=device)
    contenders = {name: lambda each=each: each(x) for name, each in normalisers(device).items()}

    def by_planes():
        out = np.empty(shape, np.float32)
        for at, (plane, into) in enumerate(zip(*(a.reshape(-1, *shape[-2:]) for a in (x.numpy(), out)), strict=True)):
            cv2.addWeighted(plane, 1 / STD[at % 3], plane, 0, -MEAN[at % 3] / STD[at % 3], into)
        return out

    return contenders | ({"OpenCV, by hand": by_planes} if device == "cpu" else {}), x.clone


def backward(shape, device):
    x, gradient = torch.rand(shape, device=device, requires_grad=True), torch.rand(shape, device=device)
    outputs = {name: each(x) for name, each in normalisers(device).items()}
    return {
        name: lambda y=y: torch.autograd.grad(y, x, gradient, retain_graph=True)[0] for name, y in outputs.items()
    }, gradient.clone


def race(contenders, device):
    """Microseconds a call."""

    def seconds(work, calls):
        work()  # untimed: it refills the caches, and waits out another library's spinning threads
        settle()
        started = perf_counter()
        for _ in range(calls):
            work()
        settle()
        return (perf_counter() - started) / calls

    settle = torch.get_device_module(device).synchronize
    calls = {name: max(2, int(SECONDS_A_TURN / seconds(work, 3))) for name, work in contenders.items()}
    turns = [{name: seconds(work, calls[name]) for name, work in contenders.items()} for _ in range(TURNS)]
    return {name: 1e6 * median(turn[name] for turn in turns) for name in contenders}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    columns = ["oxteam", "torchvision v2", "kornia", "torch.compile"]
    columns += ["OpenCV blob", "OpenCV, by hand"] * (device == "cpu") + ["bare copy"]
    print(f"| µs | shape | threads | {' | '.join(columns)} | fastest peer / oxteam |\n{'|---' * (len(columns) + 4)}|")
    for task in (fused, forward, backward):
        for shape in SHAPES:
            for threads in (1, 2) if device == "cpu" else (1,):
                torch.set_num_threads(threads)
                cv2.setNumThreads(threads)
                torch.compiler.reset()
                contenders, copy = task(shape, device)
                for name, work in contenders.items():
                    result = torch.as_tensor(work())
                    torch.testing.assert_close(result, contenders["oxteam"](), check_stride=True, msg=name)
                times = race(contenders | {"bare copy": copy}, device)
                lead = min(times[name] for name in contenders if name != "oxteam") / times["oxteam"]
                cells = " | ".join(f"{times[name]:,.0f}" if name in times else "" for name in columns)
                print(f"| {task.__name__} | {shape} | {threads} | {cells} | {lead:.2f} |", flush=True)


if __name__ == "__main__":
    main()
