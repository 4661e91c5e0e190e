"""Batches for a trainer: loaded where it runs if that works, and otherwise by the driver and streamed."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import TensorDataset, default_collate

from oxteam.errors import UserError, is_out_of_memory, some
from oxteam.train.core.batches import MicroBatch, seed_generators
from oxteam.train.core.serialization import Packed, unpack
from oxteam.train.core.spec import TrainSpec


def load_from(spec: TrainSpec, dataset: str, micro_batch: MicroBatch) -> Any:
    return load_batch(spec.datasets[dataset], spec.collate_fn, dataset, micro_batch)


def load_batch(source: Any, collate: Callable[..., Any] | None, dataset: str, micro_batch: MicroBatch) -> Any:
    seed_generators(micro_batch.seed)
    where = f"rows {some(micro_batch.rows)}"
    try:
        if collate is None and type(source) is TensorDataset and all(map(_is_dense, source.tensors)):
            rows = torch.tensor(micro_batch.rows, device="cpu")  # the same batch, without a call for each row
            return [tensor[rows].contiguous() for tensor in source.tensors]
        if getattr(source, "__getitems__", None):
            samples = source.__getitems__(list(micro_batch.rows))
        else:
            samples = []
            for row in micro_batch.rows:
                where = f"row {row}"
                samples.append(source[row])
        where = f"collating rows {some(micro_batch.rows)}"
        return (collate or default_collate)(samples)
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise UserError(f"The {dataset} dataset failed on {where}: {type(error).__name__}: {error}") from error


def _is_dense(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested


def prefetch(dataset: Any, rows: Sequence[int]) -> None:
    with suppress(Exception):  # only a hint: a real fault shows when the row is read
        dataset.prefetch_rows(rows)


class BatchLoader:
    """`spec.datasets` holds those that can be loaded here. `ask` has the driver load a micro-batch."""

    def __init__(
        self,
        spec: TrainSpec,
        ask: Callable[[str, MicroBatch], Future[Packed]],
        tell: Callable[[str, BaseException], None] | None,
    ) -> None:
        """With `tell`, this is another machine than the driver's: it is told of each dataset that fails here."""
        self._spec, self._ask, self._tell = spec, ask, tell
        self._unchecked = set(spec.datasets) if tell else set()
        self._asked: dict[tuple[str, MicroBatch], Future[Packed]] = {}

    def expect(self, dataset: str, micro_batches: Sequence[MicroBatch], likely_next: Sequence[int] = ()) -> None:
        """Begin to fetch these. Does not block."""
        if (source := self._spec.datasets.get(dataset)) is not None:
            prefetch(source, [*(row for micro_batch in micro_batches for row in micro_batch.rows), *likely_next])
        else:
            self._asked |= {(dataset, micro_batch): self._ask(dataset, micro_batch) for micro_batch in micro_batches}

    def batch(self, dataset: str, micro_batch: MicroBatch) -> Any:
        if dataset not in self._spec.datasets:
            return self._streamed(dataset, micro_batch)
        try:
            batch = load_from(self._spec, dataset, micro_batch)
        except UserError as error:
            if self._tell is None:
                raise
            return self._stream_from_now(dataset, self._streamed(dataset, micro_batch), error.__cause__ or error)
        if dataset in self._unchecked:
            # A dataset may read another file of the same name here, or hide a missing one.
            self._unchecked.remove(dataset)
            if not alike(batch, drivers := self._streamed(dataset, micro_batch)):
                return self._stream_from_now(dataset, drivers, ValueError("its samples differ there"))
        return batch

    def _streamed(self, dataset: str, micro_batch: MicroBatch) -> Any:
        return unpack((self._asked.pop((dataset, micro_batch), None) or self._ask(dataset, micro_batch)).result())

    def _stream_from_now(self, dataset: str, batch: Any, cause: BaseException) -> Any:
        assert self._tell is not None
        self._spec.datasets = {name: source for name, source in self._spec.datasets.items() if name != dataset}
        self._tell(dataset, cause)
        return batch


def tensors_of(batch: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def alike(ours: Any, theirs: Any) -> bool:
    try:
        torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), equal_nan=True)
    except AssertionError:
        return False
    return True
