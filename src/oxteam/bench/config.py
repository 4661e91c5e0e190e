"""What to measure. It needs no torch."""

from dataclasses import dataclass, field
from enum import StrEnum

FRAMEWORKS = ("torch", "jax")
WORKLOADS = ("graph", "plain", "cnn")
_TITLES = {"graph": "graph network", "plain": "graph network, plain", "cnn": "ResNet-18"}
_UNITS = {"graph": "graphs", "plain": "graphs", "cnn": "images"}


def title_of(workload: str) -> str:
    return _TITLES.get(workload, workload)


def unit_of(workload: str) -> str:
    return _UNITS.get(workload, "samples")


@dataclass(frozen=True)
class OwnModel:
    name: str  # FILE.py:FUNCTION, without the file's folder
    samples: int  # in its batch
    parameters: int
    packed: bytes = field(repr=False)  # the model, the batch and the step function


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
    own_models: tuple[OwnModel, ...] = ()

    @property
    def subjects(self) -> "list[Subject]":
        return [*self.workloads, *self.own_models]


Subject = str | OwnModel  # a built-in workload's name, or a user's model


def name_of(subject: Subject) -> str:
    return subject if isinstance(subject, str) else subject.name
