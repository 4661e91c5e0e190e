"""A result that stays where it was computed."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels.distributed.array import DistributedArray
from oxteam.kernels.distributed.devices import DeviceRegistry
from oxteam.kernels.distributed.lineage import collect


class RemoteArray:
    """What a kernel gives with `keep=True`. Pass it to another kernel, or call `numpy()`."""

    def __init__(self, array: DistributedArray, registry: DeviceRegistry) -> None:
        self._array, self._registry = array, registry
        weakref.finalize(self, array.release).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numpy(self) -> NDArray[Any]:
        """A copy of it, fetched from the workers."""
        return collect(self._array, self._registry).copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"RemoteArray(shape={self.shape}, dtype={self.dtype})"

    def _array_for(self, registry: DeviceRegistry) -> DistributedArray:
        return self._array if registry is self._registry else DistributedArray.of(collect(self._array, self._registry))
