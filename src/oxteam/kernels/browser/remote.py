"""Browsers as a driver sees them: GPUs that it reaches through the leader."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import closing, suppress
from typing import Any

from numpy.typing import NDArray

from oxteam.errors import UserError
from oxteam.kernels.call import StopFlag
from oxteam.kernels.distributed import blocks
from oxteam.kernels.distributed.device import LocalDevice
from oxteam.kernels.distributed.worker_proxy import WorkerLost
from oxteam.kernels.faults import Declined
from oxteam.kernels.gpu.device import Dispatch
from oxteam.kernels.gpu.engine import GpuEngine
from oxteam.team.cluster.client import Cluster
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.rpc import RpcMessage
from oxteam.team.transfer.blob_store import digest_of

_RETRY_SECONDS = 2
_POLL_SECONDS = 0.1
_MOST_TRIES = 3  # another driver's arrays may evict ours from the browser between two of our messages


class Browsers:
    def __init__(self, cluster: Cluster, loop: BackgroundLoop, on_change: Callable[[], None]) -> None:
        self.is_listed = False
        self._cluster, self._loop, self._on_change = cluster, loop, on_change
        self.devices: dict[str, BrowserDevice] = {}
        loop.submit(self._follow())

    async def _follow(self) -> None:
        await asyncio.to_thread(self._cluster.workers)  # by then the leader's address is known
        present = None
        with closing(self._cluster.rpc_client()) as rpc:
            while True:
                try:
                    present = (await rpc.call("browsers", present)).body
                except (OSError, UserError, KeyError):  # the leader is lost, or admits no browsers
                    present = None
                before, self.is_listed = self.devices, True
                self.devices = {
                    name: before.get(name) or BrowserDevice(name, limits, self._cluster, self._loop)
                    for name, limits in (present or {}).items()
                }
                for name in before.keys() - self.devices.keys():
                    before[name].rpc.close()
                self._on_change()
                await asyncio.sleep(_RETRY_SECONDS if present is None else 0)


class BrowserDevice(LocalDevice):
    """Its shaders are written here, and it is the `Gpu` that its own engine runs them on."""

    latency = 0.01
    is_remote = True

    def __init__(self, name: str, limits: dict[str, int], cluster: Cluster, loop: BackgroundLoop) -> None:
        self.rpc, self._cluster, self._loop = cluster.rpc_client(), cluster, loop
        self.buffer_bytes, self.storage_buffers = limits["buffer_bytes"], limits["storage_buffers"]
        self._shown = ""
        super().__init__(name, GpuEngine(self), on_gpu=True)

    def upload(self, array: NDArray[Any], rows: Sequence[range]) -> list[tuple[str, memoryview]]:
        """Nothing is sent until the browser says that it lacks it."""
        content = blocks.bytes_of(array)
        return [(digest_of(content[a:b]), content[a:b]) for a, b in blocks.cuts(array, rows, whole=False)]

    def run(self, dispatch: Dispatch, stop: StopFlag) -> bytes:
        known = {digest: content for array in dispatch.arrays for digest, content in array}
        request = vars(dispatch) | {"name": self.name, "arrays": [[digest for digest, _ in a] for a in dispatch.arrays]}
        lacking: list[str] = []
        for _ in range(_MOST_TRIES):
            answer = self._call(request | {"sent": lacking}, [bytes(known[digest]) for digest in lacking], stop)
            if "error" in answer.body:
                raise Declined(f"failed: {answer.body['error']}")
            if "lacking" not in answer.body:
                if len(answer.pieces[0]) != dispatch.out_bytes:
                    raise Declined("sent a result of the wrong size")
                return bytes(answer.pieces[0])
            lacking = list(known.keys() & answer.body["lacking"])
        raise Declined("keeps losing the arrays that it is sent")

    def show_reason(self, reason: str) -> None:
        async def tell() -> None:
            with closing(self._cluster.rpc_client()) as rpc, suppress(OSError):
                await rpc.call("browser_note", {"name": self.name, "text": reason})

        if reason != self._shown:
            self._shown = reason
            self._loop.submit(tell())

    def _call(self, request: dict[str, Any], pieces: list[bytes], stop: StopFlag) -> RpcMessage:
        self._shown = ""
        calling = self._loop.submit(self.rpc.call("browser_run", request, pieces, bulky=True))
        try:
            while not wait([calling], _POLL_SECONDS).done:
                stop.check()
            return calling.result()
        except (OSError, UserError):
            raise WorkerLost("has left") from None
        finally:
            calling.cancel()
