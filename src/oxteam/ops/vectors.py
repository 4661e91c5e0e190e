"""The few vector instructions that LLVM does not find by itself. They are plain LLVM, and so suit any processor."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

LINE = 64  # bytes of a cache line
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


def _scaled(builder: Any, values: Any, shift: Any, scale: Any) -> Any:
    def repeated(number: Any) -> Any:
        first = builder.insert_element(ir.Constant(values.type, None), number, _INT(0))
        return builder.shuffle_vector(first, first, _indices([0] * values.type.count))

    return builder.fmul(builder.fsub(values, repeated(shift)), repeated(scale))
