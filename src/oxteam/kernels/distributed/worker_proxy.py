"""One executor, as the driver sees it."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from oxteam.kernels.distributed.messages import Answer, Drop
from oxteam.kernels.faults import Declined

if TYPE_CHECKING:
    from oxteam.team.executors.pool import Executor

_MOST_REMEMBERED = 200_000


class WorkerLost(Declined):
    """A worker is lost."""


class WorkerProxy:
    def __init__(self, executor: "Executor") -> None:
        self.executor, self.is_alive = executor, True
        self.has_blocks: set[str] = set()  # an estimate: the executor asks for any that it lacks
        self.cannot_reach: set[str] = set()  # addresses of other executors
        self._tickets, self._lock = itertools.count(), threading.Lock()
        self._awaited: dict[int, Future[Any]] = {}
        self._dropped: deque[int] = deque()

    def request(self, message_with: Callable[[int], object]) -> Future[Any]:
        answer = Future[Any]()
        with self._lock:
            if self.is_alive:
                self._awaited[ticket := next(self._tickets)] = answer
                self.executor.send(message_with(ticket))
            else:
                answer.set_exception(WorkerLost("has left"))
        return answer

    def send(self, message: object) -> None:
        with self._lock:
            if self.is_alive:
                self.executor.send(message)

    def note_blocks(self, digests: list[str]) -> None:
        if len(self.has_blocks) > _MOST_REMEMBERED:
            self.has_blocks = set()
        self.has_blocks.update(digests)

    def drop(self, key: int) -> None:
        """Takes no lock, as the garbage collector may call it anywhere. It is sent at the next `flush`."""
        self._dropped.append(key)

    def flush(self) -> None:
        with self._lock:
            while self._dropped and self.is_alive:
                self.executor.send(Drop(self._dropped.popleft()))

    def handle(self, answer: Answer) -> None:
        future = self._awaited.pop(answer.ticket)
        if answer.error:
            future.set_exception(answer.error)
        else:
            future.set_result(answer.value)

    def lose(self, reason: str) -> None:
        with self._lock:
            self.is_alive, awaited, self._awaited = False, self._awaited, {}
        for future in awaited.values():
            future.set_exception(WorkerLost(reason))
