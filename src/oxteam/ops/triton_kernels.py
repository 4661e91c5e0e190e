"""Triton kernels for `(x - shift) * scale`. A program takes one block of one image, so its offsets fit 32 bits."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from oxteam.ops.layouts import Layout

BLOCK = 1024


def prepare(
    shape: torch.Size, factors: torch.Tensor, source: Layout, target: Layout
) -> Callable[[torch.Tensor, torch.Tensor], object]:
    """A function of `x` and `out`, with nothing left to work out."""
    channels, height, width = shape[-3:]
    pixels, images = height * width, shape[:-3].numel()
    shift, scale = factors.unbind()
    if source is Layout.PLANES:
        launch = planes[(images * channels * -(-pixels // BLOCK),)]
    elif target is Layout.INTERLEAVED:
        launch = interleaved[(images * -(-pixels * channels // BLOCK),)]
    else:
        launch = interleaved_to_planes[(images * -(-pixels // BLOCK),)]
    return lambda x, out: launch(x, shift, scale, out, pixels, channels, BLOCK)


@triton.jit
def planes(
    x: tensor, shift: tensor, scale: tensor, out: tensor, pixels: tensor, channels: constexpr, block: constexpr
) -> None:
    blocks = tl.cdiv(pixels, block)
    plane = tl.program_id(0) // blocks
    at = tl.program_id(0) % blocks * block + tl.arange(0, block)
    start, channel = plane.to(tl.int64) * pixels, plane % channels
    values = tl.load(x + start + at, at < pixels).to(shift.dtype.element_ty)
    tl.store(out + start + at, (values - tl.load(shift + channel)) * tl.load(scale + channel), at < pixels)


@triton.jit
def interleaved(
    x: tensor, shift: tensor, scale: tensor, out: tensor, pixels: tensor, channels: constexpr, block: constexpr
) -> None:
    numbers = pixels * channels
    blocks = tl.cdiv(numbers, block)
    at = tl.program_id(0) % blocks * block + tl.arange(0, block)
    start, channel = (tl.program_id(0) // blocks).to(tl.int64) * numbers, at % channels
    values = tl.load(x + start + at, at < numbers).to(shift.dtype.element_ty)
    tl.store(out + start + at, (values - tl.load(shift + channel)) * tl.load(scale + channel), at < numbers)


@triton.jit
def interleaved_to_planes(
    x: tensor, shift: tensor, scale: tensor, out: tensor, pixels: tensor, channels: constexpr, block: constexpr
) -> None:
    blocks = tl.cdiv(pixels, block)
    at = tl.program_id(0) % blocks * block + tl.arange(0, block)
    start = (tl.program_id(0) // blocks).to(tl.int64) * pixels * channels
    for channel in range(channels):  # later channels find their bytes in the cache
        values = tl.load(x + start + channel + at * channels, at < pixels).to(shift.dtype.element_ty)
        values = (values - tl.load(shift + channel)) * tl.load(scale + channel)
        tl.store(out + start + channel * pixels + at, values, at < pixels)
