"""What the leader of a job and its trainers say to each other."""

import io
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from oxteam.train.batches import Slice
from oxteam.train.sizing import Footprint

Packed = NDArray[np.uint8]

HEARTBEAT_SECONDS = 1.0


def pack(value: object) -> Packed:
    """Copy anything that holds tensors or users' code for sending. Only members of the team ever unpack it."""
    file = io.BytesIO()
    torch.save(value, file, pickle_module=cloudpickle, pickle_protocol=5)
    return np.frombuffer(file.getbuffer(), dtype=np.uint8)


def unpack(packed: Packed) -> Any:
    return torch.load(io.BytesIO(packed.data), map_location="cpu", weights_only=False)


# From the leader


@dataclass(frozen=True)
class Setup:
    """Answered with `Ready`."""

    job: Packed
    name: str
    slot: int  # which of its machine's workers this is
    device: str | None


@dataclass(frozen=True)
class UseThreads:
    threads: int


@dataclass(frozen=True)
class Weigh:
    """Find what a slice like this one needs, without computing all of it. Answered with `Weighed`."""

    dataset: str
    piece: Slice


@dataclass(frozen=True)
class Time:
    """Answered with the seconds that this slice takes, as `Timed`."""

    dataset: str
    piece: Slice


@dataclass(frozen=True)
class Compute:
    """Hold the gradients of `slices`, and sum them with the roster's. Answered with `Computed`.

    A step that loses a worker is asked for again as a new round. Slices that are already done are not redone.
    """

    round: int
    slices: list[Slice]
    batch_size: int
    roster: dict[str, str]  # name to address, in the order of summing
    likely_next: tuple[int, ...]  # rows worth decoding ahead


@dataclass(frozen=True)
class Commit:
    """The step stands: apply the summed gradient."""

    scale: float
    used: NDArray[np.bool_]  # for each parameter, whether any slice gave it a gradient
    buffers: Packed | None
    hyperparameters: Packed | None


@dataclass(frozen=True)
class Infer:
    """Run a slice in evaluation mode. Answered with `Inferred`."""

    ticket: int
    dataset: str
    piece: Slice
    keep_outputs: bool


@dataclass(frozen=True)
class Fetch:
    """Answered with `State`."""


@dataclass(frozen=True)
class State:
    """Weights and optimizer state after the last commit. A trainer that is sent it adopts it."""

    state: Packed


# From trainers


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Ready:
    device: str
    gpus: int


@dataclass(frozen=True)
class Weighed:
    footprint: Footprint
    free_memory: int


@dataclass(frozen=True)
class Timed:
    seconds: float


@dataclass(frozen=True)
class SliceResult:
    index: int
    samples: int
    loss_sum: float
    weight: float
    seconds: float
    buffers: Packed | None = None  # how the slice changed the model's buffers
    outputs: Packed | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Computed:
    """The trainer holds the whole summed gradient, and waits for the commit."""

    round: int
    slices: list[SliceResult]
    used: NDArray[np.bool_]
    overhead: float
    sent_too_soon: bool  # a gradient grew after it was sent, so the sum must be made again


@dataclass(frozen=True)
class Inferred:
    ticket: int
    result: SliceResult


@dataclass(frozen=True)
class Unreachable:
    peer: str


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Failed:
    text: str
    traceback: str
    out_of_memory: bool
