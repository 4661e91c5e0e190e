"""`(x - shift) * scale` by channel, which every operator comes down to: picks the kernel for a device and layout.

On one image, checks and choices would take a quarter of the time, so they are made once for each kind of call.
"""

import itertools
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any

import torch

from oxteam.ops import arguments, cpu_kernels
from oxteam.ops.layouts import Layout, layout_of

Fill = Callable[[torch.Tensor, torch.Tensor], object]

_TRITON_IMAGE = 2**30  # numbers, as offsets within an image are 32-bit


def result_type(x: torch.Tensor) -> torch.dtype:
    return torch.float32 if x.dtype == torch.uint8 else x.dtype


def empty_result(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.uint8 and (x.is_contiguous() or x.movedim(-3, -1).is_contiguous()):
        return torch.empty_like(x)
    return torch.empty_like(x, dtype=result_type(x), memory_format=torch.contiguous_format)


def standardise(x: torch.Tensor, mean: Any, std: Any, out: torch.Tensor | None) -> torch.Tensor:
    """`(x - mean) / std` for (N)CHW `x`, in which a byte counts as a share of 255. `mean` and `std` are hashable."""
    if out is None:
        out = empty_result(x)
    else:
        torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old content
        if x.untyped_storage() is out.untyped_storage() and not x.is_set_to(out):
            x = x.clone()
    prepared(x.shape, x.stride(), out.stride(), x.dtype, x.device, mean, std)(x.resolve_neg(), out)
    return out


@lru_cache(256)
def prepared(
    shape: torch.Size,
    strides: tuple[int, ...],
    out_strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    mean: Any,
    std: Any,
) -> Fill:
    """A function of `x` and `out`, for tensors of just this kind."""
    factors = _factors(*arguments.statistics(mean, std, shape[-3]), shape[-3], dtype, device)
    source, target = layout_of(shape, strides), layout_of(shape, out_strides)
    if shape.numel() and source and target and (source is target or target is Layout.PLANES):
        if device.type == "cpu" and dtype in cpu_kernels.TYPES:
            return cpu_kernels.prepare(shape, dtype, factors, source, target)
        if device.type == "cuda" and shape[-3:].numel() < _TRITON_IMAGE and (kernels := _triton_kernels(device)):
            return partial(_on_its_gpu, kernels.prepare(shape, factors, source, target))
    return partial(_in_plain_torch, *factors[:, :, None, None])


@lru_cache(64)
def _factors(
    mean: arguments.Numbers, std: arguments.Numbers, channels: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Each channel's shift, then each one's scale."""
    unit = 255 if dtype == torch.uint8 else 1
    rows = [unit * value for value in mean], [1 / (unit * value) for value in std]
    precision = torch.promote_types(dtype, torch.float32)
    return torch.tensor([row * channels if len(row) == 1 else row for row in rows], dtype=precision, device=device)


def _in_plain_torch(shift: torch.Tensor, scale: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
    if shift.dtype == out.dtype:
        torch.sub(x, shift, out=out).mul_(scale)
    else:
        out.copy_((x - shift) * scale)  # half precision is rounded once


def _on_its_gpu(fill: Fill, x: torch.Tensor, out: torch.Tensor) -> None:
    with torch.cuda.device(x.get_device()):
        fill(x, out)


@cache
def _triton_kernels(device: torch.device) -> ModuleType | None:
    """None where Triton cannot serve: it is absent on Windows, needs a C compiler, and drops old cards.

    Each kernel must first give a known result on this card.
    """
    try:
        from oxteam.ops import triton_kernels

        x = torch.arange(48, dtype=torch.float32, device=device).view(3, 4, 4)
        factors = _factors((1.0, 2.0, 3.0), (0.5,), 3, x.dtype, device)
        laid_out = {Layout.PLANES: x, Layout.INTERLEAVED: x.movedim(0, -1).contiguous().movedim(-1, 0)}
        for target, source in itertools.combinations_with_replacement(Layout, 2):
            out = torch.zeros_like(laid_out[target])
            _on_its_gpu(triton_kernels.prepare(x.shape, factors, source, target), laid_out[source], out)
            if not out.equal(2 * (x - factors[0].view(3, 1, 1))):
                return None
        return triton_kernels
    except Exception:
        return None
