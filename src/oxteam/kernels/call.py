"""A program with the scalar arguments and shapes of one call: all that a device needs except the arrays' data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from oxteam.errors import UserError
from oxteam.kernels import faults, ir
from oxteam.kernels.bounds import rows_read
from oxteam.kernels.faults import CellFault
from oxteam.kernels.ir import Program
from oxteam.kernels.spans import Spans
from oxteam.kernels.summary import Summary


@dataclass(frozen=True)
class Call:
    program: Program
    shape: tuple[int, ...]  # in cells
    numbers: tuple[bool | int | float, ...]
    array_shapes: tuple[tuple[int, ...], ...]
    summary: Summary | None = None  # with `reduce=` or `bins=`, whose parts are then the rows of `shape`

    @property
    def bins(self) -> int | None:
        return self.summary.bins if self.summary else None

    @property
    def cell_by_cell(self) -> "Call":
        """Of `bins=`: the call that gives each cell's bin, with the cells in one line."""
        assert self.summary
        return replace(self, shape=(self.summary.cells,), summary=None)

    @property
    def given(self) -> tuple[bool | int | float, ...]:
        return (*self.numbers, *(extent for shape in self.array_shapes for extent in shape))

    @property
    def row_cells(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def starts_within_32_bits(self) -> bool:
        extents = (*self.shape, *(extent for shape in self.array_shapes for extent in shape))
        extents += (self.summary.cells + self.summary.part,) if self.summary else ()
        ints = (number for number in self.numbers if isinstance(number, int))
        return not self.program.needs_wide_ints and max(extents) < ir.SMALL and all(ir.fits(n, 32) for n in ints)

    def new_output(self, rows: int) -> NDArray[Any]:
        if self.bins:
            return np.empty((rows, self.bins), np.float64 if self.program.dtype.startswith("float") else np.int64)
        return np.empty((rows, *self.shape[1:], *self.program.cell_shape), self.program.dtype)

    def rows_read(self, rows: range) -> list[Spans]:
        if self.summary and self.bins:
            return self.cell_by_cell.rows_read(self.summary.places(rows))
        return rows_read(self.program, tuple(n if type(n) is int else None for n in self.given), self.shape, rows)

    def error_of(self, fault: CellFault, int_bits: int = 64) -> UserError:
        location = self.program.locations[fault.location]
        if fault.reason == faults.FAILED_CHECK:
            error, message = location.error, location.message.format(fault.value)
        elif fault.reason == faults.OVERFLOW:
            error, message = "overflow", f"A whole number does not fit in {int_bits} bits."
        else:
            number, axis = location.array, fault.reason - faults.BAD_INDEX
            where = f"axis {axis} of {self.program.arrays[number].name}, whose shape is {self.array_shapes[number]}"
            error, message = "index", f"The index {fault.value} is out of range for {where}."
        cell = fault.cell
        if self.summary:  # a reduction's own cell stands for many of the user's
            cell = self.summary.cell_at(cell[0]) if len(cell) == 1 else ()
        where = f", at the cell {cell}" if cell else ""
        raised = faults.ERRORS[error](f"{location}\n{message} (In {self.program.name}{where}.)")
        vars(raised)["_cell"] = fault.cell
        return raised


class StopFlag:
    """Cancels a call. Compiled loops read `word` directly. Setting it also sets `follower`."""

    def __init__(self) -> None:
        self.word = np.zeros(1, np.int64)
        self.follower: StopFlag | None = None

    def set(self) -> None:
        self.word[0] = 1
        if self.follower:
            self.follower.set()

    def check(self) -> None:
        if self.word[0]:
            raise faults.Cancelled


class Engine(Protocol):
    def compute(
        self, call: Call, arrays: Sequence[NDArray[Any]], rows: range, out: NDArray[Any], stop: StopFlag
    ) -> float:
        """Fill `out` with those rows. Only the rows of `arrays` that they read need be valid.

        Returns the seconds taken, without compile time. Raises `CellFault`, `Declined` or `Cancelled`.
        """
