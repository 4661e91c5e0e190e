"""What users give as data, a dataset, an IterableDataset or a DataLoader, as the engine's datasets and batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, Subset

from oxteam.errors import UserError
from oxteam.train.core.batches import Batches, derive_seed, generators_kept, relative_costs, seed_generators
from oxteam.train.core.stream import StreamedBatches, StreamedSamples

Collate = Callable[[list[Any]], Any] | None

DEFAULT_BATCH_SIZE = 64


@dataclass(frozen=True)
class Batching:
    """`fit`'s arguments."""

    batch_size: int
    slice_size: int
    seed: int
    shuffle: bool
    sampler: Iterable[int] | None
    collate_fn: Collate
    join_lone: bool


def for_training(data: Any, batching: Batching) -> tuple[Any, Collate, Batches]:
    loader, dataset = _unwrapped(data)
    if loader is not None:
        batching = _of_loader(loader, batching)
    settings = batching.batch_size, batching.slice_size, batching.seed
    if isinstance(dataset, IterableDataset):
        if batching.sampler is not None:
            raise UserError("An IterableDataset is read in its own order, and takes no sampler.")
        stream, samples = StreamedBatches(1, *settings, False, None, batching.join_lone), StreamedSamples(dataset)
        stream.read(samples, drop_last=loader is not None and loader.drop_last)
        return samples, batching.collate_fn, stream
    _check("training", dataset)
    kind, sampler = (Batches, batching.sampler) if loader is None else (_LoaderBatches, loader)
    batches = kind(len(dataset), *settings, batching.shuffle, sampler, batching.join_lone, relative_costs(dataset))
    return dataset, batching.collate_fn, batches


def for_validation(data: Any, training: Any, batching: Batching) -> tuple[Any, Collate, int]:
    """The dataset, its `collate_fn`, and its slice size. An iterable one is read once, and kept."""
    loader, dataset = _unwrapped(data)
    with generators_kept():
        seed_generators(derive_seed(batching.seed, "validation"))
        if isinstance(dataset, IterableDataset):
            dataset = list(iter(dataset))
        elif loader is not None and (rows := sorted(row for batch in _row_batches(loader) for row in batch)):
            dataset = dataset if rows == list(range(len(dataset))) else Subset(dataset, rows)
    _check("validation", dataset)
    if loader is None and not isinstance(training, DataLoader):
        return dataset, batching.collate_fn, batching.slice_size
    like = training if loader is None else loader
    return dataset, _collate_of(like), batching.slice_size if like.batch_sampler is not None else 1


def _unwrapped(data: Any) -> tuple[DataLoader[Any] | None, Any]:
    return (data, data.dataset) if isinstance(data, DataLoader) else (None, data)


def _check(name: str, dataset: Any) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(f"The {name} data needs __len__ and __getitem__, or must be an IterableDataset or DataLoader.")
    if not len(dataset):
        raise UserError(f"The {name} dataset is empty.")


def _of_loader(loader: DataLoader[Any], given: Batching) -> Batching:
    size = loader.batch_size or 1  # a batch sampler's is found when it is drawn from
    is_in_order = isinstance(loader.sampler, SequentialSampler) or isinstance(loader.dataset, IterableDataset)
    clashes = {
        "batch_size": given.batch_size not in (DEFAULT_BATCH_SIZE, size),
        "shuffle": not given.shuffle and not is_in_order,
        "sampler": given.sampler is not None,
        "collate_fn": given.collate_fn not in (None, loader.collate_fn),
    }
    if name := next((name for name, clash in clashes.items() if clash), None):
        raise UserError(f"The DataLoader makes the batches, so give {name} to it, and not to fit.")
    return replace(given, batch_size=size, collate_fn=_collate_of(loader))


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        raise UserError("The DataLoader's sampler must have a length, as torch's samplers and lists do.") from None


def _collate_of(loader: DataLoader[Any]) -> Collate:
    return loader.collate_fn if loader.batch_sampler is not None else partial(_only_sample, loader.collate_fn)


def _only_sample(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    """With `batch_size=None`, each of the dataset's items is a whole batch."""
    (sample,) = samples
    return convert(sample)


def _row_batches(loader: DataLoader[Any]) -> list[list[Any]]:
    """One epoch's. A DataLoader draws them, so that a generator of the user's advances as in their loop."""
    batches = [[row] for row in loader.sampler] if loader.batch_sampler is None else loader.batch_sampler
    rows_only: Any = _Rows()
    return list(DataLoader(rows_only, batch_sampler=batches, collate_fn=list, generator=loader.generator))


class _Rows:
    def __getitem__(self, row: Any) -> Any:
        return row.item() if hasattr(row, "item") else tuple(row) if isinstance(row, list) else row


class _LoaderBatches(Batches):
    """`sampler` is the DataLoader. Epochs are drawn one after another, even on resuming, as it may keep state."""

    def __post_init__(self) -> None:
        self.samples_per_epoch = self.rows
        self.steps_per_epoch = _length(self.sampler)
        if not self.steps_per_epoch:
            raise UserError("There is nothing to train on: the DataLoader gives no batch.")
        self._epoch = 0
        self._draw_next()
        self._first, self.batch_size = self._batches[0], self.sampler.batch_size or max(map(len, self._batches))

    def _rows_of(self, step: int) -> Iterable[int]:
        while self._epoch < self.epoch_of(step):
            self._draw_next()
        return self._first if step == 1 else self._batches[(step - 1) % self.steps_per_epoch]

    def _draw_next(self) -> None:
        with generators_kept():
            seed_generators(derive_seed(self.seed, "epoch", self._epoch + 1))
            for sampler in (self.sampler.sampler, self.sampler.batch_sampler):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(self._epoch)
            self._batches = _row_batches(self.sampler)
        if len(self._batches) != self.steps_per_epoch:
            raise UserError(f"The DataLoader gave {len(self._batches)} batches, not its {self.steps_per_epoch}.")
        self._epoch += 1
