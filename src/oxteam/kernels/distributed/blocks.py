"""An array as blocks of bytes, which travel by their hashes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_BYTES, _MOST_BYTES = 2**16, 2**22
_USUAL_COUNT = 512


def bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def block_bytes(array_bytes: int) -> int:
    return min(_MOST_BYTES, max(_LEAST_BYTES, 1 << (array_bytes // _USUAL_COUNT).bit_length()))


def cuts(array: NDArray[Any], rows: Iterable[range], whole: bool) -> Iterator[tuple[int, int]]:
    """The start and stop of each block that holds some of `rows`; if not `whole`, of just that part of it."""
    size, row_bytes = block_bytes(array.nbytes), array[:1].nbytes
    for run in rows:
        low, high = run.start * row_bytes, run.stop * row_bytes
        for start in range(low // size * size, high if low < high else 0, size):
            yield (start, min(start + size, array.nbytes)) if whole else (max(start, low), min(start + size, high))
