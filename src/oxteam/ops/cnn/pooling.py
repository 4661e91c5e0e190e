"""`max_pool2d` with channels last. It keeps one byte for each result, where torch keeps eight and the input."""

from collections.abc import Iterator
from typing import Any

import torch

from oxteam.ops.cnn import batch_norm, support
from oxteam.ops.cnn.codegen.builder import Builder
from oxteam.ops.cnn.codegen.kernel import Bytes, Kernel
from oxteam.ops.cnn.codegen.values import Variable
from oxteam.ops.cnn.operands import Images, Window, empty, empty_images

_MOST_TAPS = 127
_FEWEST_CHANNELS = 8


def try_max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> torch.Tensor | None:
    """`F.max_pool2d`. None where torch's own should run, as it should to report any mistake."""
    if ceil_mode or return_indices or support.pair(dilation) != (1, 1) or not support.accepts(input):
        return None
    size, steps, margins = (
        support.pair(kernel_size),
        support.pair(kernel_size if stride is None else stride),
        support.pair(padding),
    )
    if not (size and steps and margins and input.is_contiguous(memory_format=torch.channels_last)):
        return None
    if min(*size, *steps) < 1 or not all(0 <= margin <= side // 2 for margin, side in zip(margins, size, strict=True)):
        return None
    window = Window(*size, *steps, *margins)
    if input.numel() < batch_norm.FEWEST_VALUES or input.shape[1] < _FEWEST_CHANNELS:
        return None
    if size[0] * size[1] > _MOST_TAPS or min(window.slid_over(*input.shape[2:])) < 1:
        return None
    return _MaxPool.apply(input, window)  # type: ignore[no-any-return]


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, window: Window) -> torch.Tensor:
        y = Images.of(empty_images(len(x), x.shape[1], *window.slid_over(*x.shape[2:])))
        winners = empty(*y[1:], dtype=torch.int8)
        _pool.run(torch.get_num_threads(), x=Images.of(x), window=window, y=y, winners=winners)
        ctx.save_for_backward(winners)
        ctx.window, ctx.shape = window, x.shape
        return y.data  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        (winners,), window, dx = ctx.saved_tensors, ctx.window, empty_images(*ctx.shape)
        if support.accepts_gradient(dy):
            _pass_back.run(torch.get_num_threads(), dy=Images.of(dy), window=window, dx=Images.of(dx), winners=winners)
            return dx, None
        taps = winners.permute(0, 3, 1, 2).long()
        rows = torch.arange(dy.shape[2], device="cpu")[:, None] * window.row_step - window.top + taps // window.width
        columns = torch.arange(dy.shape[3], device="cpu") * window.column_step - window.left + taps % window.width
        geometry = window[:2], window[2:4], window[4:], (1, 1), False
        return torch.ops.aten.max_pool2d_with_indices_backward(dy, dx, *geometry, rows * dx.shape[3] + columns), None


@Kernel
def _pool(f: Builder, *, x: Images, window: Window, y: Images, winners: Bytes) -> None:
    """As in torch, the first of equal values wins, and so does the last NaN."""
    for line in f.jobs(y.batch * y.height):
        image, row = line // y.height, line % y.height
        for column in f.range(0, y.width):
            top, left = row * window.row_step - window.top, column * window.column_step - window.left
            first = f.max(0 - top, 0) * window.width + f.max(0 - left, 0)
            for channel, mask in f.vectors(y.channels):
                best, winner = Variable(f.full(-torch.inf)), Variable(f.splat(f.as_byte(first)))
                for tap, pixel in _taps(f, x, window, image, row, column):
                    f.prefetch(pixel + channel + 8 * x.channels)
                    value = f.load(pixel + channel, mask)
                    wins = (value > best.value) | value.is_nan()
                    best.value, winner.value = f.select(wins, value, best.value), f.select(wins, tap, winner.value)
                offset = y.offset(image, row, column) + channel
                f.store(y.data + offset, best.value, mask)
                f.store(winners + offset, winner.value, mask)


@Kernel
def _pass_back(f: Builder, *, dy: Images, window: Window, dx: Images, winners: Bytes) -> None:
    for image in f.jobs(dy.batch):
        cleared = Variable(f.integer(0))  # rows, each just before its first use, so that it is then in the cache
        for row in f.range(0, dy.height):
            reached = f.min(row * window.row_step - window.top + window.height, dx.height)
            needed = f.select(row.equals(dy.height - 1), dx.height, reached)
            for offset, mask in f.vectors((needed - cleared.value) * dx.width * dx.channels):
                f.store(dx.at(image, cleared.value, 0) + offset, f.full(0), mask)
            cleared.value = needed
            for column in f.range(0, dy.width):
                for channel, mask in f.vectors(dy.channels):
                    offset = dy.offset(image, row, column) + channel
                    gradient, winner = f.load(dy.data + offset, mask), f.load(winners + offset, mask)
                    for tap, pixel in _taps(f, dx, window, image, row, column):
                        total = f.load(pixel + channel, mask) + f.select(winner.equals(tap), gradient, 0)
                        f.store(pixel + channel, total, mask)


def _taps(f: Builder, x: Images, window: Window, image: Any, row: Any, column: Any) -> Iterator[tuple[Any, Any]]:
    """For one result, the number of each tap that falls inside the image, as a vector of bytes, and its pixel."""
    top, left = row * window.row_step - window.top, column * window.column_step - window.left
    for down in f.range(f.max(0 - top, 0), f.min(x.height - top, window.height)):
        for across in f.range(f.max(0 - left, 0), f.min(x.width - left, window.width)):
            yield f.splat(f.as_byte(down * window.width + across)), x.at(image, top + down, left + across)
