"""One executor, as the driver sees it."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from oxteam.kernels.distributed.messages import Drop
from oxteam.kernels.faults import Declined
from oxteam.team.net.pending import PendingRequests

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
        self.requests, self._lock = PendingRequests[Any](), threading.Lock()
        self._dropped: deque[int] = deque()

    def request(self, message_with: Callable[[int], object]) -> Future[Any]:
        ticket, answer = self.requests.add()
        self.send(message_with(ticket))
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

    def lose(self, reason: str) -> None:
        with self._lock:
            self.is_alive = False
        self.requests.close(lambda: WorkerLost(reason))
