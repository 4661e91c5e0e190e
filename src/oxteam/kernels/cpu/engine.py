"""Runs a tile on this machine's cores."""

import os
import struct
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from time import perf_counter
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from oxteam import jit
from oxteam.kernels import faults
from oxteam.kernels.call import Call, StopFlag
from oxteam.kernels.cpu import plan
from oxteam.kernels.cpu.compiled import compiled
from oxteam.kernels.cpu.function import Header
from oxteam.kernels.cpu.plan import BlockLayout
from oxteam.kernels.faults import CellFault
from oxteam.kernels.ir import Program
from oxteam.team.system.processes import result_of

_CELLS_A_THREAD = 50_000  # without a loop, fewer cells finish before another thread wakes
_overflowed: WeakSet[Program] = WeakSet()


class CpuEngine:
    """Ints are tried at 32 bits, of which a vector holds twice as many, and at 64 if any overflows."""

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def compute(
        self, call: Call, arrays: Sequence[NDArray[Any]], rows: range, out: NDArray[Any], stop: StopFlag
    ) -> float:
        program, axes = call.program, len(call.shape)
        bits = 32 if call.starts_within_32_bits and program not in _overflowed else 64
        # Use the whole call's layout unless the tile is too thin, so that all tiles share one compilation.
        layout = plan.layout_for(program, call.shape, bits, jit.vector_bytes())
        if layout.column_axis == 0 and len(rows) < layout.columns:
            layout = plan.cell_by_cell(axes, bits)
        cells = len(rows) * call.row_cells
        threads = self.threads if program.loops else min(self.threads, 1 + cells // _CELLS_A_THREAD)
        tile = _CpuTile(call, arrays, rows, out, stop)
        try:
            return tile.run(layout, plan.boxes_of(layout, rows, call.shape, threads), threads)
        except CellFault as fault:
            if fault.reason == faults.OVERFLOW and bits == 32:
                _overflowed.add(program)
                return self.compute(call, arrays, rows, out, stop)
            # Rerun the faulting block cell by cell, to learn which cell failed and with what index.
            ends = (rows.stop, *call.shape[1:])
            block = [(start, min(start + layout.extent(axis), ends[axis])) for axis, start in enumerate(fault.cell)]
        exact = plan.cell_by_cell(axes, 64)
        tile.run(exact, np.array([block], np.int64), 1)
        # A false alarm: a vector's overflow test also fires near 2**63.
        return tile.run(exact, plan.boxes_of(exact, rows, call.shape, threads), threads)


class _CpuTile:
    def __init__(
        self, call: Call, arrays: Sequence[NDArray[Any]], rows: range, out: NDArray[Any], stop: StopFlag
    ) -> None:
        self._call, self._stop = call, stop
        strides = [stride // out.itemsize for stride in (*out.strides, 0, 0)[:3]]
        given = [struct.unpack("q", struct.pack("d", n))[0] if isinstance(n, float) else n for n in call.given]
        start = _address(out) - rows.start * out.strides[0]
        self._words = [_address(stop.word), start, *strides, *map(_address, arrays), *given]

    def run(self, layout: BlockLayout, boxes: NDArray[np.int64], threads: int) -> float:
        program = self._call.program
        function, started = compiled(program, layout), perf_counter()
        shared = np.array([0, len(boxes), _address(boxes), *self._words], np.int64)
        reports = np.zeros((min(threads, len(boxes)), 2 + len(program.cell)), np.int64)
        found: list[CellFault] = []

        def work(report: NDArray[np.int64]) -> None:
            if function.run(_address(shared), _address(report)):
                shared[Header.BOX_COUNT] = 0
                code, value, *cell = report.tolist()
                found.append(CellFault(code, tuple(cell), value))

        # A loop may never end, so this thread then stays in Python, where Ctrl-C can reach it.
        own = 0 if program.loops else 1
        others: list[Future[None]] = []
        try:
            others.extend(_pool().submit(work, report) for report in reports[own:])
            for report in reports[:own]:
                work(report)
            for other in others:
                result_of(other)
        except BaseException:
            self._stop.set()
            wait(others)
            raise
        self._stop.check()
        if found:
            raise min(found, key=lambda fault: fault.cell)
        return perf_counter() - started


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(4 * (os.cpu_count() or 1), "oxteam-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
