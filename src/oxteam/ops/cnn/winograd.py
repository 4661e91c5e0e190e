"""Convolution at stride 1 by Winograd's method, which needs a quarter of the multiplications for a 3 x 3 filter.

Tiles of the input and the filters are transformed; each point of a tile is then one matrix product over the channels;
and the products are transformed back. A chunk of tiles goes through all three steps while it is in the cache.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch

from oxteam.ops.cnn import matmul
from oxteam.ops.cnn.codegen.builder import Builder
from oxteam.ops.cnn.codegen.kernel import Floats, Kernel, lanes
from oxteam.ops.cnn.cook_toom import Axis, Matrix, transform
from oxteam.ops.cnn.matmul import Left, Product, Right, Rows, Span
from oxteam.ops.cnn.operands import Buffer, Filters, Images, Window, ceil_div, empty, zeros
from oxteam.ops.cnn.partition import Job, Partition, multiples, partition

_FILTER_BUDGET, _GRADIENT_BUDGET = 2_400_000, 4_800_000  # floats of transformed filters that a thread may hold
_FEWEST_TILES, _MOST_TILES = 24, 66  # in a chunk
_LONGEST_SUM = 2**16  # tiles, after which rounding errors would show


class Tiling(NamedTuple):
    vertical: Axis
    horizontal: Axis

    @property
    def points(self) -> int:
        return self.vertical.points * self.horizontal.points

    def tiles_in(self, y: Images) -> Any:
        return y.batch * ceil_div(y.height, self.vertical.outputs) * ceil_div(y.width, self.horizontal.outputs)

    def corner(self, y: Images, tile: Any) -> tuple[Any, Any, Any]:
        """Its image, and its first row and column."""
        down, across = ceil_div(y.height, self.vertical.outputs), ceil_div(y.width, self.horizontal.outputs)
        strip = tile // across
        return strip // down, strip % down * self.vertical.outputs, tile % across * self.horizontal.outputs

    def transform(self, f: Builder, matrix: Callable[[Axis], Matrix], tile: list[Any]) -> list[Any]:
        return transform(f, matrix(self.vertical), matrix(self.horizontal), tile)

    def grid(self, size: str) -> list[tuple[int, int]]:
        """The rows and columns of a tile of "outputs", "taps" or "points"."""
        return list(product(range(getattr(self.vertical, size)), range(getattr(self.horizontal, size))))


def convolve(tiling: Tiling, x: Images, filters: Filters, bias: Any, window: Window, y: Images) -> None:
    threads, panel, tiles = torch.get_num_threads(), matmul.panel_width(lanes()), tiling.tiles_in(y)
    widths = multiples(panel, _FILTER_BUDGET // (tiling.points * x.channels), y.channels)
    parts = partition(y.channels, widths, tiles, multiples(matmul.ROWS, _chunk(x), tiles), threads)
    _convolve.run(
        threads,
        tiling,
        x=x,
        filters=filters,
        bias=bias,
        window=window,
        y=y,
        parts=parts,
        weights=Buffer.new(threads, tiling.points, parts.width // panel * x.channels, panel),
        tiles=Buffer.new(threads, tiling.points + 1, parts.chunk, max(x.channels, parts.width)),
        zeros=zeros(),
    )


def filter_gradient(tiling: Tiling, x: Images, dy: Images, window: Window) -> torch.Tensor:
    threads, tiles = torch.get_num_threads(), tiling.tiles_in(dy)
    widths = multiples(16, _GRADIENT_BUDGET // (tiling.points * x.channels), dy.channels)
    parts = partition(dy.channels, widths, tiles, multiples(1, 2 * _chunk(x), tiles), threads, _LONGEST_SUM)
    partial_sums = empty(parts.groups, dy.channels, window.height, window.width, x.channels)
    _filter_gradient.run(
        threads,
        tiling,
        x=x,
        dy=dy,
        window=window,
        out=partial_sums,
        parts=parts,
        inputs=Buffer.new(threads, tiling.points, parts.chunk, x.channels),
        gradients=Buffer.new(threads, tiling.points, parts.chunk, parts.width),
        sums=Buffer.new(threads, tiling.points, parts.width, x.channels),
        zeros=zeros(),
    )
    return partial_sums


def _chunk(x: Images) -> int:
    """Small filters stay in the cache beside a small chunk. Large ones are fetched for each, so it is larger."""
    return int(min(max(x.channels // 6, _FEWEST_TILES), _MOST_TILES))


@Kernel
def _convolve(
    f: Builder,
    tiling: Tiling,
    *,
    x: Images,
    filters: Filters,
    bias: Floats,
    window: Window,
    y: Images,
    parts: Partition,
    weights: Buffer,
    tiles: Buffer,
    zeros: Floats,
) -> None:
    # Each point's product overwrites the previous point's inputs, which halves the cache that a chunk needs.
    weights, products = weights.own(f), tiles.own(f)
    inputs = products._replace(data=products.at(1, 0))
    for job in parts.jobs(f):
        f.call(_transform_filters, tiling, filters, job, x.channels, weights)
        for first, count in parts.chunks(f, job):
            for tile in f.range(0, count):
                pixels = _input_pixels(f, tiling, x, window, tiling.corner(y, first + tile), zeros)
                _transform_tile(f, tiling, Axis.input, pixels, x.channels, inputs, tile)
            for point in f.range(0, tiling.points):
                out, left = Rows(products.at(point, 0), products.row), Left(inputs.at(point, 0), inputs.row, 1)
                right = Right(weights.at(point, 0), matmul.panel_width(f.lanes), x.channels * weights.row)
                next_weights = Span(weights.at((point + 1) % tiling.points, 0), weights.plane)
                work = Product(out, left, right, Rows(zeros, 0), count, job.channels, x.channels)
                matmul.multiply(f, work, next_weights)
            for tile in f.range(0, count):
                spare = products.at(tiling.points, 0)
                pixels = _output_pixels(f, tiling, y, tiling.corner(y, first + tile), job, spare)
                for channel, mask in f.vectors(job.channels):
                    points = [f.load(products.at(point, tile) + channel, mask) for point in range(tiling.points)]
                    shift = f.load(bias + job.channel + channel, mask)
                    for pixel, value in zip(pixels, tiling.transform(f, Axis.inverse, points), strict=True):
                        f.store(pixel + channel, value + shift, mask)


@Kernel
def _filter_gradient(
    f: Builder,
    tiling: Tiling,
    *,
    x: Images,
    dy: Images,
    window: Window,
    out: Floats,
    parts: Partition,
    inputs: Buffer,
    gradients: Buffer,
    sums: Buffer,
    zeros: Floats,
) -> None:
    inputs, gradients, sums = inputs.own(f), gradients.own(f), sums.own(f)
    for job in parts.jobs(f):
        for first, count in parts.chunks(f, job):
            for tile in f.range(0, count):
                corner = tiling.corner(dy, first + tile)
                pixels = _input_pixels(f, tiling, x, window, corner, zeros)
                _transform_tile(f, tiling, Axis.input, pixels, x.channels, inputs, tile)
                pixels = _output_pixels(f, tiling, dy, corner, job, zeros)
                _transform_tile(f, tiling, Axis.gradient, pixels, job.channels, gradients, tile)
            for point in f.range(0, tiling.points):
                total, begun = Rows(sums.at(point, 0), sums.row), first > job.start
                term = Rows(f.select(begun, total.data, zeros), f.select(begun, total.stride, 0))
                left = Left(gradients.at(point, 0), 1, gradients.row)
                right = Right(inputs.at(point, 0), inputs.row, matmul.panel_width(f.lanes))
                ahead = (Span(each.at(point + 1, 0), each.plane) for each in (inputs, gradients))
                matmul.multiply(f, Product(total, left, right, term, job.channels, x.channels, count), *ahead)
        taps = len(tiling.grid("taps"))
        for row in f.range(0, job.channels):
            target = out + (job.group * dy.channels + job.channel + row) * taps * x.channels
            for channel, mask in f.vectors(x.channels):
                points = [f.load(sums.at(point, row) + channel, mask) for point in range(tiling.points)]
                for tap, value in enumerate(tiling.transform(f, Axis.filter_gradient, points)):
                    f.store(target + tap * x.channels + channel, value, mask)


def _transform_filters(f: Builder, tiling: Tiling, filters: Filters, job: Job, inputs: Any, weights: Buffer) -> None:
    """A few channels' taps at a time are packed into the first planes, and transformed from there."""
    panel, taps, width = matmul.panel_width(f.lanes), len(tiling.grid("taps")), tiling.horizontal.taps
    for first in f.range(0, job.channels, panel):
        columns = f.min(job.channels - first, panel)
        for channel in f.range(0, inputs, f.lanes):
            block = weights._replace(data=weights.at(0, first // panel * inputs + channel))
            for tap in f.range(0, taps):
                for column in f.range(0, columns, f.lanes):
                    source = filters.at(job.channel + first + column, channel, tap // width, tap % width)
                    source.pack(f, columns - column, inputs - channel, block.at(tap, 0) + column, block.row)
            for row in f.range(0, f.min(inputs - channel, f.lanes)):
                for column in f.range(0, columns, f.lanes):
                    values = [f.load(block.at(tap, row) + column) for tap in range(taps)]
                    for point, value in enumerate(tiling.transform(f, Axis.filter, values)):
                        f.store(block.at(point, row) + column, value)


def _transform_tile(
    f: Builder, tiling: Tiling, matrix: Callable[[Axis], Matrix], pixels: list[Any], channels: Any, to: Buffer, row: Any
) -> None:
    for channel, mask in f.vectors(channels):
        values = tiling.transform(f, matrix, [f.load(pixel + channel, mask) for pixel in pixels])
        for point, value in enumerate(values):
            f.store(to.at(point, row) + channel, value)


def _input_pixels(f: Builder, tiling: Tiling, x: Images, window: Window, corner: Any, outside: Any) -> list[Any]:
    image, top, left = corner
    return _pixels(f, x, (image, top - window.top, left - window.left), tiling.grid("points"), outside)


def _output_pixels(f: Builder, tiling: Tiling, y: Images, corner: Any, job: Job, outside: Any) -> list[Any]:
    return _pixels(f, y._replace(data=y.data + job.channel), corner, tiling.grid("outputs"), outside)


def _pixels(f: Builder, images: Images, corner: Any, grid: list[tuple[int, int]], outside: Any) -> list[Any]:
    """Their addresses. Those beyond the image's edge get `outside`, so that the transforms need no branches."""
    image, top, left = corner
    first, pixels = images.at(image, top, left), []
    for row, column in grid:
        inside = (top + row >= 0) & (top + row < images.height) & (left + column >= 0) & (left + column < images.width)
        pixels.append(f.select(inside, first + images.offset(0, row, column), outside))
    return pixels
