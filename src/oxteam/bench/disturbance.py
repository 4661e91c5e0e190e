"""Telling when a measurement cannot be trusted, and taking it again."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

_TRIES = 3
_SHORTEST_SECONDS = 0.5  # the system counts processor time in coarse ticks
_TOLERATED = 0.15  # of the cores that the measurement wants, that other programs may take
_MOST_SPREAD = 1.6  # of the steps' 90th percentile over their 10th
_LEAST_STEPS = 10
_MOST_UTILISATION = 1.05


def undisturbed(
    measure: Callable[[], T],
    threads: int,
    say: Callable[[str], None],
    check: Callable[[T], str | None] = lambda _: None,
) -> tuple[T, str | None]:
    """The first sound result; or else the last, and why it is in doubt. `check` finds fault with a result itself."""
    for tries_left in reversed(range(_TRIES)):
        started, before = perf_counter(), _others_seconds()
        result = measure()
        seconds = perf_counter() - started
        others = (_others_seconds() - before) / seconds
        is_crowded = seconds > _SHORTEST_SECONDS and others + threads - (psutil.cpu_count() or 1) > _TOLERATED * threads
        if not (doubt := f"other programs kept {others:.1f} cores busy" if is_crowded else check(result)):
            break
        if tries_left:
            say(f"again, as {doubt}")
    return result, doubt


def uneven(workload: Mapping[str, Any]) -> str | None:
    times = workload["step_seconds"]
    if times["steps"] >= _LEAST_STEPS and (spread := times["p90"] / times["p10"]) > _MOST_SPREAD:
        return f"slow steps took {spread:.1f} times as long as fast ones"
    return None


def impossible(utilisation: float) -> str | None:
    if utilisation > _MOST_UTILISATION:
        return f"it seems to reach {utilisation:.0%} of the peak, so the peak or the count of its arithmetic is wrong"
    return None


def _others_seconds() -> float:
    """Processor time of all but this process, with what a virtual machine's host has taken."""
    every, own = psutil.cpu_times()._asdict(), psutil.Process().cpu_times()
    busy = sum(every.get(kind, 0.0) for kind in ("user", "nice", "system", "steal"))
    return float(busy - own.user - own.system)
