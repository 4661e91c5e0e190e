"""The interface that native and browser GPUs share. All decisions are made in engine.py.

A shader's bindings are: 0, the call's words; 1, the status and then the results; 2, the state of paused cells; and from
3, the arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

from numpy.typing import NDArray

from oxteam.kernels.call import StopFlag

WORKGROUP = 64
MOST_CELLS = 65_535 * WORKGROUP
MOST_RESULT_BYTES = 2**24
HAS_RUN = 0x6F78


class Status(IntEnum):
    """The words before the results."""

    PAUSED = 0
    FAULTS = 1
    CODE = 2
    CELL = 3
    VALUE = 4
    MARK = 5  # set to HAS_RUN, as a GPU that dropped the work leaves zeros that look like results
    ITERATIONS = 6  # by the first cell of each workgroup, in all rounds
    UNDERFLOWED = 7
    ROUNDS = 8
    OUT_OF_RANGE = 9  # a function was given an argument that it cannot reduce accurately
    END = 10


@dataclass(frozen=True)
class Dispatch:
    title: str
    shader: str
    words: Sequence[int]
    arrays: Sequence[Any]  # from `upload`
    groups: int
    out_bytes: int
    state_bytes: int  # if any, it runs in rounds until no cell is paused or one has faulted
    max_rounds: int = 0  # 0: no limit


class Gpu(Protocol):
    buffer_bytes: int
    storage_buffers: int

    def upload(self, array: NDArray[Any], rows: Sequence[range]) -> Any:
        """A buffer of those rows, one run after another."""

    def run(self, dispatch: Dispatch, stop: StopFlag) -> bytes:
        """Returns binding 1. Raises `Declined` if the GPU fails."""
