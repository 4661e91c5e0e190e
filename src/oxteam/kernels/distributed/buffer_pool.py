"""Arrays for kept results. Fresh pages cost more than a stencil's arithmetic, so a step reuses an earlier one's."""

import sys
import threading
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_REMEMBERED = 3


class BufferPool:
    def __init__(self) -> None:
        self._arrays, self._lock = deque[NDArray[Any]](maxlen=_REMEMBERED), threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        with self._lock:
            fresh = np.empty(shape, dtype)
            for _ in range(len(self._arrays)):
                array = self._arrays.popleft()
                # Every view and buffer of an array counts among its references.
                if (array.shape, array.dtype) == (shape, fresh.dtype) and sys.getrefcount(array) == sys.getrefcount(
                    fresh
                ):
                    fresh = array
                    break
                self._arrays.append(array)
            self._arrays.append(fresh)
            return fresh
