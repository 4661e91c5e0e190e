"""The few vector instructions that LLVM does not find by itself. They are plain LLVM, and so suit any processor."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

LINE = 64  # bytes of a cache line
TILE_COLUMNS = 16  # of `multiply_tile`: a cache line of floats
PIXELS = 8  # that `spread_pixels` takes at once
intrinsic: Any = extending.intrinsic  # whose stub keeps the typing context as an argument
_AHEAD = 1024  # bytes
_BYTE, _INT, _FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


@intrinsic(prefer_literal=True)
def spread_pixels(typing: Any, source: Any, target: Any, plane_bytes: Any, shifts: Any, scales: Any) -> Any:
    """Eight pixels of two to four bytes at `source`, to eight floats in each plane from `target` on.

    Each half of a register gets four whole pixels, so that one shuffle both picks a channel and widens it.
    """
    channels = len(shifts)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target, plane_bytes, shifts, scales = arguments
        second = PIXELS * channels - 16  # so that the load ends with the last pixel
        halves = (builder.load(_at(builder, source, start, ir.VectorType(_BYTE, 16)), align=1) for start in (0, second))
        both = builder.shuffle_vector(*halves, _indices(range(32)))
        for channel in range(channels):
            places = [pixel * channels + channel + (16 - second) * (pixel >= 4) for pixel in range(PIXELS)]
            padded = _indices([index for place in places for index in (place, 32, 32, 32)])
            widened = builder.shuffle_vector(both, ir.Constant(both.type, None), padded)
            whole_numbers = builder.bitcast(widened, ir.VectorType(_INT, PIXELS))
            values = builder.sitofp(whole_numbers, ir.VectorType(_FLOAT, PIXELS))
            shift, scale = (builder.extract_value(each, channel) for each in (shifts, scales))
            _fetch_ahead(builder, target)
            builder.store(_scaled(builder, values, shift, scale), _at(builder, target, 0, values.type), align=4)
            target = builder.add(target, plane_bytes)

    return types.void(source, target, plane_bytes, shifts, scales), generate


@intrinsic(prefer_literal=True)
def scale_line(typing: Any, source: Any, target: Any, shift: Any, scale: Any, streamed: Any) -> Any:
    """One cache line of floats to an aligned `target`. If `streamed`, that is not first read into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target, *factors, _ = arguments
        line = ir.VectorType(factors[0].type, 8 * LINE // shift.bitwidth)
        _fetch_ahead(builder, source)
        values = _scaled(builder, builder.load(_at(builder, source, 0, line), align=1), *factors)
        if streamed.literal_value:
            store = builder.store(values, _at(builder, target, 0, line), align=LINE)
            store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))
        else:
            _fetch_ahead(builder, target)
            builder.store(values, _at(builder, target, 0, line), align=1)

    return types.void(source, target, shift, scale, streamed), generate


@intrinsic(prefer_literal=True)
def multiply_tile(typing: Any, rows: Any, depth: Any, left: Any, right: Any, term: Any, out: Any, floor: Any) -> Any:
    """`out = max(left @ right + term, floor)`, for a tile of floats that stays in registers throughout.

    `right` is the address of `depth` packed rows. The others are an address and the bytes to the next row, and for
    `left` also to the next column.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, depth, left, right, term, out, floor = arguments
        left, term, out = (cgutils.unpack_tuple(builder, each) for each in (left, term, out))
        line = ir.VectorType(_FLOAT, TILE_COLUMNS)
        fused = cgutils.get_or_insert_function(builder.module, ir.FunctionType(line, [line] * 3), "llvm.fma.v16f32")

        def row_of(matrix: Any, row: int) -> Any:
            return builder.add(matrix[0], builder.mul(matrix[1], matrix[1].type(row)))

        starts = (builder.load(_at(builder, row_of(term, row), 0, line), align=4) for row in range(rows.literal_value))
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, depth) as loop:
            below = builder.add(right, builder.mul(loop.index, depth.type(LINE)))
            factors, along = builder.load(_at(builder, below, 0, line), align=4), builder.mul(loop.index, left[2])
            for row, total in enumerate(sums):
                number = builder.load(_at(builder, builder.add(row_of(left, row), along), 0, _FLOAT))
                numbers = _repeated(builder, number, line)
                builder.store(builder.call(fused, [numbers, factors, builder.load(total)]), total)
        least = _repeated(builder, floor, line)
        for row, total in enumerate(map(builder.load, sums)):
            kept = builder.select(builder.fcmp_ordered("<", total, least), least, total)  # so written, NaN passes
            builder.store(kept, _at(builder, row_of(out, row), 0, line), align=4)

    return types.void(rows, depth, *(types.unliteral(each) for each in (left, right, term, out, floor))), generate


@intrinsic
def copy_line(typing: Any, source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target = (_at(builder, address, 0, ir.VectorType(_BYTE, LINE)) for address in arguments)
        builder.store(builder.load(source, align=1), target, align=1)

    return types.void(source, target), generate


@intrinsic
def fetch(typing: Any, address: Any) -> Any:
    """Starts to bring the line at `address` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _fetch_ahead(builder, arguments[0], 0)

    return types.void(address), generate


@intrinsic
def fence(typing: Any) -> Any:
    """Makes streamed lines visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def _at(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, address.type(offset)), kind.as_pointer())


def _fetch_ahead(builder: Any, address: Any, distance: int = _AHEAD) -> None:
    """The processor's own prefetching starts afresh at each page."""
    ahead = _at(builder, address, distance, _BYTE)
    kind = ir.FunctionType(ir.VoidType(), [ahead.type, _INT, _INT, _INT])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [ahead, _INT(0), _INT(3), _INT(1)])  # to read, to keep, as data


def _indices(indices: Any) -> Any:
    return ir.Constant(ir.VectorType(_INT, len(indices)), list(indices))


def _repeated(builder: Any, number: Any, kind: Any) -> Any:
    first = builder.insert_element(ir.Constant(kind, None), number, _INT(0))
    return builder.shuffle_vector(first, first, _indices([0] * kind.count))


def _scaled(builder: Any, values: Any, shift: Any, scale: Any) -> Any:
    shifts, scales = (_repeated(builder, number, values.type) for number in (shift, scale))
    return builder.fmul(builder.fsub(values, shifts), scales)
