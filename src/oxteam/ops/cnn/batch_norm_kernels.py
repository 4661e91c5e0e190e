"""BatchNorm's kernels, with channels last. They check nothing: their callers do.

Sums are kept in float64, by groups of pixels whose number depends on the size alone.
"""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from oxteam.ops.cnn.codegen.builder import Builder
from oxteam.ops.cnn.codegen.kernel import Doubles, Floats, Int, Kernel, Real
from oxteam.ops.cnn.codegen.values import DOUBLE, FLOAT, Variable
from oxteam.ops.cnn.operands import Images

_PIXELS = 8  # that are taken together, so that a channel's sums and coefficients stay in registers
_AHEAD = 2  # such runs, to prefetch


class Activation(Enum):
    """What followed the normalisation."""

    NONE, RELU, RELU6, SILU = range(4)

    def pass_back(self, f: Builder, y: Any, gradient: Any) -> Any:
        """The gradient at its input, `y`."""
        match self:
            case Activation.RELU:
                return f.select(y <= 0, 0, gradient)
            case Activation.RELU6:
                return f.select((y <= 0) | (y >= 6), 0, gradient)
            case Activation.SILU:
                sigmoid = 1 / (1 + f.exp(0 - y))
                return gradient * sigmoid * f.fma(y, 1 - sigmoid, 1)
        return gradient


class Table(NamedTuple):
    """Rows of one number for each channel."""

    data: Floats
    channels: Int

    def load(self, f: Builder, rows: int, channel: Any, mask: Any) -> list[Any]:
        return [f.load(self.data + row * self.channels + channel, mask) for row in range(rows)]

    def store(self, f: Builder, rows: list[Any], channel: Any, mask: Any) -> None:
        for row, values in enumerate(rows):
            f.store(self.data + row * self.channels + channel, values.to(FLOAT), mask)


class Sums(NamedTuple):
    """(groups, 2, channels), and zero to begin with."""

    data: Doubles
    groups: Int
    channels: Int

    def add(self, f: Builder, group: Any, both: list[Any], channel: Any, mask: Any) -> None:
        for row, values in enumerate(both):
            place = self.data + (2 * group + row) * self.channels + channel
            f.store(place, f.load(place, mask) + values, mask)

    def totals(self, f: Builder, channel: Any, mask: Any) -> list[Any]:
        both = [Variable(f.full(0, DOUBLE)) for _ in range(2)]
        for group in f.range(0, self.groups):
            for row, total in enumerate(both):
                total.value += f.load(self.data + (2 * group + row) * self.channels + channel, mask)
        return [total.value for total in both]


class Layer(NamedTuple):
    weight: Floats
    bias: Floats
    running_mean: Floats
    running_variance: Floats
    momentum: Real
    eps: Real


@Kernel
def add_moments(f: Builder, *, x: Images, sums: Sums) -> None:
    """Of the values and their squares."""
    for group, channel, mask, offsets in _runs(f, x, sums.groups, x.data):
        total, squares = Variable(f.full(0, DOUBLE)), Variable(f.full(0, DOUBLE))
        for offset in offsets:
            value = f.load(x.data + offset, mask).to(DOUBLE)
            total.value, squares.value = total.value + value, f.fma(value, value, squares.value)
        sums.add(f, group, [total.value, squares.value], channel, mask)


@Kernel
def set_coefficients(f: Builder, training: bool, *, sums: Sums, pixels: Real, layer: Layer, table: Table) -> None:
    """The table's rows are the mean, the scale, the bias, and one over the standard deviation."""
    count, momentum = f.splat(pixels), f.splat(layer.momentum)
    for channel, mask in f.vectors(table.channels):
        weight, bias, mean, variance = (f.load(each + channel, mask).to(DOUBLE) for each in layer[:4])
        if training:
            total, squares = sums.totals(f, channel, mask)
            before = mean, variance
            mean = total / count
            variance = f.max(squares / count - mean * mean, 0)
            for place, old, new in zip(layer[2:4], before, (mean, variance * count / (count - 1)), strict=True):
                f.store(place + channel, ((1 - momentum) * old + momentum * new).to(FLOAT), mask)
        inverse = 1 / f.sqrt(variance + f.splat(layer.eps))
        table.store(f, [mean, weight * inverse, bias, inverse], channel, mask)


