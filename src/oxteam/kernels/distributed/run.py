"""One run of a call: it starts on the caller's cores, and calls on others if there proves to be enough to do."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from types import MappingProxyType
from typing import TYPE_CHECKING

from oxteam.errors import UserError, count
from oxteam.kernels import faults
from oxteam.kernels.call import Stop
from oxteam.kernels.distributed import tiling
from oxteam.kernels.distributed.device import Job, OwnSeat, Seat
from oxteam.kernels.distributed.devices import Roster
from oxteam.kernels.distributed.messages import Computed, Unreachable
from oxteam.kernels.distributed.tile_scheduler import Books, Tile
from oxteam.kernels.distributed.transfer_plan import Delivery, Starved, Supply
from oxteam.kernels.distributed.worker_proxy import Gone
from oxteam.kernels.faults import Declined, Fault, Stopped
from oxteam.kernels.gpu.engine import objection
from oxteam.kernels.spans import Spans

if TYPE_CHECKING:
    from oxteam.kernels.distributed.pool import Fleet

_LOOK_SECONDS = 0.02  # at tiles that may have become late
_GPU_SECONDS = 0.5  # of work, which repays looking for a GPU
_CLAIM_SECONDS = 1
_SETTLE_SECONDS = 60

Events = SimpleQueue[tuple[Tile, Future[Computed]] | None]


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    cells: Mapping[str, int]  # by worker


@dataclass(frozen=True)
class Manner:
    """How the user wants a call run."""

    roster: Roster
    backend: str
    spread: bool = False
    workers: int = 0
    timeout: float | None = None
    on_progress: Callable[[Progress], object] | None = None
    on_join: Callable[[str], object] | None = None
    cancelled: Stop = field(default_factory=Stop)


class Run:
    def __init__(self, job: Job, wanted: Spans, manner: Manner) -> None:
        self._job, self._wanted, self._manner, self._roster = job, wanted, manner, manner.roster
        self._events: Events = SimpleQueue()
        self._offered: dict[str, memoryview] = {}
        self._books = Books(job, wanted, Supply(job, self._offered))
        self._declined: dict[Seat, str] = {}
        self._greeted: set[Seat] = set()
        self._no_gpu = objection(job.call)
        self._suits_gpu = manner.backend == "auto" and not self._no_gpu
        self._has_remote_input = not all(stock.is_all_here for stock in job.inputs)
        is_asked_for = manner.spread or bool(manner.workers)
        self._with_team = manner.backend != "python" and (
            self._roster.has_team or is_asked_for or self._has_remote_input
        )
        self._starts_here = manner.backend != "webgpu" and not (
            is_asked_for or self._has_remote_input or self._books.bands
        )

    @property
    def _fleet(self) -> "Fleet | None":
        return self._roster.fleet if self._with_team else None

    def finish(self) -> None:
        """Raises `Starved` if an input has lost rows. Those of the output that are done by then stay done."""
        try:
            self._manner.cancelled.follower = self._job.stop
            self._manner.cancelled.check()
            if not self._starts_here or not self._finish_here():
                with self._roster.in_use(self._wake, self._with_team, self._offered):
                    self._gather()
                    self._share()
                    if self._wanted == self._job.output.rows:
                        self._books.close(self._seats()[0])
        except Fault as fault:
            raise self._job.call.error_of(fault, 32 if self._manner.backend == "webgpu" else 64) from None
        finally:
            self._job.end()

    def _finish_here(self) -> bool:
        """Compute ever larger tiles, for as long as the rest is not worth sharing."""
        job, books, manner = self._job, self._books, self._manner
        seat = self._roster.own_seats(manner.backend)[0]
        assert isinstance(seat, OwnSeat)
        total, may_use_gpu = job.call.shape[0], self._suits_gpu and self._roster.may_have_gpu
        row_bytes = job.output.row_bytes + sum(stock.row_bytes * stock.shape[0] for stock in job.inputs) / total
        is_watched = self._with_team or manner.on_progress or (may_use_gpu and job.call.program.loops)
        grain = tiling.grain_of(job.call.shape)
        size, spent = grain if is_watched else total, 0.0
        self._greet([seat])
        while books.undone:
            rows = next(iter(books.undone))[:size]
            books.give(tile := Tile(seat, rows, Delivery(), 0, 0))
            self._accept(tile, computed := seat.compute(job, rows))
            left, rate, spent = books.undone.size, len(rows) / max(computed.seconds, 1e-6), spent + computed.seconds
            repays_team = job.output.is_kept or tiling.repays_sharing(left / rate, left * row_bytes / 2)
            repays = (self._with_team and repays_team) or (may_use_gpu and left / rate > _GPU_SECONDS)
            if repays and min(spent, left / rate) > tiling.TELLING_SECONDS:
                return False
            size = tiling.trial_size(grain, total, rate, len(rows))
        return True

    def _gather(self) -> None:
        """Wait for those who must be there from the start."""
        manner, fleet = self._manner, self._fleet
        if manner.backend == "webgpu" or (self._suits_gpu and self._roster.may_have_gpu):
            self._roster.open_gpu()
        if fleet and not self._starts_here:
            self._wait(lambda: fleet.is_claimed, _CLAIM_SECONDS)
        if manner.spread or manner.backend == "webgpu":
            self._wait(self._is_settled, _SETTLE_SECONDS)

        def present() -> int:
            return len({seat.name.removesuffix(" (GPU)") for seat in self._seats()[0]})

        if not self._wait(lambda: present() >= manner.workers, manner.timeout):
            ready = count(present(), "worker")
            raise UserError(f"After {manner.timeout} s, {ready} can compute this kernel, not {manner.workers}.")

    def _is_settled(self) -> bool:
        self._seats()  # which opens the executors' GPUs
        fleet, gpu = self._fleet, self._roster.gpu_is_hardware
        return (fleet is None or fleet.is_settled) and (gpu is None or gpu.done())

    def _wait(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        started = perf_counter()
        while not condition():
            if seconds is not None and perf_counter() > started + seconds:
                return False
            self._hear()
        return True

    def _seats(self) -> tuple[list[Seat], list[Seat]]:
        """Those that work, and those of a caller that only stands by."""
        job, fleet, backend = self._job, self._fleet, self._manner.backend
        own, others = self._roster.own_seats(backend), fleet.seats(backend) if fleet else []
        is_pipeline = job.output.is_kept or self._has_remote_input
        for seat in (*own, *others):
            if seat not in self._declined and seat.on_gpu and self._no_gpu:
                self._decline(seat, self._no_gpu)
            elif seat not in self._declined and seat.is_remote and not seat.place and is_pipeline:
                self._decline(seat, "cannot hold a pipeline's rows")
        own, others = ([seat for seat in seats if seat not in self._declined] for seats in (own, others))
        stands_by = fleet is not None and fleet.own_worker is None
        working, standing_by = (others, own) if stands_by else (others + own, [])  # their tiles have further to go
        self._greet(working)
        return working, standing_by

    def _share(self) -> None:
        books = self._books
        while books.undone:
            working, standing_by = self._seats()
            seats = working or standing_by
            self._greet(seats)
            for _ in range(books.depth):
                for seat in seats:
                    if books.pending and books.has_room(seat):
                        is_owed = self._manner.spread and not books.records[seat].taken
                        self._give(books.fresh_tile(seat, seats, is_owed))
            for seat in (*working, *standing_by):
                if not books.out:
                    self._give(books.fresh_tile(seat, ()))
                elif not books.pending or seat not in seats:
                    self._give(books.late_tile(seat, stands_by=seat not in seats))
            if not books.out and self._is_settled() and not any(self._seats()):
                raise self._nobody_can()
            self._hear()

    def _give(self, tile: Tile | None) -> None:
        if tile:
            self._books.give(tile)
            future = tile.seat.start(self._job, tile.rows, tile.delivery.fills)
            future.add_done_callback(partial(_report, self._events, tile))

    def _wake(self) -> None:
        self._events.put(None)

    def _hear(self) -> None:
        self._manner.cancelled.check()
        with suppress(Empty):
            if event := self._events.get(timeout=_LOOK_SECONDS):
                tile, future = event
                try:
                    computed = future.result()
                except (Fault, Declined, Unreachable, Stopped) as error:
                    self._books.out.remove(tile)
                    self._handle(tile.seat, error)
                else:
                    self._accept(tile, computed)

    def _accept(self, tile: Tile, computed: Computed) -> None:
        books, output, seat = self._books, self._job.output, tile.seat
        books.out.remove(tile)
        won = books.settle(tile, computed.seconds)
        for rows in won if computed.values is not None else ():
            output.here[rows.start : rows.stop] = computed.values[rows.start - tile.rows.start :][: len(rows)]  # type: ignore[index]
        output.add(seat.place if output.is_kept else None, won)
        if won and self._manner.on_progress:
            cells = dict(books.cells())
            total = self._wanted.size * self._job.call.row_cells
            self._manner.on_progress(Progress(sum(cells.values()), total, MappingProxyType(cells)))
        self._manner.cancelled.check()

    def _handle(self, seat: Seat, error: Exception) -> None:
        fleet = self._roster.fleet
        if isinstance(error, Fault) and seat.on_gpu and self._manner.backend == "auto":  # a CPU has the last word
            is_overflow = error.reason == faults.OVERFLOW
            self._decline(seat, "has 32-bit ints, which this kernel outgrows" if is_overflow else "met an error")
        elif isinstance(error, Unreachable) and fleet:
            if seat.place is None:
                fleet.suspect(error.args[0])
            else:
                seat.place.cannot_reach.add(error.args[0])
            raise Starved  # to begin afresh, as its later tiles counted on those rows
        elif isinstance(error, Declined):
            self._decline(seat, str(error), quietly=isinstance(error, Gone))
        else:
            raise error

    def _decline(self, seat: Seat, reason: str, quietly: bool = False) -> None:
        self._declined[seat] = reason
        if not quietly and self._roster.fleet:
            seat.refuse(f"Left out of {self._job.call.program.name}: a browser {reason}.")
            self._roster.fleet.tell_once(f"{seat.name} is left out of {self._job.call.program.name}: it {reason}.")

    def _nobody_can(self) -> UserError:
        reasons = [f"{seat.name} {reason}" for seat, reason in self._declined.items()]
        if (gpu := self._roster.gpu_is_hardware) and gpu.exception():
            reasons.append(f"this machine {gpu.exception()}")
        name = self._job.call.program.name
        return UserError(f'No GPU can compute {name}: {"; ".join(reasons)}. Use backend="cpu" or "auto".')

    def _greet(self, seats: list[Seat]) -> None:
        for seat in [seat for seat in seats if seat not in self._greeted]:
            self._greeted.add(seat)
            if self._manner.on_join:
                self._manner.on_join(seat.name)


def _report(events: Events, tile: Tile, future: Future[Computed]) -> None:
    """Not a method: a late tile would then keep the run's arrays alive."""
    events.put((tile, future))
