"""The books of one run: which rows are still to do, who has which tile, and how fast each seat has been."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from oxteam.kernels.distributed import partition, tiling
from oxteam.kernels.distributed.device import Job, Seat
from oxteam.kernels.distributed.transfer_plan import Delivery, Supply
from oxteam.kernels.spans import Spans

_MEMORY = 0.7  # of earlier tiles, in a seat's rate
_TIMED_BYTES, _TIMED_SECONDS = 2**18, 0.02  # a smaller or a quicker transfer says little of a link
_PATIENT_SECONDS = 5  # that a tile must be overdue, if it was owed or the one to redo it is no worker


@dataclass(eq=False)
class Tile:
    seat: Seat
    rows: range
    delivery: Delivery
    moved: int  # bytes, both ways
    seconds: float  # expected, once the seat turns to it
    given: float = field(default_factory=perf_counter)
    due: float = 0.0
    is_owed: bool = False  # to its seat, however slow that is


@dataclass
class Record:
    rows: float = 0.0
    computing: float = 0.0
    busy: float = 0.0  # with transfers
    free_since: float = 0.0
    last_size: int | None = None
    taken: Spans = field(default_factory=Spans)
    won: Spans = field(default_factory=Spans)


class Books:
    def __init__(self, job: Job, wanted: Spans, supply: Supply) -> None:
        self.undone, self.out = wanted, list[Tile]()
        self.records = defaultdict[Seat, Record](Record)
        self._job, self._supply, self._rows = job, supply, job.call.shape[0]
        self._grain = tiling.grain_of(job.call.shape)
        self.bands = next((stock.bands for stock in job.inputs if stock.bands and stock.shape[0] == self._rows), None)

    @property
    def pending(self) -> Spans:
        return self.undone - Spans.of(*(tile.rows for tile in self.out))

    @property
    def depth(self) -> int:
        """Tiles that a seat has at once, so that it never waits for the next. A band has an inside and two edges."""
        return 3 if self.bands else 2

    def cells(self) -> Counter[str]:
        """By each seat's present name: the caller learns its own from the team."""
        row_cells = self._job.call.row_cells
        return sum((Counter({seat.name: r.won.size * row_cells}) for seat, r in self.records.items()), Counter())

    def has_room(self, seat: Seat) -> bool:
        depth = self.depth if seat.rate(self._job.call) else 1
        return sum(tile.seat is seat for tile in self.out) < depth

    def fresh_tile(self, seat: Seat, rivals: Sequence[Seat], is_owed: bool = False) -> Tile | None:
        """The seat's next tile, if the run would end no sooner without it, or it is owed one."""
        call, record, pending = self._job.call, self.records[seat], self.pending
        paces = {rival: self._pace(rival) for rival in {*rivals, seat}}
        share = (paces[seat] or 0) / sum(filter(None, paces.values())) if all(paces.values()) else 1 / len(paces)
        size = tiling.tile_size(self._grain, pending.size, seat.rate(call), share, record.last_size)
        home = seat.home[1] if seat.home[0] == self._rows else Spans()
        if self.bands and (band := self.bands.rows.get(seat)):
            home, most = Spans.of(band), max(size, int((seat.rate(call) or 0) * tiling.USUAL_SECONDS))
            if own := partition.band_rows(pending, band, most, self._grain):
                return self._priced(seat, own, is_owed=True)  # redoing it would undo a move that was chosen
        has_owners = self.bands and self.bands.rows.keys() <= set(rivals)
        if has_owners and not is_owed and self._row_seconds(rivals) * self._likely_rate(seat) > 1:
            return None  # a row takes longer to move than to compute, and its owner would have to fetch it back
        rows = tiling.next_rows(self._rows, size, pending, home, record.taken)
        others = sum(pace for rival, pace in paces.items() if rival is not seat and pace)
        theirs = sum(len(tile.rows) for tile in self.out if tile.seat is not seat)
        without = math.inf if is_owed or not others else (pending.size + theirs) / others
        while tile := self._priced(seat, rows, is_owed):
            if tile.due - tile.given <= without:
                return tile
            if (size := len(rows) // 2) < self._grain:
                break
            rows = tiling.next_rows(self._rows, size, pending, home, record.taken)
        return None

    def late_tile(self, seat: Seat, stands_by: bool) -> Tile | None:
        """Another's tile that this idle seat would finish much sooner."""
        if any(tile.seat is seat for tile in self.out):
            return None
        now, dues = perf_counter(), defaultdict[range, list[float]](list)
        for tile in self.out:
            is_left_alone = (stands_by or tile.is_owed) and now < tile.due + _PATIENT_SECONDS
            if Spans.of(tile.rows) & self.undone and not is_left_alone:
                dues[tile.rows].append(tile.due - now)
        for rows, due_in in sorted(((rows, min(due, key=abs)) for rows, due in dues.items()), key=lambda d: -abs(d[1])):
            if not tiling.is_worth_redoing(0, due_in):
                continue
            if (again := self._priced(seat, rows)) and tiling.is_worth_redoing(again.seconds, due_in):
                return again
        return None

    def give(self, tile: Tile) -> None:
        record = self.records[tile.seat]
        record.taken, record.last_size = record.taken | Spans.of(tile.rows), len(tile.rows)
        self.out.append(tile)
        self._supply.promise(tile.seat.place, tile.rows, tile.delivery)

    def settle(self, tile: Tile, computing: float) -> Spans:
        """Note a finished tile. Returns those of its rows that nobody had finished before."""
        seat, record, now = tile.seat, self.records[tile.seat], perf_counter()
        busy, record.free_since = now - max(tile.given, record.free_since), now
        if tile.moved >= _TIMED_BYTES and busy > 1.5 * computing + _TIMED_SECONDS:
            seat.link = math.sqrt(seat.link * tile.moved / (busy - computing))
        record.rows = _MEMORY * record.rows + len(tile.rows)
        record.computing = _MEMORY * record.computing + max(computing, 1e-6)
        # Waiting for something else, such as a compiler, is not held against it.
        record.busy = _MEMORY * record.busy + max(computing, min(busy, computing + tile.moved / seat.link), 1e-6)
        seat.note_rate(self._job.call, record.rows / record.computing)
        self._supply.confirm(seat.place, tile.rows)
        won = Spans.of(tile.rows) & self.undone
        self.undone, record.won = self.undone - won, record.won | won
        return won

    def close(self, working: Sequence[Seat]) -> None:
        """Note who computed what, for the next call."""
        for seat, record in self.records.items():
            seat.home = self._rows, record.won
        output, records = self._job.output, {seat: record for seat, record in self.records.items() if record.won}
        if not output.is_kept or not working:
            return
        if not self.bands or not self.bands.rows.keys() <= set(working):
            won = {seat: record.won for seat, record in records.items() if seat in working}
            output.bands = partition.first_bands(won or {working[0]: output.rows}, self._rows, self._grain)
            return
        rates = {seat: self._likely_rate(seat) for seat in working}
        output.bands = partition.next_bands(self.bands, rates, self._row_seconds(working), self._rows, self._grain)

    def _row_seconds(self, seats: Sequence[Seat]) -> float:
        return self._job.output.row_bytes / min(seat.link for seat in seats)

    def _likely_rate(self, seat: Seat) -> float:
        known = (rate for other in list(self.records) if (rate := other.rate(self._job.call)))
        return seat.rate(self._job.call) or max(known, default=math.inf)

    def _pace(self, seat: Seat) -> float | None:
        record = self.records[seat]
        return record.rows / record.busy if record.busy else seat.rate(self._job.call)

    def _priced(self, seat: Seat, rows: range, is_owed: bool = False) -> Tile | None:
        if (delivery := self._supply.plan(seat.place, rows)) is None:
            return None
        output = self._job.output
        moved = delivery.size + len(rows) * output.row_bytes * (seat.is_remote and not output.is_kept)
        tile = Tile(seat, rows, delivery, moved, seat.latency + moved / seat.link + len(rows) / self._likely_rate(seat))
        tile.is_owed = is_owed
        tile.due = max([tile.given, *(other.due for other in self.out if other.seat is seat)]) + tile.seconds
        return tile
