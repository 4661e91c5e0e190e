"""Fetching kept rows straight from the executor that holds them."""

import itertools
import threading
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any

from numpy.typing import NDArray

from oxteam.kernels.call import StopFlag
from oxteam.kernels.distributed.messages import Answer, FetchRows, RowsUnavailable
from oxteam.team.net.links import Closed, Link, Network

_PART_BYTES = 2**21
_SILENT_SECONDS = 15
_LOOK_SECONDS = 0.1


class PeerFetcher:
    def __init__(self, network: Network) -> None:
        self._network, self._tickets, self._lock = network, itertools.count(), threading.Lock()
        self._links: dict[str, Link] = {}
        self._awaited: dict[int, tuple[Link, Future[Any]]] = {}

    def fetch(self, address: str, key: int, rows: range, into: NDArray[Any], stop: StopFlag) -> None:
        """In parts, so that a slow link can be told from a dead one."""
        step, asked = max(1, _PART_BYTES // max(1, into[:1].nbytes)), []
        with self._lock:
            link = self._links[address] = self._links.get(address) or self._network.dial(address)
            for part in (rows[at : at + step] for at in range(0, len(rows), step)):
                self._awaited[ticket := next(self._tickets)] = link, (answer := Future[Any]())
                link.send(FetchRows(ticket, key, part))
                asked.append((part, answer))
        while asked:
            (part, answer), deadline = asked.pop(0), monotonic() + _SILENT_SECONDS
            while not wait([answer], _LOOK_SECONDS).done:
                stop.check()
                if monotonic() > deadline:
                    link.close()
            if answer.result() is None:
                raise RowsUnavailable(address)
            into[part.start : part.stop] = answer.result()

    def handle(self, link: Link, message: Any) -> bool:
        """Returns whether the message was for us."""
        with self._lock:
            if link not in self._links.values():
                return False
            if isinstance(message, Answer):
                self._awaited.pop(message.ticket)[1].set_result(message.value)
            elif isinstance(message, Closed):
                self._links = {address: other for address, other in self._links.items() if other is not link}
                for ticket in [ticket for ticket, (asked, _) in self._awaited.items() if asked is link]:
                    self._awaited.pop(ticket)[1].set_result(None)
            return True
