"""Adds cells to their bins, several times as fast as `np.bincount`, and exactly for whole weights."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numpy.typing import NDArray

from oxteam import jit
from oxteam.kernels.cpu.builder import Builder, Operand, literal
from oxteam.kernels.cpu.compiled import generator_digest
from oxteam.kernels.cpu.memory import element_of
from oxteam.kernels.faults import KernelOverflowError

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


def tally(cells: NDArray[Any], totals: NDArray[Any]) -> None:
    """A cell is a bin, or a bin and a weight. Totals are int64, or float64 if the weights are floats."""
    _, run = _compiled(element_of(cells.dtype.name), cells.ndim > 1)
    if run(cells.ctypes.data, len(cells), totals.ctypes.data, len(totals)):
        raise KernelOverflowError("A bin's total does not fit in 64 bits. Return floats as weights.")


@cache
def _compiled(element: str, is_weighted: bool) -> tuple[jit.Function, Callable[..., int]]:
    key = "tally", element, is_weighted, generator_digest()
    function = jit.load("tally", key, partial(_text, element, is_weighted))  # which owns the code's memory
    return function, _SIGNATURE(function.address)


def _text(element: str, is_weighted: bool) -> str:
    b, is_float = Builder(), element in ("float", "double")
    cells, totals = Operand("%cells", "ptr"), Operand("%totals", "ptr")
    count, bins, overflowed = Operand("%count", "i64"), Operand("%bins", "i64"), b.label()
    last = b.op("sub", bins, 1)
    with b.counted(literal(0, "i64"), count, 1) as at:
        cell = b.place(cells, element, b.op("mul", at, 1 + is_weighted))
        # The kernel has checked the bin. This only keeps a faulty GPU from overwriting memory.
        number = b.intrinsic("umin", b.cast("fptosi" if is_float else "zext", b.load(cell), "i64"), last)
        total = b.place(totals, "double" if is_float else "i64", number)
        weight = b.load(b.place(cell, element, 1)) if is_weighted else literal(1, "i64")
        if is_float:
            b.store(total, b.op("fadd", b.load(total), b.cast("fpext", weight, "double")))
        elif is_weighted:
            both = b.call("llvm.sadd.with.overflow.i64", "{i64, i1}", 0, b.load(total), weight)
            b.jump_if(b.new("i1", 0, f"extractvalue {both}, 1"), overflowed, rarely=True)
            b.store(total, b.new("i64", 0, f"extractvalue {both}, 0"))
        else:
            b.store(total, b.op("add", b.load(total), weight))
    b.line("ret i32 0")
    b.line(f"{overflowed}:")
    b.line("ret i32 1")
    return b.text(f"i32 @tally({cells}, {count}, {totals}, {bins}) nounwind")
