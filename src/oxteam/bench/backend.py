"""One framework on one device, as the measurements see it."""

from dataclasses import dataclass
from typing import Protocol

from oxteam.bench.config import Size, Subject
from oxteam.bench.operators import Profile
from oxteam.bench.timing import Call


@dataclass(frozen=True)
class Step:
    """A training step. Under torch it is profiled; under JAX its FLOPs and memory are known from compiling it."""

    run: Call
    profile: Profile | None = None
    flops: int = 0
    peak_memory: int | None = None


class Backend(Protocol):
    framework: str
    half: str  # the name of its 16-bit type

    def runs(self, workload: Subject) -> bool: ...

    def product(self, side: int, half: bool) -> Call:
        """Multiplies two square matrices."""

    def addition(self, length: int) -> Call:
        """Adds one float32 vector to another, in place."""

    def step(self, workload: Subject, size: Size, half: bool) -> Step: ...
