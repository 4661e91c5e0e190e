"""Anything that can compute a tile: the driver's CPU or GPU, an executor's, or a browser."""

import itertools
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from oxteam.kernels import binning
from oxteam.kernels.call import Call, Engine, StopFlag
from oxteam.kernels.distributed import messages as m
from oxteam.kernels.distributed.array import DistributedArray
from oxteam.kernels.distributed.worker_proxy import WorkerProxy
from oxteam.kernels.ir import Program
from oxteam.kernels.spans import Spans

if TYPE_CHECKING:
    from oxteam.kernels.distributed.peers import PeerFetcher

_GIGABIT = 1.1e8
_MOST_RATES = 256
_runs = itertools.count()
_pickled: Callable[[Program], bytes] = lru_cache(maxsize=64)(pickle.dumps)


@dataclass(eq=False)
class RunContext:
    """The state of one run that its devices share."""

    call: Call
    inputs: Sequence[DistributedArray]
    output: DistributedArray
    number: int = field(default_factory=lambda: next(_runs))
    stop: StopFlag = field(default_factory=StopFlag)
    begun: set[WorkerProxy] = field(default_factory=set)
    writing: list[Future[Any]] = field(default_factory=list)  # tiles that write straight into the output

    def __post_init__(self) -> None:
        # `local` allocates on first use, which must happen before several threads can ask for it.
        self.arrays = {array.key: array.local for array in (*self.inputs, self.output)}

    def end(self) -> None:
        self.stop.set()
        for proxy in self.begun:
            proxy.send(m.End(self.number))
        wait(self.writing)
        self.writing.clear()  # or a reference cycle keeps the arrays until the next garbage collection


class Device:
    host: WorkerProxy | None = None  # the executor whose arrays it reads; None for the driver
    latency = 0.0003
    is_remote = False  # its inputs and results cross a link

    def __init__(self, name: str, on_gpu: bool) -> None:
        self.name, self.on_gpu = name, on_gpu
        self.bandwidth = _GIGABIT  # in bytes a second
        # The last output's length, and the rows of it that this device computed.
        self.affinity: tuple[int, Spans] = 0, Spans()
        self._rates: dict[tuple[Program, tuple[int, ...]], float] = {}

    def rate(self, call: Call) -> float | None:
        """Rows per second, without transfers, as last measured."""
        return self._rates.get((call.program, call.shape))

    def note_rate(self, call: Call, rate: float) -> None:
        if len(self._rates) > _MOST_RATES:
            self._rates = {}
        self._rates[call.program, call.shape] = rate

    def start(self, context: RunContext, rows: range, sources: list[m.RowSource]) -> Future[m.TileResult]:
        raise NotImplementedError

    def show_reason(self, reason: str) -> None:
        """Tell the device's owner why it is left out of a call."""


class LocalDevice(Device):
    """Computes in the driver's process, from the driver's arrays."""

    def __init__(
        self, name: str, engine: Engine, on_gpu: bool, peers: Callable[[], "PeerFetcher"] | None = None
    ) -> None:
        super().__init__(name, on_gpu)
        self.engine, self._peers, self._thread = engine, peers, ThreadPoolExecutor(1, "oxteam-device")
        self._loading = ThreadPoolExecutor(1, "oxteam-inputs")

    def start(self, context: RunContext, rows: range, sources: list[m.RowSource]) -> Future[m.TileResult]:
        loaded = self._loading.submit(self._load_inputs, context, sources) if sources else None
        future = self._thread.submit(self.compute, context, rows, loaded)
        context.writing += [] if self.on_gpu else [future]
        return future

    def compute(self, context: RunContext, rows: range, loaded: Future[None] | None = None) -> m.TileResult:
        if loaded:
            loaded.result()
        context.stop.check()
        # A GPU cannot be stopped at once, and so never writes where the user may soon read.
        out = context.call.new_output(len(rows)) if self.on_gpu else context.output.local[rows.start : rows.stop]
        arrays = [array.local for array in context.inputs]
        seconds = binning.compute(self.engine, context.call, arrays, rows, out, context.stop)
        return m.TileResult(out if self.on_gpu else None, seconds)

    def _load_inputs(self, context: RunContext, sources: Sequence[m.RowSource]) -> None:
        for source in sources:
            assert isinstance(source, m.FromPeer) and self._peers
            self._peers().fetch(source.address, source.key, source.rows, context.arrays[source.key], context.stop)


class ExecutorDevice(Device):
    latency = 0.002
    is_remote = True

    def __init__(self, name: str, proxy: WorkerProxy, on_gpu: bool) -> None:
        super().__init__(name, on_gpu)
        self.host: WorkerProxy = proxy

    def start(self, context: RunContext, rows: range, sources: list[m.RowSource]) -> Future[m.TileResult]:
        if self.host not in context.begun:
            context.begun.add(self.host)
            call, output = context.call, context.output.spec if context.output.is_kept else None
            fields = call.shape, call.numbers, call.array_shapes, call.summary
            specs = [array.spec for array in context.inputs]
            self.host.flush()
            self.host.send(m.Begin(context.number, _pickled(call.program), fields, specs, output))
        return self.host.request(lambda ticket: m.ComputeTile(ticket, context.number, rows, self.on_gpu, sources))
