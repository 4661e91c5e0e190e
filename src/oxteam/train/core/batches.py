"""Which rows make a step's batch, and how it is cut: a function of the seed and the step alone."""

import hashlib
import itertools
import random
import threading
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oxteam.errors import UserError

_generators_lock = threading.RLock()


@dataclass(frozen=True)
class MicroBatch:
    """The unit of work, which users know as a slice (`slice_size`). Any worker computes the same thing from it."""

    index: int
    rows: tuple[int, ...]
    seed: int
    cost: float  # in average samples
    batch_size: int  # of the batch that it is a part of
    by_sample: bool = False  # then `seed` is the batch's, and `index` is the first row's place in the batch

    def part(self, start: int, stop: int) -> "MicroBatch":
        """Of one whose `index` counts rows."""
        rows = self.rows[start:stop]
        return replace(self, index=self.index + start, rows=rows, cost=len(rows))

    def sample_seeds(self, purpose: str) -> list[int]:
        return [derive_seed(self.seed, purpose, place) for place in range(self.index, self.index + len(self.rows))]


def derive_seed(*path: int | str) -> int:
    """An independent 32-bit seed for each `path`, the same on every machine."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, path)).encode(), digest_size=4).digest(), "big")


def seed_generators(seed: int) -> None:
    """Seed the host's global generators, from which users' datasets and samplers draw."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the driver's global generators as they were found."""
    with _generators_lock:  # folds are led from several threads
        python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state((numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]))  # type: ignore[attr-defined, index]
            torch.set_rng_state(torch_state)


def relative_costs(dataset: Any) -> NDArray[np.float64] | None:
    """What each row takes to compute, as a multiple of the average, if the dataset says."""
    if not hasattr(dataset, "row_costs"):
        return None
    with suppress(TypeError, ValueError):
        costs = np.asarray(dataset.row_costs(), dtype=np.float64)
        if costs.shape == (len(dataset),) and np.isfinite(costs).all() and (costs > 0).all():
            return costs / float(costs.mean())
    raise UserError(f"The dataset's row_costs() must return a number above 0 for each of its {len(dataset):,} rows.")


def cut(
    rows: Iterable[int],
    size: int,
    *seed_path: int | str,
    join_lone: bool = False,
    costs: NDArray[np.float64] | None = None,
) -> list[MicroBatch]:
    """Cut `rows` into micro-batches of `size`. With `join_lone`, one row left over joins the micro-batch before it."""
    every = tuple(rows)
    starts = list(range(0, len(every), size))
    if join_lone and len(starts) > 1 and len(every) % size == 1:
        starts.pop()
    parts = (every[start:end] for start, end in itertools.pairwise([*starts, len(every)]))
    costed = ((part, len(part) if costs is None else float(costs[list(part)].sum())) for part in parts)
    return [
        MicroBatch(at, part, derive_seed(*seed_path, at), cost, len(every)) for at, (part, cost) in enumerate(costed)
    ]


@dataclass
class Batches:
    """Steps and epochs count from 1."""

    rows: int
    batch_size: int
    slice_size: int
    seed: int
    shuffle: bool
    sampler: Any = None
    join_lone: bool = False  # BatchNorm needs more than one sample
    costs: NDArray[np.float64] | None = None  # by row
    by_sample: bool = False  # whether a batch may be cut anywhere; until the check at the start, whether to try that

    def __post_init__(self) -> None:
        self._orders: dict[int, NDArray[np.int64]] = {}
        if self.sampler is not None and not isinstance(self.sampler, Sized):
            raise UserError("sampler must have a length, as torch's samplers and lists do.")
        self.samples_per_epoch = self.rows if self.sampler is None else len(self.sampler)
        if not self.samples_per_epoch:
            raise UserError("There is nothing to train on: the dataset or its sampler is empty.")
        self.steps_per_epoch = -(-self.samples_per_epoch // self.batch_size)

    def epoch_of(self, step: int) -> int:
        return -(-step // self.steps_per_epoch)

    def last_step_of(self, epoch: int) -> int | None:
        """None until it is known."""
        return epoch * self.steps_per_epoch

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def steps_left(self, after: int, wanted: int) -> int:
        """In the next step's epoch. No more than are `wanted` need be counted."""
        return self.steps_per_epoch - after % self.steps_per_epoch

    def upcoming(self, after: int, wanted: int) -> range:
        """The steps whose rows may be drawn now. A sampler's next epoch must wait, as a callback may yet change it."""
        most = self.steps_per_epoch if self.sampler is None else -after % self.steps_per_epoch
        return range(after + 1, after + 1 + min(wanted, most))

    def skip_to(self, step: int) -> None:
        """On resuming after `step`."""

    def release(self, step: int) -> bool:
        """No step up to this one will be taken again. Returns whether what is still held is within bounds."""
        return True

    def micro_batches(self, step: int) -> list[MicroBatch]:
        """The fixed cut, which depends on the job alone."""
        rows = self._rows_of(step)
        return cut(rows, self.slice_size, self.seed, "step", step, join_lone=self.join_lone, costs=self.costs)

    def to_share_out(self, step: int) -> list[MicroBatch]:
        """The fixed cut; or else the whole batch, for the load balancer to cut."""
        if not self.by_sample:
            return self.micro_batches(step)
        rows = tuple(self._rows_of(step))
        return [MicroBatch(0, rows, derive_seed(self.seed, "step", step), len(rows), len(rows), by_sample=True)]

    def trial_micro_batch(self) -> MicroBatch:
        """One to measure workers on. Of unequal rows it has the costliest, as memory must hold those too."""
        first = self.micro_batches(1)[0]
        if self.costs is None:
            return first
        return cut(np.argsort(-self.costs)[: len(first.rows)].tolist(), len(first.rows), costs=self.costs)[0]

    def _rows_of(self, step: int) -> Iterable[int]:
        start = (step - 1) % self.steps_per_epoch * self.batch_size
        return self._order(self.epoch_of(step))[start : start + self.batch_size].tolist()  # type: ignore[no-any-return]

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if epoch not in self._orders:
            self._orders = {kept: order for kept, order in self._orders.items() if kept == epoch - 1}
            self._orders[epoch] = self._draw(epoch)
        return self._orders[epoch]

    def _draw(self, epoch: int) -> NDArray[np.int64]:
        seed = derive_seed(self.seed, "epoch", epoch)
        if self.sampler is None:
            # RandomState's stream is frozen, so a run resumes in the same order under a later NumPy.
            return np.random.RandomState(seed).permutation(self.rows) if self.shuffle else np.arange(self.rows)
        with generators_kept():
            seed_generators(seed)
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch - 1)
            if isinstance(getattr(self.sampler, "generator", None), torch.Generator):
                self.sampler.generator.manual_seed(seed)
            try:
                order = np.array([int(row) for row in self.sampler], dtype=np.int64)
            except TypeError as error:
                raise UserError(
                    "sampler must yield single row numbers. Give batch_size in place of batches."
                ) from error
        if len(order) != self.samples_per_epoch:
            raise UserError(f"sampler gave {len(order)} rows, but its length is {self.samples_per_epoch}.")
        return order
