"""Numba kernels for `(x - shift) * scale`. Each is compiled on first use, and cached on disk.

A kernel is a C function of a range of pixels and a task. Inner loops count from zero over slices, which is what lets
LLVM vectorise them.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba import carray, types
from numba.np.unsafe import ndarray

from oxteam.ops import threads
from oxteam.ops.layouts import Layout
from oxteam.ops.vectors import LINE, PIXELS, fence, pointer, scale_line, spread_pixels

to_fixed_tuple: Any = ndarray.to_fixed_tuple

TYPES = {torch.uint8: np.uint8, torch.float32: np.float32, torch.float64: np.float64}
_GRAIN = 65_536  # numbers; fewer do not repay waking a thread
_RUN = 1024  # numbers that stay in the first-level cache
_STREAMED_BYTES = 16 << 20  # a result this large and its input would push each other out of the cache
_Task = ctypes.c_int64 * 7
_X, _OUT, _FACTORS, _RUN_LENGTH, _CHANNELS, _PIXELS, _STREAMED = range(7)
_SIGNATURE = types.void(types.int64, types.int64, types.CPointer(types.int64))


def prepare(
    shape: torch.Size, dtype: torch.dtype, factors: torch.Tensor, source: Layout, target: Layout
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """A function of `x` and `out`, with nothing left to work out."""
    channels, height, width = shape[-3:]
    repeated = factors.repeat(1, max(1, _RUN // channels // 64 * 64 or _RUN // channels))  # to line up with pixels
    spreads = source is not target and dtype == torch.uint8 and 2 <= channels <= 4
    kernel = _compiled(source, target, dtype, channels if spreads else 0).address
    streamed = shape.numel() * dtype.itemsize >= _STREAMED_BYTES
    constants = repeated.shape[1], channels, height * width, streamed
    pixels, grain = shape.numel() // channels, 1 + _GRAIN // channels

    def fill(x: torch.Tensor, out: torch.Tensor) -> None:
        threads.spread(kernel, pixels, grain, _Task(x.data_ptr(), out.data_ptr(), repeated.data_ptr(), *constants))

    return fill


@cache
def _compiled(source: Layout, target: Layout, dtype: torch.dtype, few_channels: int) -> Any:
    given: Any = TYPES[dtype]
    made: Any = np.float64 if dtype == torch.float64 else np.float32
    size, floats = np.dtype(made).itemsize, given is made

    def planes(begin: int, end: int, task: Any) -> None:
        channels, pixels, streamed = task[_CHANNELS], task[_PIXELS], task[_STREAMED]
        factors = carray(pointer(task[_FACTORS]), (2, task[_RUN_LENGTH]), made)
        at, end = begin * channels, end * channels  # any cut of the numbers will do
        while at < end:
            plane = at // pixels
            length = min(end, (plane + 1) * pixels) - at
            shift, scale = factors[0, plane % channels], factors[1, plane % channels]
            x, out = carray(pointer(task[_X]), end, given)[at:], carray(pointer(task[_OUT]), end, made)[at:]
            from_byte, to_byte = task[_X] + at * size, task[_OUT] + at * size
            head = min(length, (-to_byte & (LINE - 1)) // size) if floats else length
            lines = (length - head) * size // LINE
            for i in range(head):
                out[i] = (made(x[i]) - shift) * scale
            for offset in range(head * size, head * size + lines * LINE, LINE):
                if streamed:
                    scale_line(from_byte + offset, to_byte + offset, shift, scale, True)
                else:
                    scale_line(from_byte + offset, to_byte + offset, shift, scale, False)
            for i in range(head + lines * LINE // size, length):
                out[i] = (made(x[i]) - shift) * scale
            at += length
        fence()

    def interleaved(begin: int, end: int, task: Any) -> None:
        run, channels = task[_RUN_LENGTH], task[_CHANNELS]
        factors = carray(pointer(task[_FACTORS]), (2, run), made)
        shift, scale = factors[0], factors[1]
        for at in range(begin * channels, end * channels, run):
            x = carray(pointer(task[_X]), end * channels, given)[at:]
            out = carray(pointer(task[_OUT]), end * channels, made)[at:]
            for i in range(min(run, len(x))):
                out[i] = (made(x[i]) - shift[i]) * scale[i]

    def interleaved_to_planes(begin: int, end: int, task: Any) -> None:
        channels, pixels = few_channels or task[_CHANNELS], task[_PIXELS]
        factors = carray(pointer(task[_FACTORS]), (2, task[_RUN_LENGTH]), made)
        whole = (end // pixels + 1) * channels * pixels
        at, longest = begin, pixels if few_channels else _RUN
        while at < end:
            image, first = divmod(at, pixels)
            start, length = image * channels * pixels + first, min(end - at, pixels - first, longest)
            done = 0
            if few_channels:
                shifts, scales = to_fixed_tuple(factors[0], few_channels), to_fixed_tuple(factors[1], few_channels)
                from_byte, to_byte = task[_X] + at * channels, task[_OUT] + start * size
                done = length // PIXELS * PIXELS
                for i in range(0, done, PIXELS):
                    spread_pixels(from_byte + i * few_channels, to_byte + i * size, pixels * size, shifts, scales)
            for channel in range(channels):
                x = carray(pointer(task[_X]), whole, given)[at * channels + channel :]
                out = carray(pointer(task[_OUT]), whole, made)[start + channel * pixels :]
                shift, scale = factors[0, channel], factors[1, channel]
                for i in range(done, length):
                    out[np.uint64(i)] = (made(x[np.uint64(i * channels)]) - shift) * scale
            at += length

    kernel = interleaved_to_planes if source is not target else planes if source is Layout.PLANES else interleaved
    return compile_kernel(kernel)


def compile_kernel(kernel: Callable[[int, int, Any], None]) -> Any:
    """A C function, whose `address` is for `threads.spread`."""
    try:
        return numba.cfunc(_SIGNATURE, cache=True, error_model="numpy")(kernel)
    except (RuntimeError, OSError):  # no folder can be written to
        return numba.cfunc(_SIGNATURE, error_model="numpy")(kernel)
