"""Triton kernels for ghost batch normalisation of a tensor whose memory is laid out as (groups, rows, channels).

A program takes one block of channels in one part of one group's rows. The first kernel of each pair writes that part's
two sums, and the second adds the parts up in a fixed order, so the result is the same on every run.
"""

import torch
import triton
import triton.language as tl

ROWS, CHANNELS = tl.constexpr(32), tl.constexpr(64)  # of a tile
_PROGRAMS = 2048  # enough to fill the largest cards several times over
_MOST_PARTS = 128  # every program reads all the parts' sums
_LEAST_ROWS = 128  # of a part


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    running_mean: torch.Tensor,
    running_var: torch.Tensor,
    momentum: float,
    eps: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and each group's mean and inverse deviation as (groups, 2, channels)."""
    grid, rows, channels = _grid(x, groups := len(running_mean))
    sums = x.new_empty((groups, grid[1], 2, channels), dtype=torch.float32)
    y, statistics = torch.empty_like(x), sums.new_empty((groups, 2, channels))
    running = running_mean, running_var, running_mean.stride(0), momentum
    sum_inputs[grid](x, sums, rows, channels)
    normalize[grid](x, sums, weight, bias, y, statistics, *running, eps, rows, channels)
    return y, statistics


def backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, statistics: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of `x`, the weight and the bias."""
    grid, rows, channels = _grid(x, groups := len(statistics))
    sums, dx = statistics.new_empty((groups, grid[1], 2, channels)), torch.empty_like(x)
    sum_gradients[grid](dy, x, statistics, sums, rows, channels)
    input_gradient[grid](dy, x, statistics, sums, weight, dx, rows, channels)
    of_bias, of_weight = sums.sum((0, 1)).unbind()
    return dx, of_weight, of_bias


def _grid(x: torch.Tensor, groups: int) -> tuple[tuple[int, int, int], int, int]:
    channels = x.shape[1]
    rows, blocks = x.numel() // (groups * channels), -(-channels // CHANNELS.value)
    parts = max(1, min(_PROGRAMS // (groups * blocks), rows // _LEAST_ROWS, _MOST_PARTS))
    return (blocks, parts, groups), rows, channels


@triton.jit
def _place(rows: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's channels, the offset of its group, and the start and end of its rows."""
    length = tl.cdiv(tl.cdiv(rows, tl.num_programs(1)), ROWS) * ROWS
    first = tl.program_id(1) * length
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    return channel, tl.program_id(2).to(tl.int64) * rows * channels, first, tl.minimum(first + length, rows)


