"""Batches for a trainer: loaded where it runs if that works, and otherwise by the driver and streamed."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import Subset, TensorDataset, default_collate

from oxteam.errors import UserError, is_out_of_memory, some
from oxteam.train.core.batches import MicroBatch, seed_generators
from oxteam.train.core.constant_draws import ConstantDraws, host_draws
from oxteam.train.core.serialization import Packed, unpack
from oxteam.train.core.spec import TRAINING, TrainSpec


@dataclass(frozen=True)
class Trial:
    """A few rows for the check at the start, as one batch and then as its two slices."""

    batches: list[tuple[MicroBatch, Any]]
    is_cut: bool  # whether the run's batches are
    repeats: bool  # whether the same slice loads the same twice
    is_conclusive: bool  # whether the slices hold just what the batch does


def load_from(spec: TrainSpec, dataset: str, micro_batch: MicroBatch) -> Any:
    return load_batch(spec.datasets[dataset], spec.collate_fns.get(dataset), dataset, micro_batch)


def load_batch(source: Any, collate: Callable[..., Any] | None, dataset: str, micro_batch: MicroBatch) -> Any:
    is_plain = collate in (None, default_collate) and type(source) is TensorDataset
    if is_plain and all(map(_is_dense, source.tensors)) and min(micro_batch.rows) >= 0:
        with _naming_faults(dataset, lambda: f"rows {some(micro_batch.rows)}"):
            rows = torch.from_numpy(np.array(micro_batch.rows))  # the same batch, without a call for each row
            return [tensor.index_select(0, rows).contiguous() for tensor in source.tensors]
    if micro_batch.by_sample:
        samples = []
        for row, seed in zip(micro_batch.rows, micro_batch.sample_seeds("data"), strict=True):
            seed_generators(seed)
            samples += _samples(source, dataset, [row])
    else:
        seed_generators(micro_batch.seed)
        samples = _samples(source, dataset, micro_batch.rows)
    return _collated(samples, collate, dataset, micro_batch.rows)


def loads_by_sample(source: Any, collate: Callable[..., Any] | None) -> bool:
    """Whether no code of the user's sees several samples at once. It might mix them, if only now and then."""
    while type(source) is Subset:
        source = source.dataset
    return collate in (None, default_collate) and not getattr(source, "__getitems__", None)


def load_trial(spec: TrainSpec, trial: MicroBatch, slice_size: int, is_cut: bool) -> Trial:
    """The slices are unequal, and have one sample in common. That tells a count from a value that is only set."""
    source, collate, rows, loaded = spec.datasets[TRAINING], spec.collate_fns.get(TRAINING), trial.rows, []
    for _ in range(2):
        seed_generators(trial.seed)
        samples = _samples(source, TRAINING, rows)
        if not isinstance(samples, list):  # `__getitems__` may give a whole batch, which cannot be cut
            first = replace(trial, rows=rows[:slice_size])
            loaded = [load_from(spec, TRAINING, first) for _ in range(2)]
            break
        loaded.append(_collated([*map(copy.copy, samples[:slice_size])], collate, TRAINING, rows[:slice_size]))
    repeats, batches = alike(*loaded), [(replace(trial, rows=rows[:slice_size]), loaded[0])]
    if not is_cut or len(rows) < 3 or not isinstance(samples, list) or len(samples) != len(rows):
        return Trial(batches, is_cut, repeats, False)
    places, boundary, draws = [*range(len(rows) - 1), 0], (2 * len(rows)) // 3, set()
    with suppress(UserError), ConstantDraws() as constant:  # a collate_fn may take only one sample
        parts = []
        for part in (places, places[:boundary], places[boundary:]):
            seed_generators(trial.seed)
            batch = _collated([copy.copy(samples[at]) for at in part], collate, TRAINING, rows)
            parts.append((replace(trial, rows=tuple(rows[at] for at in part)), batch))
            draws.add(host_draws())
        return Trial(parts, is_cut, repeats, repeats and constant.is_complete and len(draws) == 1)
    return Trial(batches, is_cut, repeats, False)


def _samples(source: Any, dataset: str, rows: Sequence[int]) -> Any:
    if getattr(source, "__getitems__", None):
        with _naming_faults(dataset, lambda: f"rows {some(rows)}"):
            return source.__getitems__(list(rows))
    samples: list[Any] = []
    with _naming_faults(dataset, lambda: f"row {rows[len(samples)]}"):
        for row in rows:
            samples.append(source[row])
    return samples


def _collated(samples: Any, collate: Callable[..., Any] | None, dataset: str, rows: Sequence[int]) -> Any:
    with _naming_faults(dataset, lambda: f"collating rows {some(rows)}"):
        return (collate or default_collate)(samples)


@contextmanager
def _naming_faults(dataset: str, where: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise UserError(f"The {dataset} dataset failed on {where()}: {type(error).__name__}: {error}") from error


def _is_dense(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested and tensor.is_cpu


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

    def can_load(self, dataset: str) -> bool:
        """Whether it is known to load here as it does for the driver."""
        return dataset in self._spec.datasets and dataset not in self._unchecked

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
