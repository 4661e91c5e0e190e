"""Numba kernels on the rows of matrices, for graph networks. They check nothing: their callers do.

Each is an operator of torch's, so that profilers see it. A matrix may have gaps between its rows, but not within them.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray

from oxteam.ops import threads
from oxteam.ops.cpu_kernels import TYPES, compile_kernel
from oxteam.ops.vectors import LINE, fetch, pointer

_GRAIN = 32_768  # numbers; fewer do not repay waking a thread
_AHEAD = 6  # rows: the processor cannot guess where an index leads
_SCANNED = 1024  # indices that a thread sifts at once
_NEIGHBOURS = 3  # 2**3 adjacent rows of a sum belong to one thread, so that threads seldom share a cache line


def scatter_add(sums: torch.Tensor, values: torch.Tensor, index: torch.Tensor) -> None:
    """`sums[index[i]] += values[i]`, in the order of `i` however many threads there are."""
    owners = max(1, min(torch.get_num_threads(), values.numel() // _GRAIN))
    run(_compiled("scatter", values.dtype), owners, 1, *values.shape, owners, index.data_ptr(), *where(sums, values))


def gather_add(
    out: torch.Tensor, ends: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor, gating: list[torch.Tensor]
) -> None:
    """Add to each row of `out` its source's left half of `ends` and its target's right half; then ReLU.

    `gating` may be a scale for each row, one row to add times that scale, and a gate: in place of ReLU, the result is
    then kept where the gate is positive.
    """
    rows, width = out.shape
    task = width, sources.data_ptr(), targets.data_ptr(), *where(out, ends, *gating)
    run(_compiled("gated gather" if gating else "gather", out.dtype), rows, _GRAIN // width, *task)


def gate_add(gradient: torch.Tensor, gate: torch.Tensor, total: torch.Tensor) -> None:
    """Zero `gradient` where `gate` is not positive, and add it to `total`."""
    rows, width = gradient.shape
    run(_compiled("gate", gradient.dtype), rows, _GRAIN // width, width, *where(gradient, gate, total))


def where(*matrices: torch.Tensor) -> list[int]:
    """Each one's address, and the bytes from one of its rows to the next."""
    return [number for each in matrices for number in (each.data_ptr(), each.stride(0) * each.element_size())]


def run(kernel: Any, length: int, grain: int, *task: int) -> None:
    threads.spread(kernel.address, length, grain, (ctypes.c_int64 * len(task))(*task))


@cache
def _compiled(name: str, dtype: torch.dtype) -> Any:
    real: Any = TYPES[dtype]
    size, gated = np.dtype(real).itemsize, name == "gated gather"

    def scatter(begin: int, end: int, task: Any) -> None:
        # Each thread reads the whole index, and adds only the rows whose sums it owns: no sort, and no atomics.
        rows, width, owners, index = task[0], task[1], task[2], carray(pointer(task[3]), task[0], np.int64)
        sums, sums_step, values, values_step = task[4], task[5], task[6], task[7]
        mine = np.empty(_SCANNED + 1, np.int64)
        for first in range(0, rows, _SCANNED):
            found = 0
            for row in range(first, min(rows, first + _SCANNED)):
                owner = ((index[row] >> _NEIGHBOURS) * 40503 & 0xFFFF) * owners >> 16  # Fibonacci hashing
                mine[found] = row
                found += (begin <= owner) & (owner < end)
            for at in range(found):
                soon = mine[min(at + _AHEAD, found - 1)]
                for offset in range(0, min(width * size, 8 * LINE), LINE):
                    fetch(sums + index[soon] * sums_step + offset)
                    fetch(values + soon * values_step + offset)
                total = carray(pointer(sums + index[mine[at]] * sums_step), width, real)
                value = carray(pointer(values + mine[at] * values_step), width, real)
                for i in range(width):
                    total[i] += value[i]

    def gather(begin: int, end: int, task: Any) -> None:
        width = task[0]
        sources, targets = carray(pointer(task[1]), end, np.int64), carray(pointer(task[2]), end, np.int64)
        left, right, step = task[5], task[5] + width * size, task[6]
        for row in range(begin, end):
            soon = min(row + _AHEAD, end - 1)
            for offset in range(0, width * size, LINE):
                fetch(left + sources[soon] * step + offset)
                fetch(right + targets[soon] * step + offset)
            out = carray(pointer(task[3] + row * task[4]), width, real)
            source = carray(pointer(left + sources[row] * step), width, real)
            target = carray(pointer(right + targets[row] * step), width, real)
            if gated:
                scale, term = carray(pointer(task[7]), end, real)[row], carray(pointer(task[9]), width, real)
                gate = carray(pointer(task[11] + row * task[12]), width, real)
                for i in range(width):
                    total = out[i] + scale * term[i] + source[i] + target[i]
                    out[i] = real(0) if gate[i] <= 0 else total
            else:
                for i in range(width):
                    total = out[i] + source[i] + target[i]
                    out[i] = real(0) if total < 0 else total  # so written, NaN passes

    def gate(begin: int, end: int, task: Any) -> None:
        width = task[0]
        for row in range(begin, end):
            gradient = carray(pointer(task[1] + row * task[2]), width, real)
            gate = carray(pointer(task[3] + row * task[4]), width, real)
            total = carray(pointer(task[5] + row * task[6]), width, real)
            for i in range(width):
                given = gradient[i]
                kept = real(0) if gate[i] <= 0 else given
                gradient[i] = kept
                total[i] += kept

    return compile_kernel({"scatter": scatter, "gate": gate}.get(name, gather))


_library = torch.library.Library("oxteam", "FRAGMENT")


def register(function: Callable[..., None], arguments: str) -> None:
    _library.define(f"{function.__name__}({arguments}) -> ()")
    _library.impl(function.__name__, function, "CPU")


register(scatter_add, "Tensor(a!) sums, Tensor values, Tensor index")
register(gate_add, "Tensor(a!) gradient, Tensor gate, Tensor(b!) total")
register(gather_add, "Tensor(a!) out, Tensor ends, Tensor sources, Tensor targets, Tensor[] gating")
