"""Timing a call, which must not return before its device has finished."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

Call = Callable[[], object]


def timed(call: Call, seconds: float, least: int = 1) -> list[float]:
    """The time of each of as many calls as fill `seconds`."""
    times: list[float] = []
    until = perf_counter() + seconds
    while len(times) < least or perf_counter() < until:
        started = perf_counter()
        call()
        times.append(perf_counter() - started)
    return times


def percentiles(times: Sequence[float]) -> dict[str, float]:
    figures = np.percentile(times, (0, 10, 50, 90, 100)).tolist()
    return dict(zip(("min", "p10", "median", "p90", "max"), figures, strict=True)) | {"steps": len(times)}
