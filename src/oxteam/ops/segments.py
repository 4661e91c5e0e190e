"""Sums of rows by segment, which come out the same to the bit on every run."""

import operator
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from oxteam.errors import UserError
from oxteam.ops import row_kernels  # noqa: F401  # it registers its operators


def segment_sum(values: torch.Tensor, index: torch.Tensor, segments: int) -> torch.Tensor:
    """Row `s` of the result is the sum of the rows of `values` whose `index` is `s`, or zeros if there are none.

    `index` may be in any order. The result is differentiable, and does not depend on the number of threads.
    """
    if not (isinstance(values, torch.Tensor) and isinstance(index, torch.Tensor)):
        raise UserError(f"segment_sum takes two tensors, not {type(values).__name__} and {type(index).__name__}.")
    if index.dtype not in (torch.int32, torch.int64) or values.ndim == 0 or index.shape != values.shape[:1]:
        raise UserError(
            f"index must hold an int32 or int64 for each row of values. It is {index.dtype} of shape "
            f"{tuple(index.shape)}, and values has shape {tuple(values.shape)}."
        )
    if index.device != values.device:
        raise UserError(f"values is on {values.device} and index on {index.device}. Move them to one device.")
    if not hasattr(segments, "__index__") or segments < 0:
        raise UserError(f"segments must be a whole number of 0 or more, not {segments!r}.")
    return torch.ops.oxteam.segment_sum(values, index, operator.index(segments))  # type: ignore[no-any-return]


def has_kernels(like: torch.Tensor) -> bool:
    """Whether the operators of `row_kernels` serve such a tensor."""
    return like.is_cpu and like.dtype in (torch.float32, torch.float64)


def first_outside(index: torch.Tensor, size: int) -> int | None:
    """The flat position of the first entry that is not in `range(size)`."""
    if not index.numel():
        return None
    least, most = index.aminmax()
    return None if least >= 0 and most < size else int(((index < 0) | (index >= size)).flatten().nonzero()[0])


class Segments:
    """An index that is known to be in range, for summing by again and again."""

    def __init__(self, index: torch.Tensor, count: int) -> None:
        self.index, self._count = index.long().contiguous(), count

    def add(self, sums: torch.Tensor, values: torch.Tensor) -> None:
        if has_kernels(values):
            torch.ops.oxteam.scatter_add(sums, values, self.index)
        elif values.is_floating_point() and values.device.type in ("cpu", "cuda"):
            order, starts = self._sorted  # index_add_ uses atomics on a GPU, whose order varies
            sums += F.embedding_bag(order, values, starts, mode="sum")
        else:
            sums.index_add_(0, self.index, values)

    @cached_property
    def _sorted(self) -> tuple[torch.Tensor, torch.Tensor]:
        ordered, order = self.index.sort(stable=True)
        return order, torch.searchsorted(ordered, torch.arange(self._count, device=ordered.device))


def _zeros(values: torch.Tensor, index: torch.Tensor, segments: int) -> torch.Tensor:
    return values.new_zeros(segments, *values.shape[1:])


def _sum(values: torch.Tensor, index: torch.Tensor, segments: int) -> torch.Tensor:
    if (at := first_outside(index, segments)) is not None:
        raise UserError(f"index[{at}] is {int(index[at])}, but there are {segments} segments, numbered from 0.")
    sums = _zeros(values, index, segments)
    if values.numel():
        Segments(index, segments).add(sums.view(segments, -1), values.detach().reshape(len(values), -1).contiguous())
    return sums


def _keep_index(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor, int], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _spread(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return gradient.index_select(0, *ctx.saved_tensors), None, None


_library = torch.library.Library("oxteam", "FRAGMENT")
_library.define("segment_sum(Tensor values, Tensor index, SymInt segments) -> Tensor")
_library.impl("segment_sum", _sum, "CompositeExplicitAutograd")
torch.library.register_fake("oxteam::segment_sum", _zeros, lib=_library)
torch.library.register_autograd("oxteam::segment_sum", _spread, setup_context=_keep_index, lib=_library)
