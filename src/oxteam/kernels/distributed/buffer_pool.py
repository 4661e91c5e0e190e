"""Reuses the arrays of kept results, as touching fresh pages costs more than a stencil's arithmetic."""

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
                # Views count as references, so an array with no more than a fresh one has is unused.
                is_unused = sys.getrefcount(array) == sys.getrefcount(fresh)
                if is_unused and (array.shape, array.dtype) == (shape, fresh.dtype):
                    fresh = array
                    break
                self._arrays.append(array)
            self._arrays.append(fresh)
            return fresh
