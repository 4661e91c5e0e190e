"""`team.map`: any Python function over a list, in the workers' helpers."""

import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import cloudpickle

from oxteam.errors import UserError
from oxteam.team.cluster.client import Cluster, LocalCluster
from oxteam.team.executors.pool import Arrived, Gang, Helper, Lost, WorkerTraceback, error_of
from oxteam.team.executors.runtime import Attendant, Failed
from oxteam.team.system import resources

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


def serve(attendant: Attendant) -> None:
    parcel, threads = attendant.inbox.get()
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    function = cloudpickle.loads(attendant.unwrap(parcel))
    while True:
        items, started = cloudpickle.loads(attendant.inbox.get()), perf_counter()
        try:
            answers = [function(item) for item in items]
        except Exception as error:
            pickled = None
            with suppress(Exception):
                pickled = cloudpickle.dumps(error)
            attendant.send(Raised(pickled, Failed.of(error)))
        else:
            attendant.send(Done(cloudpickle.dumps(answers), perf_counter() - started))


def map_over(cluster: Cluster, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if isinstance(cluster, LocalCluster) and not cluster.counted_out:
        cluster.grow_to(min(resources.cores(), len(items)))
    with closing(Gang(cluster, f"{__name__}:serve", (), lambda text: print(text, file=sys.stderr))) as gang:
        return _Mapping(cluster, gang, function, items).run()


class _Mapping:
    def __init__(self, cluster: Cluster, gang: Gang, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._cluster, self._gang, self._items = cluster, gang, items
        self._function = gang.wrap(_pickled(function), lambda content: [memoryview(content)])
        self._waiting = deque(range(len(items)))
        self._answers: dict[int, Any] = {}
        self._out: dict[Helper, list[int]] = {}
        self._idle: dict[Helper, int] = {}  # and how many items each should take next
        self._losses: Counter[int] = Counter()

    def run(self) -> list[Any]:
        while len(self._answers) < len(self._items):
            self._gang.hire(self._cluster.workers())
            if not self._gang.helpers:
                raise UserError("The team has no worker that answers. Check `oxteam status`.")
            if event := self._gang.receive():
                self._hear(*event)
            self._hand_out()
        return [self._answers[at] for at in range(len(self._items))]

    def _hear(self, helper: Helper, message: Any) -> None:
        match message:
            case Arrived():
                threads = helper.worker.threads_among(len(self._gang.helpers))
                helper.send((self._function, threads))
                self._idle[helper] = 1
            case Done(answers, seconds):
                chunk = self._out.pop(helper)
                self._answers |= zip(chunk, cloudpickle.loads(answers), strict=True)
                self._idle[helper] = min(2 * len(chunk), int(_CHUNK_SECONDS * len(chunk) / max(seconds, 1e-9)))
                self._gang.forgive(helper)
            case Lost(reason):
                self._idle.pop(helper, None)
                chunk = self._out.pop(helper, [])
                self._waiting.extendleft(reversed(chunk))
                self._losses.update(chunk[:1] if len(chunk) == 1 else [])
                if chunk and self._losses[chunk[0]] >= _MOST_LOSSES:
                    raise UserError(
                        f"Item {chunk[0]} ended its worker {_MOST_LOSSES} times. It may crash or need too much memory."
                    )
                self._gang.tell_once(f"{helper.name} {reason}. Its items will run again.")
            case Failed():
                raise error_of(helper, message)
            case Raised(pickled, failed):
                raise _revived(pickled, failed) or error_of(helper, failed)

    def _hand_out(self) -> None:
        # On one machine all helpers start at about the same time, and all should take part.
        if self._gang.is_local and not all(helper.links for helper in self._gang.helpers.values()):
            return
        while self._idle and self._waiting:
            helper, size = self._idle.popitem()
            size = max(1, min(size, len(self._waiting) // (2 * len(self._gang.helpers))))
            self._out[helper] = [self._waiting.popleft() for _ in range(size)]
            helper.send(_pickled([self._items[at] for at in self._out[helper]]))


def _pickled(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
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
