"""An array as the caller knows it: who holds which rows, and how to make again those that are lost."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels.call import Call
from oxteam.kernels.distributed import blocks
from oxteam.kernels.distributed.messages import Slot
from oxteam.kernels.distributed.partition import Bands
from oxteam.kernels.spans import Spans
from oxteam.team.transfer.blob_store import digest_of

if TYPE_CHECKING:
    from oxteam.kernels.distributed.worker_proxy import Outpost

_keys = itertools.count()


@dataclass(frozen=True)
class Recipe:
    call: Call
    inputs: Sequence["Stock"]
    backend: str
    seconds: float = 0.0  # that making it again from the start would take
    held_bytes: int = 0  # that the caller holds for the sake of that


@dataclass(eq=False)
class Stock:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_kept: bool
    key: int = field(default_factory=lambda: next(_keys))  # greater than those of its recipe's inputs
    holders: dict["Outpost | None", Spans] = field(default_factory=dict)  # None is the caller
    recipe: Recipe | None = None  # None: the caller has every row
    bands: Bands | None = None
    is_released: bool = False
    _digests: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        stock = cls(array.shape, array.dtype, is_kept=False, holders={None: Spans.of((0, len(array)))})
        stock.here = array
        return stock

    @cached_property
    def here(self) -> NDArray[Any]:
        """Only the rows that the caller holds are right."""
        return np.empty(self.shape, self.dtype)

    @property
    def rows(self) -> Spans:
        return Spans.of((0, self.shape[0]))

    @cached_property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape[1:])) * self.dtype.itemsize

    @property
    def slot(self) -> Slot:
        return Slot(self.key, self.shape, self.dtype.name, self.is_kept)

    @property
    def is_all_here(self) -> bool:
        return not self.rows - self.at(None)

    def at(self, place: "Outpost | None") -> Spans:
        return self.holders.get(place, Spans()) if place is None or place.is_alive else Spans()

    def add(self, place: "Outpost | None", rows: Spans) -> None:
        self.holders[place] = self.at(place) | rows

    def lost(self, wanted: Spans) -> Spans:
        return wanted - Spans.union(map(self.at, list(self.holders)))

    def blocks(self, rows: Iterable[range]) -> list[tuple[int, str, memoryview]]:
        """Of a user's array: where each begins, its hash and its content."""
        content, found = blocks.bytes_of(self.here), []
        for start, stop in blocks.cuts(self.here, rows, whole=True):
            if start not in self._digests:
                self._digests[start] = digest_of(content[start:stop])
            found.append((start, self._digests[start], content[start:stop]))
        return found

    def release(self) -> None:
        """Free its rows, but for those that cannot be made again. Results that came from it may yet need that."""
        self.is_released = True
        for place in list(self.holders):
            if place is not None:
                del self.holders[place]
                place.drop(self.key)
        if self.recipe is not None:
            self.holders.pop(None, None)
            vars(self).pop("here", None)
