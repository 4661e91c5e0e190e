"""The networks that are timed, each with a sample that needs no data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from oxteam.bench.config import OwnModel, Size, Subject
from oxteam.graphs import costs, dataset
from oxteam.graphs.network import InteractionNetwork
from oxteam.graphs.synthetic import generate
from oxteam.train.core.serialization import unpack

LR = 5e-4  # the paper's, for Adam

# Peak bytes, as measured and rounded up, so that what cannot fit is left out before the system ends it.
_BYTES_A_KEPT_NUMBER = {"graph": 3, "plain": 16}  # the tuned network can recompute
_BYTES_A_PIXEL, _BYTES_OF_RESNET = 700, 200_000_000


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    sample: Any
    step: Callable[[nn.Module, Any], dict[str, Any]]

    def optimizer(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return torch.optim.Adam(trained, LR, fused=all(parameter.is_floating_point() for parameter in trained))


def samples(name: Subject, size: Size) -> int:
    """In a step."""
    if isinstance(name, OwnModel):
        return name.samples
    return size.images if name == "cnn" else 1


def memory_needed(name: Subject, size: Size) -> int:
    if isinstance(name, OwnModel):
        return len(name.packed)  # at the least
    if name == "cnn":
        return _BYTES_OF_RESNET + _BYTES_A_PIXEL * size.images * size.pixels**2
    return _BYTES_A_KEPT_NUMBER[name] * costs.kept_numbers(size.nodes, size.edges)


def make(name: Subject, size: Size) -> Workload:
    if isinstance(name, OwnModel):
        model, batch, step = unpack(name.packed)
        return Workload(model, batch, step)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if name != "cnn":
            return Workload(InteractionNetwork(tuned=name == "graph"), generate(size.nodes, size.edges), dataset.step)
        from torchvision.models import resnet18  # type: ignore[import-untyped]

        images = torch.randn(size.images, size.pixels, size.pixels, 3).permute(0, 3, 1, 2)
        model = resnet18().to(memory_format=torch.channels_last)
        return Workload(model, (images, torch.randint(1000, (size.images,))), _classify)


def _classify(model: nn.Module, sample: dataset.Sample) -> dict[str, Any]:
    return {"loss": F.cross_entropy(model(sample[0]), sample[1])}
