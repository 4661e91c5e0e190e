"""Measuring with torch."""

import torch
from torch.utils import _pytree as pytree

from oxteam.bench import workloads
from oxteam.bench.backend import Step
from oxteam.bench.config import Size, Subject
from oxteam.bench.operators import Profile
from oxteam.bench.timing import Call


class TorchBackend:
    framework = "torch"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        has_bfloat16 = device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_bf16_supported(False))
        self.half = "bfloat16" if has_bfloat16 else "float16"
        if device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions would be held to the wrong peak

    def runs(self, workload: Subject) -> bool:
        return True

    def product(self, side: int, half: bool) -> Call:
        dtype = getattr(torch, self.half) if half else torch.float32
        a, b, out = torch.randn(3, side, side, device=self._device).to(dtype)
        return self._awaited(lambda: torch.mm(a, b, out=out))

    def addition(self, length: int) -> Call:
        a, b = torch.ones(2, length, device=self._device)
        return self._awaited(lambda: a.add_(b))

    def step(self, workload: Subject, size: Size, half: bool) -> Step:
        work = workloads.make(workload, size)
        model, sample = (
            work.model.to(self._device),
            pytree.tree_map_only(torch.Tensor, lambda part: part.to(self._device), work.sample),
        )
        optimizer = work.optimizer()

        def run() -> None:
            with torch.autocast(self._device.type, getattr(torch, self.half), enabled=half):
                loss = work.step(model, sample)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return Step(whole := self._awaited(run), Profile(whole, self._device))

    def _awaited(self, call: Call) -> Call:
        def call_and_wait() -> None:
            call()
            torch.accelerator.synchronize(self._device)

        return call if self._device.type == "cpu" else call_and_wait
