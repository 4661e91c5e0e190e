"""The shape of a block, and how a tile is cut into boxes for the threads."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels import ir
from oxteam.kernels.cpu.uniformity import Uniformity
from oxteam.kernels.ir import Program

_BOXES_A_THREAD = 32
_TALL_ROWS = 64  # that share a strip of an array while it is in the cache
_LARGE_PROGRAM = 400  # statements; past it a block is kept small, for the sake of compile time and registers
_LIGHT = {*ir.WRAPPING, "xor", "or"}  # of which random numbers take hundreds, that compile quickly
_LEAST_COLUMNS = 4
_LONG_CHAIN = 100  # light statements; each waits for the last, so the block needs more columns to stay busy
_CHAIN_COLUMNS = 16


@dataclass(frozen=True)
class BlockLayout:
    order: tuple[int, ...]  # of the loops over the axes, from the outside in
    int_bits: int
    row_axis: int | None = None
    rows: int = 1
    column_axis: int | None = None
    columns: int = 1

    def extent(self, axis: int) -> int:
        return self.rows if axis == self.row_axis else self.columns if axis == self.column_axis else 1


def cell_by_cell(axes: int, int_bits: int) -> BlockLayout:
    return BlockLayout(tuple(range(axes)), int_bits)


@lru_cache(maxsize=1024)
def layout_for(program: Program, extents: tuple[int, ...], int_bits: int, vector_bytes: int) -> BlockLayout:
    axes = range(len(extents))
    lanes = max(_LEAST_COLUMNS, vector_bytes * 8 // program.float_bits)
    column_axis = max(axes, key=lambda axis: (min(extents[axis], lanes), axis))
    if extents[column_axis] < _LEAST_COLUMNS:
        return cell_by_cell(len(axes), int_bits)
    row_axis = max((axis for axis in axes if axis != column_axis), default=None)
    uniformity = Uniformity(program, row_axis, column_axis)
    looped = [assign for loop in program.loops for assign in ir.assignments(loop.body)]
    loads = [uniformity.of_result(assign) for assign in looped if assign.op == "load"]
    shares_loads = row_axis is not None and any(load.across and not load.by_row for load in loads)

    # Several vectors at once hide each one's latency; rows that read the same vector load it once.
    is_light = [getattr(statement, "op", "") in _LIGHT for statement in ir.walk(program.body)]
    is_large = is_light.count(False) > _LARGE_PROGRAM
    rows = 1 if is_large or row_axis is None or extents[row_axis] == 1 else 4 if shares_loads else 2
    wide = max(2 * lanes, _CHAIN_COLUMNS) if sum(is_light) > _LONG_CHAIN else 2 * lanes
    columns = min(lanes if is_large else wide, 2 ** int(math.log2(extents[column_axis])))
    innermost = row_axis if shares_loads and row_axis is not None else column_axis
    order = (*(axis for axis in axes if axis != innermost), innermost)
    return BlockLayout(order, int_bits, row_axis if rows > 1 else None, rows, column_axis, columns)


@lru_cache(maxsize=1024)
def boxes_of(layout: BlockLayout, rows: range, shape: tuple[int, ...], threads: int) -> NDArray[np.int64]:
    """Each box's start and stop on each axis. None is narrower than a block."""
    tile, wanted, cuts = (rows, *map(range, shape[1:])), _BOXES_A_THREAD * threads, []
    for axis, span in enumerate(tile):
        step = layout.extent(axis)
        blocks = max(1, len(span) // step)
        parts = -(-len(span) // _TALL_ROWS) if axis == layout.row_axis == layout.order[-1] else min(blocks, wanted)
        edges = [span.start + blocks * part // parts * step for part in range(parts)]
        cuts.append(list(itertools.pairwise([*edges, span.stop])))
        wanted = -(-wanted // parts)
    return np.array(list(itertools.product(*cuts)), np.int64)