@Kernel
def normalize(f: Builder, *, x: Images, groups: Int, table: Table, y: Floats) -> None:
    for _, channel, mask, offsets in _runs(f, x, groups, x.data, y):
        mean, scale, bias = table.load(f, 3, channel, mask)
        for offset in offsets:
            f.store(y + offset, f.fma(f.load(x.data + offset, mask) - mean, scale, bias), mask)


@Kernel
def add_gradients(f: Builder, activation: Activation, *, x: Images, dy: Floats, table: Table, sums: Sums) -> None:
    """Of the gradient, and of its product with the centred input. The activation's input is computed again."""
    for group, channel, mask, offsets in _runs(f, x, sums.groups, x.data, dy):
        mean, scale, bias = table.load(f, 3, channel, mask)
        total, products = Variable(f.full(0)), Variable(f.full(0))
        for offset in offsets:
            centred = f.load(x.data + offset, mask) - mean
            gradient = activation.pass_back(f, f.fma(centred, scale, bias), f.load(dy + offset, mask))
            total.value, products.value = total.value + gradient, f.fma(gradient, centred, products.value)
        sums.add(f, group, [total.value.to(DOUBLE), products.value.to(DOUBLE)], channel, mask)


@Kernel
def set_gradients(f: Builder, *, sums: Sums, share: Real, table: Table, out: Table) -> None:
    """The rows of `out` are the offset and the slope that `input_gradient` subtracts, then the layer's gradients.

    `share` is that of one pixel in the statistics.
    """
    for channel, mask in f.vectors(table.channels):
        inverse = table.load(f, 4, channel, mask)[3].to(DOUBLE)
        total, products = sums.totals(f, channel, mask)
        through_statistics = [total * f.splat(share), products * inverse * inverse * f.splat(share)]
        out.store(f, [*through_statistics, products * inverse, total], channel, mask)


@Kernel
def input_gradient(
    f: Builder, activation: Activation, *, x: Images, dy: Floats, groups: Int, table: Table, line: Table, dx: Floats
) -> None:
    for _, channel, mask, offsets in _runs(f, x, groups, x.data, dy, dx):
        (mean, scale, bias), (shift, slope) = table.load(f, 3, channel, mask), line.load(f, 2, channel, mask)
        for offset in offsets:
            centred = f.load(x.data + offset, mask) - mean
            gradient = activation.pass_back(f, f.fma(centred, scale, bias), f.load(dy + offset, mask))
            f.store(dx + offset, (gradient - f.fma(centred, slope, shift)) * scale, mask)


def _runs(f: Builder, x: Images, groups: Any, *arrays: Any) -> Iterator[tuple[Any, Any, Any, Iterator[Any]]]:
    """For each vector of channels in each run of pixels: its group, channel and mask, and its pixels' offsets."""

    def offsets(first: Any, stop: Any, channel: Any) -> Iterator[Any]:
        for pixel in f.range(first, f.min(first + _PIXELS, stop)):
            ahead = (first + _AHEAD * _PIXELS) * x.channels + channel * _PIXELS + (pixel - first) * f.lanes
            for array in arrays:
                f.prefetch(array + ahead)
            yield pixel * x.channels + channel

    for group in f.jobs(groups):
        start, stop = (x.pixels * each // groups for each in (group, group + 1))
        for first in f.range(start, stop, _PIXELS):
            for channel, mask in f.vectors(x.channels):
                yield group, channel, mask, offsets(first, stop, channel)
