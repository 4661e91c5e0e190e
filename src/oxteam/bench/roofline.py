"""A device's roofline model, from its measured peak FLOPS and memory bandwidth."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from oxteam.bench.backend import Backend
from oxteam.bench.timing import timed

_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
_CALLS = 20  # matrices grow until one product takes this share of the time allowed
_CLEARLY_HIGHER = 1.1
_LONGEST_VECTOR = 1 << 26  # two of them far outgrow any cache


@dataclass(frozen=True)
class Roofline:
    peak_flops: float
    half_peak_flops: dict[str, float]  # by framework, as each emulates half precision differently
    bandwidth: float  # bytes a second

    @classmethod
    def measure(cls, backends: Sequence[Backend], seconds: float, memory: int) -> Self:
        """The best that any of `backends`, which share a device, gets from it."""
        length = min(_LONGEST_VECTOR, memory // 32)
        return cls(
            max(_peak(backend, False, seconds) for backend in backends),
            {backend.framework: _peak(backend, True, seconds) for backend in backends},
            max(3 * 4 * length / min(timed(backend.addition(length), seconds / 2, 2)) for backend in backends),
        )

    def has_risen(self, backends: Sequence[Backend], seconds: float) -> bool:
        """Whether the peak is now clearly higher: something may have slowed the device when it was measured."""
        return _peak(backends[0], False, seconds) > _CLEARLY_HIGHER * self.peak_flops

    def best_with(self, other: Self) -> Self:
        """A disturbance only ever lowers these."""
        halves = {name: max(peak, other.half_peak_flops[name]) for name, peak in self.half_peak_flops.items()}
        return type(self)(max(self.peak_flops, other.peak_flops), halves, max(self.bandwidth, other.bandwidth))

    def utilisation(self, workload: Mapping[str, Any]) -> float:
        return float(workload["flops"] / workload["step_seconds"]["median"] / self.peak_flops)

    def place(self, workload: Mapping[str, Any]) -> dict[str, float | None]:
        return {
            "utilisation": self.utilisation(workload),
            "roofline_seconds": self.limit(workload["operators"]) if workload["operators"] else None,
        }

    def limit(self, operators: Iterable[Mapping[str, Any]]) -> float:
        """The seconds that these would take if each ran at the roofline's limit."""
        return sum(max(op["operations"] / self.peak_flops, op["bytes"] / self.bandwidth) for op in operators)  # type: ignore[no-any-return]


def _peak(backend: Backend, half: bool, seconds: float) -> float:
    best = 0.0
    for side in _SIDES:
        fastest = min(timed(product := backend.product(side, half), 0, 2))
        if last := fastest > seconds / _CALLS or side == _SIDES[-1]:
            fastest = min(fastest, *timed(product, seconds))
        best = max(best, 2 * side**3 / fastest)
        if last:
            break
    return best
