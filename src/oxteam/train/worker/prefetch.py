"""Loading training batches ahead of need, in other processes.

A micro-batch carries its own seed, so it is the same whichever process loads it. Loaders are only ever a short cut:
one that fails is not used again, and the trainer loads that batch itself.
"""

import copy
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from time import perf_counter, thread_time
from typing import Any

import psutil
import torch

from oxteam.errors import UserError
from oxteam.team.executors.child import ChildProcess, ParentLink
from oxteam.team.executors.runtime import ExecutorContext
from oxteam.team.system import resources
from oxteam.train.core import data
from oxteam.train.core.batches import MicroBatch
from oxteam.train.core.host_copy import pin
from oxteam.train.core.serialization import unpack
from oxteam.train.core.spec import TRAINING, TrainSpec

_PATIENCE = 2.0  # seconds of waiting for data before loaders are started, as each takes longer than that to start
_TOLERATED_SHARE = 0.05  # of the time, that may go on waiting for data
_MARGIN = 1.5  # loaders, over the number that would just keep up
_MOST_IDLE_LOADERS = 8  # for data that waits on a disk or a network, and so needs no core
_MOST_LOADERS = 32
_PROCESS_BYTES = 500_000_000  # for Python and torch


class Prefetcher:
    """Stands in front of a `BatchLoader`. Unless told a number, it starts as many loaders as the waiting calls for."""

    def __init__(self, loader: data.BatchLoader, spec: TrainSpec, context: ExecutorContext, device: torch.device):
        self._loader, self._spec, self._context, self._device = loader, spec, context, device
        self._lock = threading.Lock()
        self._tasks: SimpleQueue[tuple[MicroBatch, Future[Any]] | None] = SimpleQueue()
        self._ahead: dict[tuple[Any, ...], Future[Any]] = {}
        self._wanted, self._started, self._ready = spec.loaders or 0, 0, 0
        self._given_up = False
        self._source: Any = None  # the packed dataset, as the driver has it
        self._restart_window()

    @property
    def lookahead(self) -> int:
        """How many micro-batches are worth knowing of beyond this step's."""
        return 2 * self._ready * (not self._given_up)

    def expect(self, dataset: str, now: Sequence[MicroBatch], later: Sequence[MicroBatch] = ()) -> None:
        """Begin to load these, and forget earlier guesses that are not among them. Does not block."""
        if dataset != TRAINING or not self.lookahead:
            return self._loader.expect(dataset, now, [row for each in later for row in each.rows])
        with self._lock:
            earlier, self._ahead = self._ahead, {}
            for micro_batch in (*now, *later):
                if (future := earlier.pop(_key(micro_batch), None)) is None:
                    self._tasks.put((micro_batch, future := Future()))
                self._ahead[_key(micro_batch)] = future
        for future in earlier.values():
            future.cancel()

    def batch(self, dataset: str, micro_batch: MicroBatch) -> Any:
        if dataset != TRAINING:
            return self._loader.batch(dataset, micro_batch)
        started, processor = perf_counter(), thread_time()
        with self._lock:
            future = self._ahead.pop(_key(micro_batch), None)
        batch = future.result() if future and not future.cancel() else None
        if batch is None:
            batch = self._loader.batch(dataset, micro_batch)
            self._note_load(perf_counter() - started, thread_time() - processor)
        self._waited += perf_counter() - started
        if self._started < self._wanted and not self._given_up and TRAINING in self._spec.datasets:
            self._start_loaders(micro_batch, batch)
        return batch

    def review(self) -> None:
        """After each step."""
        elapsed = perf_counter() - self._since
        if self._spec.loaders is not None or self._given_up:
            return
        if self._ready == self._wanted:
            if self._waited < _PATIENCE:
                return
            # On a machine whose cores are all busy, more processes would only get in each other's way.
            if self._waited > _TOLERATED_SHARE * elapsed and _idle_seconds() - self._idle > self._waited / 2:
                needed = math.ceil(_MARGIN * self._loading / max(elapsed - self._waited, 1e-3))
                self._wanted = max(self._wanted, min(max(needed, self._wanted + 1), self._most()))
        self._restart_window()

    def reload(self, loader: data.BatchLoader) -> "Prefetcher":
        """Ends this one's processes, which hold a dataset that has changed. Returns one that starts as many."""
        with self._lock:
            stopped, self._given_up = self._given_up, True
        for future in self._ahead.values():
            future.cancel()
        for _ in range(self._started):
            self._tasks.put(None)
        successor = Prefetcher(loader, self._spec, self._context, self._device)
        successor._given_up = stopped
        if self._ready:  # or the dataset changes faster than they start
            successor._wanted = self._wanted
        return successor

    def can_load(self, dataset: str) -> bool:
        return self._loader.can_load(dataset)

    def _most(self) -> int:
        """A loader that computes needs a core, which a trainer with one thread does not have to spare."""
        spare_cores = torch.get_num_threads() - 1
        mostly_waits = self._computing < 0.5 * self._loading
        return min(max(spare_cores, _MOST_IDLE_LOADERS * mostly_waits), _MOST_LOADERS)

    def _restart_window(self) -> None:
        self._since, self._waited, self._loading, self._computing = perf_counter(), 0.0, 0.0, 0.0
        self._idle = _idle_seconds()

    def _note_load(self, seconds: float, processor_seconds: float) -> None:
        self._loading += seconds
        self._computing += processor_seconds

    def _start_loaders(self, micro_batch: MicroBatch, batch: Any) -> None:
        """Each must first load `batch` twice as it was loaded here, which a dataset with its own generator will not."""
        if not data.tensors_of(batch):
            return self._give_up("its batches are not made of tensors")
        try:
            if self._source is None:
                self._source = self._context.unwrap(self._context.ask("training_data").result())
        except UserError as error:
            return self._give_up(str(error))
        room = resources.free_memory() // 2 // (_PROCESS_BYTES + 2 * len(self._source))
        self._wanted = min(self._wanted, self._started + room)
        # A dataset's cache would be of little use if each loader filled a copy of its own.
        cache = getattr(self._spec.datasets[TRAINING], "_share_cache", lambda: None)()
        arguments = cache, micro_batch, copy.deepcopy(batch)
        for _ in range(self._started, self._wanted):
            threading.Thread(target=self._run_loader, args=arguments, name="oxteam-loader", daemon=True).start()
        self._started = self._wanted

    def _run_loader(self, cache: Any, trial: MicroBatch, expected: Any) -> None:
        future: Future[Any] | None = None
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                torch.set_num_threads(1)  # for this thread, or each would pin memory with a pool of its own
            with ChildProcess(self._context, _serve, cache) as child:
                child.call(self._source)
                if not all(data.alike(child.call(trial)[0], expected) for _ in range(2)):
                    raise ValueError("it gives other samples in another process")
                with self._lock:
                    self._ready += 1
                while task := self._tasks.get():
                    micro_batch, future = task
                    if future.set_running_or_notify_cancel():
                        batch, *seconds = child.call(micro_batch)
                        self._note_load(*seconds)
                        future.set_result(pin(batch) if self._device.type == "cuda" else batch)
        except Exception as error:
            self._give_up(str(error))
            if future and future.running():
                future.set_result(None)

    def _give_up(self, reason: str) -> None:
        with self._lock:
            first, self._given_up = not self._given_up, True
        if first:
            for _ in range(self._wanted):
                self._tasks.put(None)
            warnings.warn(f"The training data is not loaded ahead in other processes: {reason}.", stacklevel=1)


def _idle_seconds() -> float:
    times = psutil.cpu_times()
    return times.idle + getattr(times, "iowait", 0.0)


def _key(micro_batch: MicroBatch) -> tuple[Any, ...]:
    return micro_batch.rows, micro_batch.seed, micro_batch.by_sample and micro_batch.index


def _serve(parent: ParentLink, cache: Any) -> None:
    """A loader's process. Tensors go back through shared memory, as a DataLoader's do."""
    torch.set_num_threads(1)
    datasets: dict[str, Any] = {}
    collate: Callable[..., Any] | None = None

    def answer(request: Any) -> Any:
        nonlocal collate
        if not isinstance(request, MicroBatch):
            datasets[TRAINING], collate, default_dtype = unpack(request)
            torch.set_default_dtype(default_dtype)
            if cache is not None:
                datasets[TRAINING]._adopt_cache(cache)
            return None
        started, processor = perf_counter(), thread_time()
        batch = data.load_batch(datasets[TRAINING], collate, TRAINING, request)
        return batch, perf_counter() - started, thread_time() - processor

    parent.serve(answer)
