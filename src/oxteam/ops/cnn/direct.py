"""Convolution as a matrix product, with any stride. A chunk of windows at a time is copied into rows ("im2col").

The rows of a 1 x 1 convolution are the pixels themselves, and are multiplied where they lie.
"""

from typing import Any, NamedTuple

import torch

from oxteam.ops.cnn import matmul
from oxteam.ops.cnn.codegen.builder import Builder
from oxteam.ops.cnn.codegen.kernel import Floats, Int, Kernel, lanes
from oxteam.ops.cnn.matmul import Left, Product, Right, Rows, Span
from oxteam.ops.cnn.operands import LINE, Buffer, Filters, Images, Window, ceil_div, empty, zeros
from oxteam.ops.cnn.partition import Job, Partition, multiples, partition

# Floats that a thread may hold of the packed filters, and of a chunk's rows.
_FILTER_BUDGET, _ROW_BUDGET = 140_000, 32_000
_FEWEST_ROWS, _MOST_ROWS = 24, 96
_GRADIENT_ROWS, _GRADIENT_CHANNELS = 96, 528
_LONGEST_SUM = 2**18  # pixels, after which rounding errors would show


class Lattice(NamedTuple):
    """The pixels of the output that are computed: `height` x `width` of them, at even steps from the first."""

    height: Int
    width: Int
    row_step: Int = 1
    column_step: Int = 1
    top: Int = 0
    left: Int = 0

    def position(self, pixel: Any) -> tuple[Any, Any, Any]:
        """Its image, and its row and column in the lattice."""
        line = pixel // self.width
        return line // self.height, line % self.height, pixel % self.width


