"""Browsers as a caller sees them: GPUs that it reaches through the leader."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import closing, suppress
from typing import Any

from numpy.typing import NDArray

from oxteam.errors import UserError
from oxteam.kernels.call import Stop
from oxteam.kernels.distributed import blocks
from oxteam.kernels.distributed.device import OwnSeat, Seat
from oxteam.kernels.distributed.worker_proxy import Gone
from oxteam.kernels.faults import Declined
from oxteam.kernels.gpu.device import Dispatch
from oxteam.kernels.gpu.engine import GpuEngine
from oxteam.team.cluster.client import Cluster
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.rpc import Message
from oxteam.team.transfer.blob_store import digest_of

_RETRY_SECONDS = 2
_LOOK_SECONDS = 0.1
_MOST_TRIES = 3  # another caller's arrays may push ours out of the browser between two of our messages


class Browsers:
    def __init__(self, cluster: Cluster, loop: BackgroundLoop, on_change: Callable[[], None]) -> None:
        self.is_listed = False
        self._cluster, self._loop, self._on_change = cluster, loop, on_change
        self._seats: dict[str, BrowserSeat] = {}
        loop.submit(self._follow())

    def seats(self) -> list[Seat]:
        return list(self._seats.values())

    async def _follow(self) -> None:
        await asyncio.to_thread(self._cluster.workers)  # by then the leader's address is known
        with closing(self._cluster.rpc_client()) as line:
            while True:
                try:
                    present = (await line.call("browsers", sorted(self._seats) if self.is_listed else None)).body
                except (OSError, UserError, KeyError):  # the leader is lost, or admits no browsers
                    present = None
                before, self.is_listed = self._seats, True
                self._seats = {
                    name: before.get(name) or BrowserSeat(BrowserDevice(name, limits, self._cluster, self._loop))
                    for name, limits in (present or {}).items()
                }
                for name in before.keys() - self._seats.keys():
                    before[name].device.line.close()
                self._on_change()
                await asyncio.sleep(_RETRY_SECONDS if present is None else 0)


class BrowserSeat(OwnSeat):
    latency = 0.01
    is_remote = True

    def __init__(self, device: "BrowserDevice") -> None:
        super().__init__(device.name, GpuEngine(device), True)
        self.device = device

    def refuse(self, reason: str) -> None:
        self.device.show(reason)


class BrowserDevice:
    def __init__(self, name: str, limits: dict[str, int], cluster: Cluster, loop: BackgroundLoop) -> None:
        self.name, self.line, self._cluster, self._loop = name, cluster.rpc_client(), cluster, loop
        self.buffer_bytes, self.storage_buffers = limits["buffer_bytes"], limits["storage_buffers"]
        self._shown = ""

    def upload(self, array: NDArray[Any], rows: Sequence[range]) -> list[tuple[str, memoryview]]:
        """Nothing is sent until the browser says that it lacks it."""
        content = blocks.bytes_of(array)
        return [(digest_of(content[a:b]), content[a:b]) for a, b in blocks.cuts(array, rows, whole=False)]

    def run(self, dispatch: Dispatch, stop: Stop) -> bytes:
        known = {digest: content for array in dispatch.arrays for digest, content in array}
        order = vars(dispatch) | {"name": self.name, "arrays": [[digest for digest, _ in a] for a in dispatch.arrays]}
        lacking: list[str] = []
        for _ in range(_MOST_TRIES):
            answer = self._call(order | {"sent": lacking}, [bytes(known[digest]) for digest in lacking], stop)
            if "error" in answer.body:
                raise Declined(f"failed: {answer.body['error']}")
            if "lacking" not in answer.body:
                if len(answer.pieces[0]) != dispatch.out_bytes:
                    raise Declined("sent a result of the wrong size")
                return bytes(answer.pieces[0])
            lacking = list(known.keys() & answer.body["lacking"])
        raise Declined("keeps losing the arrays that it is sent")

    def show(self, text: str) -> None:
        async def tell() -> None:
            with closing(self._cluster.rpc_client()) as line, suppress(OSError):
                await line.call("browser_note", {"name": self.name, "text": text})

        if text != self._shown:
            self._shown = text
            self._loop.submit(tell())

    def _call(self, order: dict[str, Any], pieces: list[bytes], stop: Stop) -> Message:
        self._shown = ""
        calling = self._loop.submit(self.line.call("browser_run", order, pieces, bulky=True))
        try:
            while not wait([calling], _LOOK_SECONDS).done:
                stop.check()
            return calling.result()
        except (OSError, UserError):
            raise Gone("has left") from None
        finally:
            calling.cancel()
