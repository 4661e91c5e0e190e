"""Ghost batch normalisation: one batch is normalised in groups, as if each group had been a batch of its own."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_LAYOUTS = {2: torch.contiguous_format, 4: torch.channels_last}  # by the number of dimensions
_LARGEST_GROUP = 2**30  # numbers, as offsets within a group are 32-bit


def ghost_batch_norm(
    x: torch.Tensor,
    groups: int,
    running: tuple[torch.Tensor, torch.Tensor] | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    """`F.batch_norm` in training mode on each of `groups` equal runs of `x`'s samples.

    `running` has the running means and variances, each (groups, channels). Each group updates its own row.
    """
    has_all = running is not None and weight is not None and bias is not None
    if has_all and x.is_cuda and _suits_kernels(x, groups) and _kernels_work(x.device):
        return _Fused.apply(x, weight, bias, running, momentum, eps)  # type: ignore[no-any-return]
    return by_group(x, groups, running, weight, bias, momentum, eps)


def by_group(
    x: torch.Tensor,
    groups: int,
    running: tuple[torch.Tensor, torch.Tensor] | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    """The plain version, for any device, type and layout."""
    rows: Any = zip(*running, strict=True) if running else [(None, None)] * groups
    parts = zip(x.chunk(groups), rows, strict=True)
    return torch.cat([F.batch_norm(part, mean, var, weight, bias, True, momentum, eps) for part, (mean, var) in parts])


def _suits_kernels(x: torch.Tensor, groups: int) -> bool:
    channels_last = x.ndim in _LAYOUTS and x.is_contiguous(memory_format=_LAYOUTS[x.ndim])
    return channels_last and x.dtype in _KERNEL_TYPES and x.numel() // groups < _LARGEST_GROUP


class _Fused(torch.autograd.Function):
    """Two kernels each way, however many groups there are."""

    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        running: tuple[torch.Tensor, torch.Tensor],
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        from oxteam.ops import ghost_norm_kernels

        y, statistics = ghost_norm_kernels.forward(x, weight, bias, *running, momentum, eps)
        context.save_for_backward(x, weight, statistics)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from oxteam.ops import ghost_norm_kernels

        x, weight, statistics = context.saved_tensors
        dy = dy.contiguous(memory_format=_LAYOUTS[x.ndim])
        return *ghost_norm_kernels.backward(dy, x, weight, statistics), None, None, None


@cache
def _kernels_work(device: torch.device) -> bool:
    """False where Triton cannot serve: it is absent on Windows, needs a C compiler, and drops old cards."""
    try:
        from oxteam.ops import ghost_norm_kernels

        x = torch.arange(32 * 64, dtype=torch.float32, device=device).view(32, 64).sin()
        one, running = x.new_ones(64), x.new_ones(2, 2, 64)
        y = ghost_norm_kernels.forward(x, one, one, running[0], running[1], 0.1, 1e-5)[0]
        return y.allclose(by_group(x, 2, None, one, one, 0.1, 1e-5), atol=1e-4)
    except Exception:
        return False
