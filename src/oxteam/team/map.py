"""`team.map`: any Python function over a list, in the workers' executors."""

import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import cloudpickle

from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.team.cluster.client import Cluster
from oxteam.team.executors.pool import Arrived, Executor, ExecutorPool, Lost, WorkerTraceback, error_of
from oxteam.team.executors.runtime import ExecutorContext, Failed
from oxteam.team.local import LocalCluster
from oxteam.team.system import resources
from oxteam.team.transfer import pickling
from oxteam.team.transfer.fetch import Manifest

_CHUNK_SECONDS = 0.05  # quick items travel together, as a round trip costs a millisecond
_MOST_LOSSES = 3


@dataclass(frozen=True)
class Done:
    answers: bytes
    seconds: float


@dataclass(frozen=True)
class Raised:
    error: bytes | None
    failed: Failed


def serve(context: ExecutorContext) -> None:
    manifest, threads = context.inbox.get()
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    function = cloudpickle.loads(context.unwrap(manifest))
    while True:
        items, started = cloudpickle.loads(context.inbox.get()), perf_counter()
        try:
            answers = [function(item) for item in items]
        except Exception as error:
            pickled = None
            with suppress(Exception):
                pickled = pickling.dumps(error)
            context.send(Raised(pickled, Failed.of(error)))
        else:
            context.send(Done(pickling.dumps(answers), perf_counter() - started))


def map_over(cluster: Cluster, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if isinstance(cluster, LocalCluster) and not cluster.fixed_size:
        cluster.grow_to(min(resources.cores(), len(items)))
    with closing(ExecutorPool(cluster, f"{__name__}:serve", (), say)) as pool:
        manifest = pool.wrap(_pickled(function), lambda content: [memoryview(content)])
        return _MapRun(cluster, pool, manifest, items).run()


class _MapRun:
    def __init__(self, cluster: Cluster, pool: ExecutorPool, function: Manifest, items: Sequence[Any]) -> None:
        self._cluster, self._pool, self._function, self._items = cluster, pool, function, items
        self._waiting = deque(range(len(items)))
        self._answers: dict[int, Any] = {}
        self._running: dict[Executor, list[int]] = {}
        self._idle: dict[Executor, int] = {}  # and how many items each should take next
        self._losses: Counter[int] = Counter()

    def run(self) -> list[Any]:
        while len(self._answers) < len(self._items):
            self._pool.start(self._cluster.workers())
            if not self._pool.executors:
                raise UserError("The team has no worker that answers. Check `oxteam status`.")
            if event := self._pool.receive():
                self._handle(*event)
            self._hand_out()
        return [self._answers[at] for at in range(len(self._items))]

    def _handle(self, executor: Executor, message: Any) -> None:
        match message:
            case Arrived():
                threads = executor.worker.threads_among(len(self._pool.executors))
                executor.send((self._function, threads))
                self._idle[executor] = 1
            case Done(answers, seconds):
                chunk = self._running.pop(executor)
                self._answers |= zip(chunk, cloudpickle.loads(answers), strict=True)
                self._idle[executor] = min(2 * len(chunk), int(_CHUNK_SECONDS * len(chunk) / max(seconds, 1e-9)))
                self._pool.reset_backoff(executor)
            case Lost(reason):
                self._idle.pop(executor, None)
                chunk = self._running.pop(executor, [])
                self._waiting.extendleft(reversed(chunk))
                self._losses.update(chunk[:1] if len(chunk) == 1 else [])
                if chunk and self._losses[chunk[0]] >= _MOST_LOSSES:
                    raise UserError(
                        f"Item {chunk[0]} ended its worker {_MOST_LOSSES} times. It may crash or need too much memory."
                    )
                self._pool.tell_once(f"{executor.name} {reason}. Its items will run again.")
            case Failed():
                raise error_of(executor, message)
            case Raised(pickled, failed):
                raise _revived(pickled, failed) or error_of(executor, failed)

    def _hand_out(self) -> None:
        # On one machine all executors start at about the same time, and all should take part.
        if self._pool.is_local and not all(executor.links for executor in self._pool.executors.values()):
            return
        while self._idle and self._waiting:
            executor, size = self._idle.popitem()
            size = max(1, min(size, len(self._waiting) // (2 * len(self._pool.executors))))
            self._running[executor] = [self._waiting.popleft() for _ in range(size)]
            executor.send(_pickled([self._items[at] for at in self._running[executor]]))


def _pickled(value: object) -> bytes:
    try:
        return pickling.dumps(value)
    except Exception as error:
        raise UserError(f"The function or an item cannot be sent to the workers: {error}.") from error


def _revived(pickled: bytes | None, failed: Failed) -> BaseException | None:
    """The function's own exception, as a plain loop would have raised it."""
    if pickled is not None and not failed.missing_module:
        with suppress(Exception):
            error: BaseException = cloudpickle.loads(pickled)
            error.__cause__ = WorkerTraceback(f"\n{failed.traceback}")
            return error
    return None
