"""The two orders in memory that the kernels know."""

from collections.abc import Sequence
from enum import Enum


class Layout(Enum):
    PLANES = "(N)CHW"
    INTERLEAVED = "(N)HWC"


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout | None:
    """Of an (N)CHW tensor. None if it has gaps, repeats or another order."""
    for layout, fastest_first in ((Layout.PLANES, (-1, -2, -3, -4)), (Layout.INTERLEAVED, (-3, -1, -2, -4))):
        step = 1
        for axis in fastest_first[: len(shape)]:
            if shape[axis] != 1 and strides[axis] != step:
                break
            step *= shape[axis]
        else:
            return layout
    return None
