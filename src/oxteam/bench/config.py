"""What to measure. It needs no torch."""

from dataclasses import dataclass
from enum import StrEnum

FRAMEWORKS = ("torch", "jax")
WORKLOADS = ("graph", "plain", "cnn")
TITLES = {"graph": "graph network", "plain": "graph network, plain", "cnn": "ResNet-18"}
UNITS = {"graph": "graphs", "plain": "graphs", "cnn": "images"}


@dataclass(frozen=True)
class Size:
    """A step takes one graph, or one batch of images."""

    nodes: int
    edges: int
    images: int
    pixels: int


class SizeName(StrEnum):
    small = "small"
    medium = "medium"
    paper = "paper"


SIZES = {
    SizeName.small: Size(1000, 5000, 8, 64),
    SizeName.medium: Size(10_000, 50_000, 32, 112),
    SizeName.paper: Size(58_112, 417_664, 64, 224),
}


@dataclass(frozen=True)
class BenchConfig:
    size: Size = SIZES[SizeName.medium]
    frameworks: tuple[str, ...] = ("torch",)
    workloads: tuple[str, ...] = WORKLOADS
    seconds: float = 5.0  # of timed steps, for each workload
