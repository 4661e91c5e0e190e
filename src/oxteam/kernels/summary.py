"""`reduce=` and `bins=`. The shape alone cuts the cells into parts, so the result is the same whoever computes each.

A part is one row of the output, and so of a tile. That row holds the part's totals, and the driver combines the rows.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.errors import UserError
from oxteam.kernels.faults import KernelOverflowError
from oxteam.kernels.ir import Program

REDUCTIONS = ("sum", "min", "max")
LANES = 64  # partial results of a part, which a CPU computes side by side
MOST_BINS = 2**24  # beyond which a float32 could not name a bin
_MOST_PARTS = 4096
_MOST_BINNED_PARTS = 256
_MOST_TOTALS = 2**22


@dataclass(frozen=True)
class Summary:
    grid: tuple[int, ...]
    part: int  # cells
    bins: int | None

    @classmethod
    def of(cls, grid: tuple[int, ...], bins: int | None, values: int) -> "Summary":
        """Parts are large enough that their totals are far fewer than their cells, but many enough to share."""
        cells = max(1, math.prod(grid))
        if bins:
            parts = max(1, min(cells // max(256, 16 * bins), _MOST_BINNED_PARTS, _MOST_TOTALS // bins))
        else:
            parts = max(LANES, min(cells // (256 * LANES), _MOST_PARTS // values))
        return cls(grid, -(-cells // (parts * LANES)) * LANES, bins)

    @property
    def cells(self) -> int:
        return math.prod(self.grid)

    @property
    def shape(self) -> tuple[int, ...]:
        parts = -(-self.cells // self.part)
        return (parts,) if self.bins else (parts, LANES)

    @property
    def numbers(self) -> tuple[int, ...]:
        """What the program is given before the user's numbers."""
        return (self.cells, self.part, *self.grid[1:])

    def places(self, parts: range) -> range:
        return range(parts.start * self.part, min(parts.stop * self.part, self.cells))

    def cell_at(self, place: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(place, self.grid)))


def reduced(how: str, partials: NDArray[Any], program: Program, dtype: str | None) -> Any:
    rows = partials.reshape(-1, len(program.results))
    if how == "sum":
        result = _summed(rows)
    elif not len(rows):
        raise UserError(f'The shape has no cells, so reduce="{how}" has no result.')
    else:
        result = getattr(np, how)(rows[rows[:, -1] != 0, :-1], axis=0)
    return _stored(result, dtype).reshape(program.reduced_shape)[()]


def binned(totals: NDArray[Any], dtype: str | None) -> NDArray[Any]:
    return _stored(_summed(totals), dtype)


def _summed(rows: NDArray[Any]) -> NDArray[Any]:
    if rows.dtype.kind == "f":
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(rows.T, np.float64).sum(axis=1)  # type: ignore[no-any-return]
    totals: NDArray[Any] = rows.sum(axis=0, dtype=np.int64)
    if np.any(np.abs(rows.sum(axis=0, dtype=np.float64) - totals) > 2.0**62):  # a wrapped sum is off by 2**64
        raise KernelOverflowError("The sum does not fit in 64 bits. Return floats.")
    return totals


def _stored(result: NDArray[Any], dtype: str | None) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        stored = result.astype(dtype or result.dtype)
    if stored.dtype.kind in "iu" and np.any(stored != (np.trunc(result) if result.dtype.kind == "f" else result)):
        raise KernelOverflowError(f"The result, {result}, does not fit in {dtype}.")
    return stored
