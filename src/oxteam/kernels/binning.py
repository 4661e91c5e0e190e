"""Computes a tile of `bins=`. Cells go a slab at a time through one small buffer, and are tallied in their order."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels.call import Call, Engine, StopFlag
from oxteam.kernels.cpu.engine import CpuEngine
from oxteam.kernels.cpu.tally import tally
from oxteam.team.system.processes import result_of

_SLAB_BYTES = 2**20  # which stays in a core's cache
_GPU_SLAB_BYTES = 2**24


def compute(
    engine: Engine, call: Call, arrays: Sequence[NDArray[Any]], rows: range, out: NDArray[Any], stop: StopFlag
) -> float:
    """As `engine.compute`, for a call of any kind."""
    if not (summary := call.summary) or not summary.bins:
        return engine.compute(call, arrays, rows, out, stop)
    threads, cells, started = 1, call.cell_by_cell, perf_counter()
    if isinstance(engine, CpuEngine) and len(rows) >= engine.threads:
        threads, engine = engine.threads, CpuEngine(1)
    slab = (_SLAB_BYTES if isinstance(engine, CpuEngine) else _GPU_SLAB_BYTES) // cells.new_output(1).nbytes
    waiting = list(enumerate(rows))[::-1]

    def work() -> float:
        buffer, compiling = cells.new_output(min(slab, summary.part)), 0.0
        for at, row in iter(lambda: _popped(waiting), None):
            totals, places = np.zeros_like(out[at]), summary.places(range(row, row + 1))
            for start in range(0, len(places), slab):
                some, began = places[start : start + slab], perf_counter()
                seconds = engine.compute(cells, arrays, some, buffer[: len(some)], stop)
                compiling += perf_counter() - began - seconds
                tally(buffer[: len(some)], totals)
            out[at] = totals
        return compiling

    if threads == 1:
        return -work() + perf_counter() - started
    with ThreadPoolExecutor(threads, "oxteam-bins") as pool:
        try:
            compiling = min(map(result_of, [pool.submit(work) for _ in range(threads)]))
        except KeyboardInterrupt:
            stop.set()
            raise
        finally:
            waiting.clear()
    return perf_counter() - started - compiling


def _popped(waiting: list[tuple[int, int]]) -> tuple[int, int] | None:
    try:
        return waiting.pop()
    except IndexError:
        return None
