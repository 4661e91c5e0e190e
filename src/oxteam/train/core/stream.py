"""An IterableDataset. The driver reads it in order, and sends the workers their slices."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from oxteam.errors import UserError
from oxteam.train.core.batches import Batches, derive_seed, generators_kept, seed_generators

_MOST_KEPT = 4096  # samples that are held for steps that may have to be taken again


class StreamedSamples(dict[int, Any]):
    """Stands in for the dataset: the samples in hand, numbered from the start of the run."""

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__()
        self.source = source


class StreamedBatches(Batches):
    """An epoch ends when the dataset does, which is found by reading one batch ahead."""

    def read(self, samples: StreamedSamples, drop_last: bool) -> None:
        self._samples, self._drop_last = samples, drop_last
        self._iterator: Iterator[Any] | None = None
        self._rows: dict[int, range] = {}  # by step
        self._ends: list[int] = []  # each finished epoch's last step
        self._last, self._numbered = 0, 0
        self._read_to(1)

    def epoch_of(self, step: int) -> int:
        return 1 + bisect_left(self._ends, step) if step else 0

    def last_step_of(self, epoch: int) -> int | None:
        return [0, *self._ends][epoch] if epoch <= len(self._ends) else None

    def ends_epoch(self, step: int) -> bool:
        return not self._read_to(step + 1, within_epoch_of=step)

    def steps_left(self, after: int, wanted: int) -> int:
        self._read_to(after + 1)
        self._read_to(after + wanted, within_epoch_of=after + 1)
        return min(self.last_step_of(self.epoch_of(after + 1)) or self._last, after + wanted) - after

    def upcoming(self, after: int, wanted: int) -> range:
        return range(0)

    def skip_to(self, step: int) -> None:
        for each in range(1, step + 1):
            self._read_to(each)
            self.release(each)
        if step:
            self.ends_epoch(step)

    def release(self, step: int) -> bool:
        # The first step's samples stay, as workers that join are measured on them.
        for done in [each for each in self._rows if 1 < each <= step]:
            for row in self._rows.pop(done):
                del self._samples[row]
        return len(self._samples) <= max(_MOST_KEPT, 8 * self.batch_size)

    def _rows_of(self, step: int) -> Iterable[int]:
        return self._rows[step]

    def _read_to(self, step: int, within_epoch_of: int | None = None) -> bool:
        """Returns whether there is such a step. The next epoch is not begun early, as a callback may yet change it."""
        while self._last < step:
            if within_epoch_of and self._ends and self._ends[-1] >= within_epoch_of:
                break
            self._read_batch()
        return self._last >= step and (not within_epoch_of or self.epoch_of(step) == self.epoch_of(within_epoch_of))

    def _read_batch(self) -> None:
        epoch, is_first = len(self._ends) + 1, self._iterator is None
        with generators_kept():
            seed_generators(derive_seed(self.seed, "stream", self._last, is_first))
            try:
                self._iterator = iter(self._samples.source) if self._iterator is None else self._iterator
                batch = list(islice(self._iterator, self.batch_size))
            except Exception as error:
                where = f"step {self._last + 1}: {type(error).__name__}: {error}"
                raise UserError(f"The training dataset failed on {where}") from error
        if len(batch) >= (self.batch_size if self._drop_last else 1):
            self._last, rows = self._last + 1, range(self._numbered, self._numbered + len(batch))
            self._rows[self._last], self._numbered = rows, rows.stop
            self._samples.update(zip(rows, batch, strict=True))
        elif is_first:
            cure = " Have its __iter__ start again from the beginning." if epoch > 1 else ""
            raise UserError(f"The training dataset gave no batch in epoch {epoch}.{cure}")
        else:
            self._iterator = None
            self._ends.append(self._last)
