"""The matrix product at the heart of every convolution kernel, on blocks that are already in the cache."""

from typing import Any, NamedTuple

from oxteam.ops.cnn.codegen.builder import Builder
from oxteam.ops.cnn.codegen.values import Variable
from oxteam.ops.cnn.operands import LINE, ceil_div

ROWS = 6  # of the tile of sums that stays in registers


def panel_width(lanes: int) -> int:
    """The tile's columns. AVX2 has 16 registers; AVX-512 and NEON have 32."""
    return lanes * (2 if lanes == 8 else 4)


class Rows(NamedTuple):
    """A matrix whose rows are contiguous. With a stride of 0, they are all one."""

    data: Any
    stride: Any


class Left(NamedTuple):
    data: Any
    row_stride: Any
    depth_stride: Any


class Right(NamedTuple):
    """In panels of `panel_width` columns. Its last vector is read whole, even where the columns end."""

    data: Any
    depth_stride: Any
    panel_stride: Any


class Span(NamedTuple):
    """Memory that will be needed next."""

    data: Any
    length: Any


class Product(NamedTuple):
    """`out = left @ right + term`. The term may be `out` itself."""

    out: Rows
    left: Left
    right: Right
    term: Rows
    rows: Any
    columns: Any
    depth: Any


def multiply(f: Builder, product: Product, *ahead: Span) -> None:
    """Meanwhile, fetch `ahead` into the cache at an even pace, so that the memory works while the multipliers do."""
    f.call(_multiply, product, ahead)


def _multiply(f: Builder, product: Product, ahead: tuple[Span, ...]) -> None:
    width = panel_width(f.lanes)
    turns = ceil_div(product.columns, width) * ceil_div(product.rows, ROWS) * (product.depth // _unrolling(f))
    fetching = [(Variable(span.data), f.min(span.length // f.max(turns, 1) + 1, LINE)) for span in ahead]
    for panel in f.range(0, ceil_div(product.columns, width)):
        first = panel * width
        columns = f.min(product.columns - first, width)
        part = product._replace(
            out=Rows(product.out.data + first, product.out.stride),
            right=product.right._replace(data=product.right.data + panel * product.right.panel_stride),
            term=Rows(product.term.data + first, product.term.stride),
            columns=columns,
        )
        for vectors in range(1, width // f.lanes + 1):
            with f.when(ceil_div(columns, f.lanes).equals(vectors)):
                for row in f.range(0, product.rows, ROWS):
                    _tile(f, part, row, vectors, fetching)


def _unrolling(f: Builder) -> int:
    return 1 if f.lanes == 16 else 4


def _tile(f: Builder, product: Product, first: Any, vectors: int, fetching: list[tuple[Variable, Any]]) -> None:
    out, left, right, term = product[:4]
    rows = [f.min(first + row, product.rows - 1) for row in range(ROWS)]  # past the end, the last is done again
    for row in rows:
        for column in range(0, vectors * f.lanes, LINE):
            f.prefetch(out.data + row * out.stride + column)
    sums = [[Variable(f.full(0)) for _ in range(vectors)] for _ in rows]
    starts = [left.data + row * left.row_stride for row in rows]

    def add_products(depth: Any) -> None:
        factors = [f.load(right.data + depth * right.depth_stride + at * f.lanes) for at in range(vectors)]
        for start, totals in zip(starts, sums, strict=True):
            number = f.splat(f.scalar(start + depth * left.depth_stride))
            for factor, total in zip(factors, totals, strict=True):
                total.value = f.fma(number, factor, total.value)

    unrolling = _unrolling(f)
    whole = product.depth - (product.depth & (unrolling - 1))
    for depth in f.range(0, whole, unrolling):
        for step in range(unrolling):
            add_products(depth + step)
        for place, pace in fetching:
            f.prefetch(place.value)
            place.value += pace
    for depth in f.range(whole, product.depth):
        add_products(depth)

    def finish(last_mask: Any) -> None:
        masks = [*[None] * (vectors - 1), last_mask]
        # Every term is read before any result is written, as a row may come twice.
        for row, totals in zip(rows, sums, strict=True):
            for at, total in enumerate(totals):
                total.value += f.load(term.data + row * term.stride + at * f.lanes, masks[at])
        for row, totals in zip(rows, sums, strict=True):
            for at, total in enumerate(totals):
                f.store(out.data + row * out.stride + at * f.lanes, total.value, masks[at])

    with f.either(product.columns.equals(vectors * f.lanes)) as (full, short):
        with full:
            finish(None)
        with short:
            finish(f.mask(product.columns - (vectors - 1) * f.lanes))
