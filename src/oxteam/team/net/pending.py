"""Requests that were sent over a link and still await their replies."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class PendingRequests(Generic[T]):
    """A future for each request, found by the ticket that its reply repeats. Safe to use from several threads."""

    def __init__(self) -> None:
        self._lock, self._tickets = threading.Lock(), itertools.count()
        self._futures: dict[int, Future[T]] = {}
        self._make_error: Callable[[], BaseException] | None = None

    def add(self) -> tuple[int, Future[T]]:
        """A ticket to send with a request, and the future of its reply. After `close`, that has already failed."""
        future = Future[T]()
        future.set_running_or_notify_cancel()  # a request that was sent cannot be cancelled
        with self._lock:
            ticket = next(self._tickets)
            if self._make_error:
                future.set_exception(self._make_error())
            else:
                self._futures[ticket] = future
        return ticket, future

    def resolve(self, ticket: int, value: T, error: BaseException | None = None) -> None:
        """A reply that nobody awaits, being late or repeated, is ignored."""
        if (future := self.discard(ticket)) is None:
            return
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)

    def discard(self, ticket: int) -> Future[T] | None:
        """Stop awaiting a reply."""
        with self._lock:
            return self._futures.pop(ticket, None)

    def close(self, make_error: Callable[[], BaseException]) -> None:
        """The peer is lost: fail every pending request, and every later one, each with an error of its own."""
        with self._lock:
            self._make_error, futures, self._futures = make_error, self._futures, {}
        for future in futures.values():
            future.set_exception(make_error())
