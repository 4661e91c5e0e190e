"""Batches for a trainer: loaded where it runs if that works, and otherwise by the caller and streamed."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import default_collate

from oxteam.errors import UserError, is_out_of_memory, some
from oxteam.train.core.batches import Slice, seed_generators
from oxteam.train.core.serialization import Packed, unpack
from oxteam.train.core.spec import Job


def load_batch(job: Job, dataset: str, piece: Slice) -> Any:
    seed_generators(piece.seed)
    source = job.datasets[dataset]
    where = f"rows {some(piece.rows)}"
    try:
        if getattr(source, "__getitems__", None):
            samples = source.__getitems__(list(piece.rows))
        else:
            samples = []
            for row in piece.rows:
                where = f"row {row}"
                samples.append(source[row])
        where = f"collating rows {some(piece.rows)}"
        return (job.collate_fn or default_collate)(samples)
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise UserError(f"The {dataset} dataset failed on {where}: {type(error).__name__}: {error}") from error


def prefetch(dataset: Any, rows: Sequence[int]) -> None:
    with suppress(Exception):  # only a hint: a real fault shows when the row is read
        dataset.prefetch_rows(rows)


class Feeder:
    """`job.datasets` holds those that can be loaded here. `ask` has the caller load a slice."""

    def __init__(
        self, job: Job, ask: Callable[[str, Slice], Future[Packed]], tell: Callable[[str, BaseException], None] | None
    ) -> None:
        """With `tell`, this is another machine than the caller's: it is told of each dataset that fails here."""
        self._job, self._ask, self._tell = job, ask, tell
        self._unchecked = set(job.datasets) if tell else set()
        self._asked: dict[tuple[str, Slice], Future[Packed]] = {}

    def expect(self, dataset: str, slices: Sequence[Slice], likely_next: Sequence[int] = ()) -> None:
        """Begin to fetch these. Does not block."""
        if (source := self._job.datasets.get(dataset)) is not None:
            prefetch(source, [*(row for piece in slices for row in piece.rows), *likely_next])
        else:
            self._asked |= {(dataset, piece): self._ask(dataset, piece) for piece in slices}

    def batch(self, dataset: str, piece: Slice) -> Any:
        if dataset not in self._job.datasets:
            return self._streamed(dataset, piece)
        try:
            batch = load_batch(self._job, dataset, piece)
        except UserError as error:
            if self._tell is None:
                raise
            return self._stream_from_now(dataset, self._streamed(dataset, piece), error.__cause__ or error)
        if dataset in self._unchecked:
            # A dataset may read another file of the same name here, or hide a missing one.
            self._unchecked.remove(dataset)
            if not _alike(batch, callers := self._streamed(dataset, piece)):
                return self._stream_from_now(dataset, callers, ValueError("its samples differ there"))
        return batch

    def _streamed(self, dataset: str, piece: Slice) -> Any:
        return unpack((self._asked.pop((dataset, piece), None) or self._ask(dataset, piece)).result())

    def _stream_from_now(self, dataset: str, batch: Any, cause: BaseException) -> Any:
        assert self._tell is not None
        self._job.datasets = {name: source for name, source in self._job.datasets.items() if name != dataset}
        self._tell(dataset, cause)
        return batch


def _alike(ours: Any, theirs: Any) -> bool:
    def tensors(batch: Any) -> list[torch.Tensor]:
        leaves = pytree.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    try:
        torch.testing.assert_close(tensors(ours), tensors(theirs), equal_nan=True)
    except AssertionError:
        return False
    return True
