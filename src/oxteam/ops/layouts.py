"""The two orders in memory that the kernels know."""

from collections.abc import Sequence
from enum import Enum

import torch


class Layout(Enum):
    PLANES = "(N)CHW"
    INTERLEAVED = "(N)HWC"


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout | None:
    """Of an (N)CHW tensor. None if it has gaps, repeats or another order."""
    like = torch.empty_strided(shape, strides, device="meta")
    if like.is_contiguous():
        return Layout.PLANES
    return Layout.INTERLEAVED if like.movedim(-3, -1).is_contiguous() else None
