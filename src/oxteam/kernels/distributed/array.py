"""An array as the driver tracks it: who holds which rows, and how to recompute lost ones."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels.call import Call
from oxteam.kernels.distributed import blocks
from oxteam.kernels.distributed.messages import ArraySpec
from oxteam.kernels.distributed.partition import Partition
from oxteam.kernels.distributed.worker_proxy import WorkerProxy
from oxteam.kernels.spans import Spans
from oxteam.team.transfer.blob_store import digest_of

_keys = itertools.count()


@dataclass(frozen=True)
class Lineage:
    call: Call
    inputs: Sequence["DistributedArray"]
    backend: str
    seconds: float = 0.0  # how long recomputing it from the start would take
    held_bytes: int = 0  # the copies of inputs that the driver keeps for recomputing it


@dataclass(eq=False)
class DistributedArray:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_kept: bool
    key: int = field(default_factory=lambda: next(_keys))  # greater than the keys of its lineage's inputs
    holders: dict[WorkerProxy | None, Spans] = field(default_factory=dict)  # None is the driver
    lineage: Lineage | None = None  # None if the driver has every row
    partition: Partition | None = None
    is_released: bool = False
    _digests: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        made = cls(array.shape, array.dtype, is_kept=False, holders={None: Spans.of((0, len(array)))})
        made.local = array
        return made

    @cached_property
    def local(self) -> NDArray[Any]:
        """The driver's copy. Only the rows that the driver holds are valid."""
        return np.empty(self.shape, self.dtype)

    @property
    def rows(self) -> Spans:
        return Spans.of((0, self.shape[0]))

    @cached_property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape[1:])) * self.dtype.itemsize

    @property
    def spec(self) -> ArraySpec:
        return ArraySpec(self.key, self.shape, self.dtype.name, self.is_kept)

    @property
    def is_all_local(self) -> bool:
        return not self.rows - self.held_by(None)

    def held_by(self, host: WorkerProxy | None) -> Spans:
        return self.holders.get(host, Spans()) if host is None or host.is_alive else Spans()

    def add(self, host: WorkerProxy | None, rows: Spans) -> None:
        self.holders[host] = self.held_by(host) | rows

    def lost(self, wanted: Spans) -> Spans:
        return wanted - Spans.union(map(self.held_by, list(self.holders)))

    def blocks(self, rows: Iterable[range]) -> list[tuple[int, str, memoryview]]:
        """The offset, hash and content of each block that holds some of `rows`."""
        content, found = blocks.bytes_of(self.local), []
        for start, stop in blocks.cuts(self.local, rows, whole=True):
            if start not in self._digests:
                self._digests[start] = digest_of(content[start:stop])
            found.append((start, self._digests[start], content[start:stop]))
        return found

    def release(self) -> None:
        """Free its rows, unless they cannot be recomputed: results derived from it may still need them."""
        self.is_released = True
        for host in list(self.holders):
            if host is not None:
                del self.holders[host]
                host.drop(self.key)
        if self.lineage is not None:
            self.holders.pop(None, None)
            vars(self).pop("local", None)
