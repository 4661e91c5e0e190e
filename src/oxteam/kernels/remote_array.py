"""A result that stays where it was computed."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels.distributed.array import Stock
from oxteam.kernels.distributed.devices import Roster
from oxteam.kernels.distributed.lineage import bring_home


class Held:
    """What a kernel gives with `keep=True`. Pass it to another kernel, or call `numpy()`."""

    def __init__(self, stock: Stock, roster: Roster) -> None:
        self._stock, self._roster = stock, roster
        weakref.finalize(self, stock.release).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stock.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._stock.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numpy(self) -> NDArray[Any]:
        """A copy of it, fetched from the workers."""
        return bring_home(self._stock, self._roster).copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"Held(shape={self.shape}, dtype={self.dtype})"

    def _stock_for(self, roster: Roster) -> Stock:
        return self._stock if roster is self._roster else Stock.of(bring_home(self._stock, self._roster))
