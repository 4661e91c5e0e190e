"""The executor's side. One thread loads the next tile's inputs while others compute.

Each array is allocated whole, but only the rows that tiles read are filled. Untouched pages use no memory.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels import binning
from oxteam.kernels.call import Call, Engine, StopFlag
from oxteam.kernels.cpu.engine import CpuEngine
from oxteam.kernels.distributed import messages as m
from oxteam.kernels.distributed.blocks import block_bytes, bytes_of
from oxteam.kernels.distributed.buffer_pool import BufferPool
from oxteam.kernels.distributed.peers import PeerFetcher
from oxteam.kernels.faults import Cancelled, CellFault, Declined, KernelOverflowError
from oxteam.kernels.gpu.native import open_gpu
from oxteam.team.executors.runtime import ExecutorContext
from oxteam.team.net.links import Link
from oxteam.team.transfer.blob_store import BlobCache

_RECENT_BYTES = 2**28  # blocks cached in memory as well as on disk
_REQUEST_BYTES = 2**25
_program_of = lru_cache(maxsize=64)(pickle.loads)


def serve(context: ExecutorContext) -> None:
    worker = _Worker(context, threads=context.inbox.get())
    while True:
        worker.handle(context.inbox.get())


@dataclass
class _WorkerRun:
    call: Call
    arrays: dict[int, NDArray[Any]]
    inputs: list[int]
    output: NDArray[Any] | None
    stop: StopFlag = field(default_factory=StopFlag)
    failure: Exception | None = None  # fails later tiles too, as they rely on rows that the failed one was to load


class _Worker:
    def __init__(self, context: ExecutorContext, threads: int) -> None:
        self._context, self._peers = context, PeerFetcher(context.network)
        self._engines: dict[bool, Engine] = {False: CpuEngine(threads)}  # by whether it is the GPU
        self._computing = {on_gpu: ThreadPoolExecutor(1) for on_gpu in (False, True)}
        self._loading, self._saving = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._runs: dict[int, _WorkerRun] = {}
        self._kept: dict[int, NDArray[Any]] = {}
        self._buffers = BufferPool()
        self._recent, self._recent_bytes = OrderedDict[str, bytes](), 0
        self._cache = BlobCache() if context.fetcher else None
        context.intercept = self._intercept

    def handle(self, message: Any) -> None:
        match message:
            case m.OpenGpu(ticket, number):
                self._computing[True].submit(self._answer, ticket, partial(self._open_gpu, number))
            case m.Begin(number, program, fields, inputs, output):
                arrays = {spec.key: self._array(spec) for spec in inputs}
                call, keys = Call(_program_of(program), *fields), [spec.key for spec in inputs]
                self._runs[number] = _WorkerRun(call, arrays, keys, self._array(output) if output else None)
            case m.ComputeTile():
                self._loading.submit(self._load_inputs, self._runs[message.run], message)
            case m.End(number):
                self._runs.pop(number).stop.set()
            case m.Drop(key):
                self._kept.pop(key, None)
                self._buffers = self._buffers if self._kept else BufferPool()

    def _intercept(self, link: Link, message: Any) -> bool:
        if isinstance(message, m.FetchRows):
            array, rows = self._kept.get(message.key), message.rows
            link.send(m.Answer(message.ticket, None if array is None else array[rows.start : rows.stop]))
            return True
        return self._peers.handle(link, message)

    def _array(self, spec: m.ArraySpec) -> NDArray[Any]:
        if not spec.is_kept:
            return np.empty(spec.shape, spec.dtype)
        if spec.key not in self._kept:
            self._kept[spec.key] = self._buffers.empty(spec.shape, spec.dtype)
        return self._kept[spec.key]

    def _open_gpu(self, number: int) -> bool:
        self._engines[True], is_hardware = open_gpu(number)
        return is_hardware

    def _answer(self, ticket: int, work: Callable[[], Any]) -> None:
        try:
            self._context.send(m.Answer(ticket, work()))
        except (CellFault, KernelOverflowError, Declined, Cancelled, m.RowsUnavailable) as error:
            self._context.send(m.Answer(ticket, error=error))
        except Exception as error:
            self._context.send(m.Answer(ticket, error=Declined(f"failed: {error!r}")))

    def _load_inputs(self, run: _WorkerRun, tile: m.ComputeTile) -> None:
        try:
            for source in tile.sources if run.failure is None else ():
                run.stop.check()
                match source:
                    case m.FromPeer(key, rows, address):
                        self._peers.fetch(address, key, rows, run.arrays[key], run.stop)
                    case m.Inline(key, rows, values):
                        run.arrays[key][rows.start : rows.stop] = values
                    case m.ByHash(key, blocks):
                        self._load_blocks(run, bytes_of(run.arrays[key]), blocks)
        except Exception as error:
            run.failure = error
        self._computing[tile.on_gpu].submit(self._answer, tile.ticket, partial(self._compute, run, tile, run.failure))

    def _load_blocks(self, run: _WorkerRun, into: memoryview, blocks: list[tuple[int, str]]) -> None:
        step = _REQUEST_BYTES // block_bytes(len(into))
        for some in (blocks[at : at + step] for at in range(0, len(blocks), step)):
            run.stop.check()
            found = {digest: self._cached(digest) for _, digest in some}
            requested = {digest: self._context.ask("block", digest) for digest, known in found.items() if known is None}
            for start, digest in some:
                content = found[digest] or requested[digest].result()
                into[start : start + len(content)] = content
                self._cache_block(digest, content, is_new=digest in requested)

    def _cached(self, digest: str) -> bytes | None:
        return self._recent.get(digest) or (self._cache.get(digest) if self._cache else None)

    def _cache_block(self, digest: str, content: bytes, is_new: bool) -> None:
        self._recent_bytes += len(content) - len(self._recent.pop(digest, b""))
        self._recent[digest] = content
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1])
        if is_new and self._cache:
            self._saving.submit(self._cache.put, digest, content)

    def _compute(self, run: _WorkerRun, tile: m.ComputeTile, failure: Exception | None) -> m.TileResult:
        if failure:
            raise failure
        run.stop.check()
        rows, arrays = tile.rows, [run.arrays[key] for key in run.inputs]
        out = run.call.new_output(len(rows)) if run.output is None else run.output[rows.start : rows.stop]
        seconds = binning.compute(self._engines[tile.on_gpu], run.call, arrays, rows, out, run.stop)
        return m.TileResult(out if run.output is None else None, seconds)
