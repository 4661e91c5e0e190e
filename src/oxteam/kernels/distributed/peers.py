"""Fetching kept rows straight from the executor that holds them."""

import threading
from concurrent.futures import wait
from time import monotonic
from typing import Any

from numpy.typing import NDArray

from oxteam.kernels.call import StopFlag
from oxteam.kernels.distributed.messages import Answer, FetchRows, RowsUnavailable
from oxteam.team.net.links import Closed, Link, Network
from oxteam.team.net.pending import PendingRequests
from oxteam.timeouts import TIMEOUTS

_PART_BYTES = 2**21
_POLL_SECONDS = 0.1


class PeerFetcher:
    def __init__(self, network: Network) -> None:
        self._network, self._lock = network, threading.Lock()
        self._links: dict[str, Link] = {}  # by address
        self._requests: dict[Link, PendingRequests[NDArray[Any] | None]] = {}

    def fetch(self, address: str, key: int, rows: range, into: NDArray[Any], stop: StopFlag) -> None:
        """In parts, so that a slow link can be told from a dead one."""
        step, requested = max(1, _PART_BYTES // max(1, into[:1].nbytes)), []
        with self._lock:
            if (link := self._links.get(address)) is None:
                link = self._links[address] = self._network.dial(address)
                self._requests[link] = PendingRequests()
            for part in (rows[at : at + step] for at in range(0, len(rows), step)):
                ticket, answer = self._requests[link].add()
                link.send(FetchRows(ticket, key, part))
                requested.append((part, answer))
        while requested:
            (part, answer), deadline = requested.pop(0), monotonic() + TIMEOUTS.peer_silence
            while not wait([answer], _POLL_SECONDS).done:
                stop.check()
                if monotonic() > deadline:
                    link.close()
            if answer.exception() or answer.result() is None:
                raise RowsUnavailable(address)
            into[part.start : part.stop] = answer.result()

    def handle(self, link: Link, message: Any) -> bool:
        """Returns whether the message came over one of these links."""
        with self._lock:
            if link not in self._requests:
                return False
            if isinstance(message, Answer):
                self._requests[link].resolve(message.ticket, message.value)
            elif isinstance(message, Closed):
                self._links = {address: other for address, other in self._links.items() if other is not link}
                self._requests.pop(link).close(ConnectionError)
            return True
