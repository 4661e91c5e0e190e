"""Reading arrays, with every index checked, and writing results."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from oxteam.kernels import faults, ir
from oxteam.kernels.cpu.builder import Operand, counting, literal
from oxteam.kernels.cpu.lanes import BlockValue, Lanes
from oxteam.kernels.cpu.uniformity import Across
from oxteam.kernels.faults import code_of
from oxteam.kernels.ir import Assign, Const


def element_of(dtype: str) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype) or f"i{8 * np.dtype(dtype).itemsize}"


class Load:
    """A read of an array. One test of a block's indices selects vector loads; edges and gathers go cell by cell."""

    def __init__(self, lanes: Lanes, assign: Assign, base: Operand) -> None:
        self._lanes, self._b, self._assign, self._base = lanes, lanes.b, assign, base
        self._array = lanes.program.arrays[assign.array]
        self._element = element_of(self._array.dtype)
        self._indices = [lanes.read(arg) for arg in assign.args]
        self._extents = [lanes.read(extent).rows[0] for extent in self._array.shape]
        self._rows = range(max(len(index.rows) for index in self._indices))
        self._width = lanes.width if any(index.across for index in self._indices) else 0

    def value(self) -> BlockValue:
        b = self._b
        if not self._width or any(index.across is Across.VARYING for index in self._indices[:-1]):
            return self._widened(self._cell_by_cell())
        slots, slow, done = [b.slot(self._element, self._width) for _ in self._rows], b.label(), b.label()
        firsts = [[self._first(axis, row) for axis in range(len(self._indices))] for row in self._rows]
        tests = [
            self._is_plain(axis, row, firsts[row][axis])
            for axis, index in enumerate(self._indices)
            for row in range(len(index.rows))
        ]
        is_gather = self._indices[-1].across is Across.VARYING
        b.jump_if(b.inverted(reduce(partial(b.op, "and"), tests)), slow, rarely=not is_gather)
        for slot, first in zip(slots, firsts, strict=True):
            b.store(slot, self._plain(first))
        b.jump(done)
        b.begin(slow)
        for slot, row in zip(slots, self._cell_by_cell(), strict=True):
            b.store(slot, row)
        b.begin(done)
        return self._widened([b.load(slot) for slot in slots])

    def _first(self, axis: int, row: int) -> Operand:
        index, written = self._b.lane(self._indices[axis].row(row), 0), self._assign.args[axis]
        is_from_end = isinstance(written, Const) and written.value < 0
        return self._b.op("add", index, self._extents[axis]) if is_from_end else index

    def _is_plain(self, axis: int, row: int, first: Operand) -> Operand:
        b, index, extent = self._b, self._indices[axis], self._extents[axis]
        if index.across is Across.UNIFORM:
            return b.op("icmp ult", first, extent)
        starts = b.intrinsic("usub.sat", extent, literal(self._width - 1, extent.element))
        fits = b.op("icmp ult", first, starts)
        if index.across is Across.LINEAR:
            return fits
        # Away from the edges, a clamped or wrapped index is also consecutive.
        counted = b.op("add", b.splat(first, self._width), counting(first.element, self._width))
        return b.op("and", fits, b.inverted(b.any(b.op("icmp ne", index.row(row), counted))))

    def _plain(self, first: Sequence[Operand]) -> Operand:
        b, offset = self._b, self._offset(first)
        if not any(index.across for index in self._indices[:-1]):
            return b.load(b.place(self._base, self._element, offset, self._width))
        stride = self._offset([literal(bool(index.across), first[0].element) for index in self._indices])
        offsets = [b.op("add", offset, b.op("mul", stride, lane)) for lane in range(self._width)]
        return b.vector([b.load(b.place(self._base, self._element, at)) for at in offsets])

    def _cell_by_cell(self) -> list[Operand]:
        b, lanes, safe = self._b, self._lanes, []
        for axis, (index, extent) in enumerate(zip(self._indices, self._extents, strict=True)):
            rows = [lanes.vector(index, row) if index.across else index.row(row) for row in range(len(index.rows))]
            extent = b.splat(extent, rows[0].lanes)
            rows = [b.op("add", row, b.select(b.op("icmp slt", row, 0), extent, 0)) for row in rows]
            is_bad = [b.op("icmp uge", row, extent) for row in rows]
            lanes.fault_if(is_bad, code_of(self._assign.location, faults.BAD_INDEX + axis), index.rows[0])
            zero = literal(0, extent.element, extent.lanes)
            rows = [b.select(bad, zero, row) for bad, row in zip(is_bad, rows, strict=True)]
            safe.append(BlockValue(rows, Across.VARYING))
        loaded = []
        for row in self._rows:  # no axis is empty here, or an active cell would have faulted
            offsets = self._offset([index.row(row) for index in safe])
            cells = [b.load(b.place(self._base, self._element, b.lane(offsets, at))) for at in range(self._width or 1)]
            loaded.append(b.vector(cells) if self._width else cells[0])
        return loaded

    def _offset(self, indices: Sequence[Operand]) -> Operand:
        b, offset = self._b, literal(0, "i64")
        for index, extent in zip(indices, self._extents, strict=True):
            scaled = b.op("mul", offset, b.splat(b.cast("zext", extent, "i64"), offset.lanes))
            width = max(scaled.lanes, index.lanes)
            offset = b.op("add", b.splat(scaled, width), b.splat(b.cast("zext", index, "i64"), width))
        return offset

    def _widened(self, rows: list[Operand]) -> BlockValue:
        """From the array's type to the kernel's."""
        b, dtype, element = self._b, np.dtype(self._array.dtype), self._lanes.elements[self._assign.target.type]
        if dtype.kind == "b":
            rows = [b.op("icmp ne", row, 0) for row in rows]
        elif dtype.kind == "f":
            rows = [b.cast("fpext", row, element) for row in rows]
        elif np.iinfo(dtype).max < (limit := 2 ** (int(element[1:]) - 1)):
            rows = [b.cast("sext" if dtype.kind == "i" else "zext", row, element) for row in rows]
        else:
            shifted = [b.op("add", row, limit) for row in rows] if dtype.kind == "i" else rows
            most = 2 * limit - 1 if dtype.kind == "i" else limit - 1
            overflows = [b.op("icmp ugt", row, most) for row in shifted]
            self._lanes.fault_if(overflows, code_of(self._assign.location, faults.OVERFLOW))
            rows = [b.cast("trunc", row, element) for row in rows]
        return BlockValue(rows, Across.VARYING if self._width else Across.UNIFORM)


def store_results(lanes: Lanes, row: int, place: Operand, stride: Operand | None) -> None:
    """One row of a block. `stride` is from one column to the next, unless they lie side by side."""
    b, program = lanes.b, lanes.program
    element, vectors = element_of(program.dtype), []
    for result in program.results:
        vector = lanes.vector(lanes.read(result), row)
        if ir.is_uint32(result):
            vector, cast = b.cast("trunc", vector, "i32"), "zext"
        elif result.type == "float":
            cast = "fptrunc" if element == "float" else "fpext"
        else:
            grows = int(element[1:]) > int(vector.element[1:])
            cast = "trunc" if not grows else "zext" if result.type == "bool" else "sext"
        vectors.append(b.cast(cast, vector, element))
    if stride is None and len(vectors) == 1:
        b.store(b.place(place, element, 0, lanes.width), vectors[0])
        return
    for column in range(lanes.width or 1):
        cell = b.place(place, element, b.op("mul", stride or literal(len(vectors), "i64"), column))
        for at, vector in enumerate(vectors):
            b.store(b.place(cell, element, at), b.lane(vector, column))