def convolve(x: Images, filters: Filters, bias: Any, window: Window, y: Images, lattice: Lattice) -> None:
    threads, panel = torch.get_num_threads(), matmul.panel_width(lanes())
    depth, pixels = window.height * window.width * x.channels, y.batch * lattice.height * lattice.width
    widths = multiples(panel, _FILTER_BUDGET // depth, y.channels)
    lengths = multiples(matmul.ROWS, min(_MOST_ROWS, max(_FEWEST_ROWS, _ROW_BUDGET // depth)), pixels)
    parts = partition(y.channels, widths, pixels, lengths, threads)
    _convolve.run(
        threads,
        x=x,
        filters=filters,
        bias=bias,
        window=window,
        y=y,
        lattice=lattice,
        parts=parts,
        weights=Buffer.new(threads, parts.width // panel, depth, panel),
        rows=Buffer.new(threads, 1, parts.chunk, depth + LINE),
        results=Buffer.new(threads, 1, parts.chunk, parts.width),
    )


def input_gradient(dy: Images, weight: torch.Tensor, window: Window, dx: Images) -> None:
    """At stride s, every sth pixel meets the same taps. Each such lattice is a convolution at stride 1."""
    down, across = window.row_step, window.column_step
    if window.height < down or window.width < across:
        dx.data.zero_()  # some pixels meet no tap
    for top in range(min(down, dx.height)):
        for left in range(min(across, dx.width)):
            taps = weight[:, :, (top + window.top) % down :: down, (left + window.left) % across :: across]
            if taps.numel():
                height, width = taps.shape[2:]
                padding = height - 1 - (top + window.top) // down, width - 1 - (left + window.left) // across
                size = ceil_div(dx.height - top, down), ceil_div(dx.width - left, across)
                lattice = Lattice(*size, down, across, top, left)
                convolve(dy, Filters.reversed(taps), zeros(), Window(height, width, 1, 1, *padding), dx, lattice)


def filter_gradient(x: Images, dy: Images, window: Window) -> torch.Tensor:
    threads, depth = torch.get_num_threads(), window.height * window.width * x.channels
    widths, lengths = multiples(matmul.ROWS, _GRADIENT_CHANNELS, dy.channels), multiples(1, _GRADIENT_ROWS, dy.pixels)
    parts = partition(dy.channels, widths, dy.pixels, lengths, threads, _LONGEST_SUM)
    partial_sums = empty(parts.groups, dy.channels, window.height, window.width, x.channels)
    _filter_gradient.run(
        threads,
        x=x,
        dy=dy,
        window=window,
        out=partial_sums,
        parts=parts,
        rows=Buffer.new(threads, 1, parts.chunk, depth + LINE),
        gradients=Buffer.new(threads, 1, parts.chunk, parts.width),
        zeros=zeros(),
    )
    return partial_sums


@Kernel
def _convolve(
    f: Builder,
    *,
    x: Images,
    filters: Filters,
    bias: Floats,
    window: Window,
    y: Images,
    lattice: Lattice,
    parts: Partition,
    weights: Buffer,
    rows: Buffer,
    results: Buffer,
) -> None:
    weights, rows, results = weights.own(f), rows.own(f), results.own(f)
    depth = window.height * window.width * x.channels
    same_size = lattice.height.equals(x.height) & lattice.width.equals(x.width)
    unmoved = (window.row_step * window.column_step).equals(1) & (window.top | window.left).equals(0)
    copied = f.select(depth.equals(x.channels) & same_size & unmoved, 0, 1) > 0
    scattered = lattice.row_step * lattice.column_step > 1
    for job in parts.jobs(f):
        f.call(_pack_filters, filters, window, job, x.channels, weights)
        for first, count in parts.chunks(f, job):
            with f.when(copied):
                f.call(_copy_windows, x, window, lattice, first, count, rows)
            source = f.select(copied, rows.data, x.data + first * x.channels)
            left = Left(source, f.select(copied, rows.row, x.channels), 1)
            target = f.select(scattered, results.data, y.data + first * y.channels + job.channel)
            out = Rows(target, f.select(scattered, results.row, y.channels))
            right = Right(weights.data, matmul.panel_width(f.lanes), weights.plane)
            work = Product(out, left, right, Rows(bias + job.channel, 0), count, job.channels, depth)
            matmul.multiply(f, work, _next_pixels(f, x, window, lattice, first + count, count))
            with f.when(scattered):
                for at in f.range(0, count):
                    image, row, column = lattice.position(first + at)
                    row, column = row * lattice.row_step + lattice.top, column * lattice.column_step + lattice.left
                    _copy(f, results.at(0, at), y.at(image, row, column) + job.channel, job.channels)


@Kernel
def _filter_gradient(
    f: Builder,
    *,
    x: Images,
    dy: Images,
    window: Window,
    out: Floats,
    parts: Partition,
    rows: Buffer,
    gradients: Buffer,
    zeros: Floats,
) -> None:
    rows, gradients = rows.own(f), gradients.own(f)
    depth, lattice = window.height * window.width * x.channels, Lattice(dy.height, dy.width)
    for job in parts.jobs(f):
        total = Rows(out + (job.group * dy.channels + job.channel) * depth, depth)
        for first, count in parts.chunks(f, job):
            f.call(_copy_windows, x, window, lattice, first, count, rows)
            for at in f.range(0, count):
                _copy(f, dy.data + (first + at) * dy.channels + job.channel, gradients.at(0, at), job.channels)
            begun = first > job.start
            term = Rows(f.select(begun, total.data, zeros), f.select(begun, total.stride, 0))
            left, right = (
                Left(gradients.data, 1, gradients.row),
                Right(rows.data, rows.row, matmul.panel_width(f.lanes)),
            )
            next_gradients = Span(dy.data + (first + count) * dy.channels, count * dy.channels)
            next_pixels = _next_pixels(f, x, window, lattice, first + count, count)
            work = Product(total, left, right, term, job.channels, depth, count)
            matmul.multiply(f, work, next_pixels, next_gradients)


def _pack_filters(f: Builder, filters: Filters, window: Window, job: Job, inputs: Any, weights: Buffer) -> None:
    panel = matmul.panel_width(f.lanes)
    for first in f.range(0, job.channels, panel):
        for tap in f.range(0, window.height * window.width):
            for channel in f.range(0, inputs, f.lanes):
                for column in f.range(first, f.min(first + panel, job.channels), f.lanes):
                    source = filters.at(job.channel + column, channel, tap // window.width, tap % window.width)
                    target = weights.at(first // panel, tap * inputs + channel) + (column - first)
                    source.pack(f, job.channels - column, inputs - channel, target, weights.row)


def _copy_windows(f: Builder, x: Images, window: Window, lattice: Lattice, first: Any, count: Any, to: Buffer) -> None:
    """Whole vectors are stored. What runs over is overwritten by the next part, or falls in the row's spare line."""
    run, line = window.width * x.channels, x.width * x.channels
    for at in f.range(0, count):
        image, row, column = lattice.position(first + at)
        top, left = row * window.row_step - window.top, column * window.column_step - window.left
        start, target = x.offset(image, top, left), to.at(0, at)
        inside = (top >= 0) & (top + window.height <= x.height) & (left >= 0) & (left + window.width <= x.width)
        may_read_over = start + (window.height - 1) * line + run + f.lanes <= x.pixels * x.channels
        with f.either(inside & may_read_over) as (plain, at_edge):
            with plain:
                for down in f.range(0, window.height):
                    for offset in f.range(0, run, f.lanes):
                        f.store(target + down * run + offset, f.load(x.data + start + down * line + offset))
            with at_edge:
                for offset in f.range(0, window.height * run, f.lanes):
                    f.store(target + offset, f.full(0))
                begin, end = f.max(0 - left, 0) * x.channels, f.min(x.width - left, window.width) * x.channels
                for down in f.range(f.max(0 - top, 0), f.min(x.height - top, window.height)):
                    source = x.data + start + down * line + begin
                    for offset, mask in f.vectors(f.max(end - begin, 0)):
                        f.store(target + down * run + begin + offset, f.load(source + offset, mask))


def _next_pixels(f: Builder, x: Images, window: Window, lattice: Lattice, first: Any, count: Any) -> Span:
    """About those of the input that the next chunk is the first to need."""
    image, row, column = lattice.position(first)
    lowest = row * window.row_step - window.top + f.max(window.height - window.row_step, 0)
    steps = window.row_step * window.column_step
    return Span(x.at(image, lowest, column * steps), count * steps * x.channels)


def _copy(f: Builder, source: Any, target: Any, count: Any) -> None:
    for offset, mask in f.vectors(count):
        f.store(target + offset, f.load(source + offset, mask), mask)