@triton.jit
def _tile(first: tl.tensor, end: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    row = first + tl.arange(0, ROWS)
    return row[:, None] * channels + channel[None, :], (row < end)[:, None] & (channel < channels)[None, :]


@triton.jit
def _store_sums(sums: tl.tensor, one: tl.tensor, other: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> None:
    at = sums + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 2 * channels + channel
    tl.store(at, tl.sum(one, 0), channel < channels)
    tl.store(at + channels, tl.sum(other, 0), channel < channels)


@triton.jit
def _means(sums: tl.tensor, rows: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    parts = tl.num_programs(1)
    one, other = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in range(0, parts, ROWS):
        part = first + tl.arange(0, ROWS)
        at = sums + (tl.program_id(2) * parts + part[:, None]) * 2 * channels + channel[None, :]
        inside = (part < parts)[:, None] & (channel < channels)[None, :]
        one += tl.load(at, inside, 0.0)
        other += tl.load(at + channels, inside, 0.0)
    return tl.sum(one, 0) / rows, tl.sum(other, 0) / rows


@triton.jit
def _of_channel(values: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(values + channel, channel < channels, 0.0).to(tl.float32)


@triton.jit
def _origin(x: tl.tensor, rows: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """A rough mean, from rows spread over the group. Sums are taken about it, or a large mean would cancel digits."""
    row = tl.arange(0, ROWS).to(tl.int64) * rows // ROWS
    values = tl.load(x + row[:, None] * channels + channel[None, :], (channel < channels)[None, :], 0.0)
    return tl.sum(values.to(tl.float32), 0) / ROWS


@triton.jit(do_not_specialize=["rows"])
def sum_inputs(x: tl.tensor, sums: tl.tensor, rows: tl.tensor, channels: tl.tensor) -> None:
    channel, group, start, end = _place(rows, channels)
    origin = _origin(x + group, rows, channel, channels)
    total, squares = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in tl.range(start, end, ROWS, num_stages=3):
        at, inside = _tile(first, end, channel, channels)
        values = tl.where(inside, tl.load(x + group + at, inside).to(tl.float32) - origin[None, :], 0.0)
        total += values
        squares += values * values
    _store_sums(sums, total, squares, channel, channels)


@triton.jit(do_not_specialize=["rows", "running_stride", "running_mean", "running_var"])
def normalize(
    x: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    running_stride: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
) -> None:
    channel, group, start, end = _place(rows, channels)
    offset, square = _means(sums, rows, channel, channels)
    mean, variance = _origin(x + group, rows, channel, channels) + offset, square - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)  # keeps a NaN, which `maximum` would not
    inverse = 1 / tl.sqrt(variance + eps)
    if tl.program_id(1) == 0:
        exists, own = channel < channels, tl.program_id(2) * running_stride + channel
        tl.store(statistics + tl.program_id(2) * 2 * channels + channel, mean, exists)
        tl.store(statistics + (tl.program_id(2) * 2 + 1) * channels + channel, inverse, exists)
        unbiased = variance * rows / (rows - 1)
        tl.store(running_mean + own, (1 - momentum) * tl.load(running_mean + own, exists) + momentum * mean, exists)
        tl.store(running_var + own, (1 - momentum) * tl.load(running_var + own, exists) + momentum * unbiased, exists)
    scale, shift = inverse * _of_channel(weight, channel, channels), _of_channel(bias, channel, channels)
    for first in tl.range(start, end, ROWS, num_stages=3):
        at, inside = _tile(first, end, channel, channels)
        centred = tl.load(x + group + at, inside).to(tl.float32) - mean[None, :]
        tl.store(y + group + at, centred * scale[None, :] + shift[None, :], inside)


@triton.jit
def _saved(statistics: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    own = statistics + tl.program_id(2) * 2 * channels
    return _of_channel(own, channel, channels), _of_channel(own + channels, channel, channels)


@triton.jit(do_not_specialize=["rows"])
def sum_gradients(
    dy: tl.tensor, x: tl.tensor, statistics: tl.tensor, sums: tl.tensor, rows: tl.tensor, channels: tl.tensor
) -> None:
    channel, group, start, end = _place(rows, channels)
    mean, inverse = _saved(statistics, channel, channels)
    total, products = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in tl.range(start, end, ROWS, num_stages=3):
        at, inside = _tile(first, end, channel, channels)
        gradient = tl.load(dy + group + at, inside, 0.0).to(tl.float32)
        total += gradient
        products += gradient * (tl.load(x + group + at, inside, 0.0).to(tl.float32) - mean[None, :])
    _store_sums(sums, total, products * inverse[None, :], channel, channels)


@triton.jit(do_not_specialize=["rows"])
def input_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
) -> None:
    channel, group, start, end = _place(rows, channels)
    mean, inverse = _saved(statistics, channel, channels)
    average, slope = _means(sums, rows, channel, channels)
    scale, slope = inverse * _of_channel(weight, channel, channels), slope * inverse
    for first in tl.range(start, end, ROWS, num_stages=3):
        at, inside = _tile(first, end, channel, channels)
        centred = tl.load(x + group + at, inside).to(tl.float32) - mean[None, :]
        gradient = tl.load(dy + group + at, inside).to(tl.float32)
        tl.store(dx + group + at, (gradient - average[None, :] - centred * slope[None, :]) * scale[None, :], inside)
