"""Whatever can take a tile: the caller's cores or GPU, an executor's, or a browser."""

import itertools
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from oxteam.kernels.call import Call, Engine, Stop
from oxteam.kernels.distributed import messages as m
from oxteam.kernels.distributed.array import Stock
from oxteam.kernels.distributed.worker_proxy import Outpost
from oxteam.kernels.ir import Program
from oxteam.kernels.spans import Spans

if TYPE_CHECKING:
    from oxteam.kernels.distributed.peers import Peers

_GIGABIT = 1.1e8
_MOST_RATES = 256
_runs = itertools.count()
_pickled: Callable[[Program], bytes] = lru_cache(maxsize=64)(pickle.dumps)


@dataclass(eq=False)
class Job:
    """One run of a call, as its seats share it."""

    call: Call
    inputs: Sequence[Stock]
    output: Stock
    number: int = field(default_factory=lambda: next(_runs))
    stop: Stop = field(default_factory=Stop)
    begun: set[Outpost] = field(default_factory=set)
    writing: list[Future[Any]] = field(default_factory=list)  # tiles that write straight into the output

    def __post_init__(self) -> None:
        self.arrays = {
            stock.key: stock.here for stock in (*self.inputs, self.output)
        }  # before threads race to make them

    def end(self) -> None:
        self.stop.set()
        for outpost in self.begun:
            outpost.tell(m.End(self.number))
        wait(self.writing)
        self.writing.clear()  # or they would keep this job's arrays until the next collection of garbage


class Seat:
    place: Outpost | None = None  # whose rows it reads
    latency = 0.0003
    is_remote = False  # its inputs and results cross a link

    def __init__(self, name: str, on_gpu: bool) -> None:
        self.name, self.on_gpu = name, on_gpu
        self.link = _GIGABIT  # in bytes a second
        self.home: tuple[int, Spans] = 0, Spans()  # the last output's rows, and those that it computed
        self._rates: dict[tuple[Program, tuple[int, ...]], float] = {}

    def rate(self, call: Call) -> float | None:
        """Rows a second, transfers aside, as last seen."""
        return self._rates.get((call.program, call.shape))

    def note_rate(self, call: Call, rate: float) -> None:
        if len(self._rates) > _MOST_RATES:
            self._rates = {}
        self._rates[call.program, call.shape] = rate

    def start(self, job: Job, rows: range, fills: list[m.Fill]) -> Future[m.Computed]:
        raise NotImplementedError

    def refuse(self, reason: str) -> None:
        """Hear why it is left out of a call."""


class OwnSeat(Seat):
    """Computes in the caller's process, from the caller's arrays."""

    def __init__(self, name: str, engine: Engine, on_gpu: bool, peers: Callable[[], "Peers"] | None = None) -> None:
        super().__init__(name, on_gpu)
        self.engine, self._peers, self._thread = engine, peers, ThreadPoolExecutor(1, "oxteam-seat")
        self._feeding = ThreadPoolExecutor(1, "oxteam-feed")

    def start(self, job: Job, rows: range, fills: list[m.Fill]) -> Future[m.Computed]:
        fed = self._feeding.submit(self._feed, job, fills) if fills else None
        future = self._thread.submit(self.compute, job, rows, fed)
        job.writing += [] if self.on_gpu else [future]
        return future

    def compute(self, job: Job, rows: range, fed: Future[None] | None = None) -> m.Computed:
        if fed:
            fed.result()
        job.stop.check()
        # A GPU cannot be stopped at once, and so never writes where the user may soon read.
        out = job.call.new_output(len(rows)) if self.on_gpu else job.output.here[rows.start : rows.stop]
        seconds = self.engine.compute(job.call, [stock.here for stock in job.inputs], rows, out, job.stop)
        return m.Computed(out if self.on_gpu else None, seconds)

    def _feed(self, job: Job, fills: Sequence[m.Fill]) -> None:
        for fill in fills:
            assert isinstance(fill, m.FromPeer) and self._peers
            self._peers().fetch(fill.address, fill.key, fill.rows, job.arrays[fill.key], job.stop)


class ExecutorSeat(Seat):
    latency = 0.002
    is_remote = True

    def __init__(self, name: str, outpost: Outpost, on_gpu: bool) -> None:
        super().__init__(name, on_gpu)
        self.place: Outpost = outpost

    def start(self, job: Job, rows: range, fills: list[m.Fill]) -> Future[m.Computed]:
        if self.place not in job.begun:
            job.begun.add(self.place)
            call, output = job.call, job.output.slot if job.output.is_kept else None
            fields, slots = (call.shape, call.numbers, call.array_shapes), [stock.slot for stock in job.inputs]
            self.place.flush()
            self.place.tell(m.Begin(job.number, _pickled(call.program), fields, slots, output))
        return self.place.ask(lambda ticket: m.Tile(ticket, job.number, rows, self.on_gpu, fills))
