"""Schedules one run: which rows remain, which device has which tile, and how fast each device has been."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from oxteam.kernels.distributed import tiling
from oxteam.kernels.distributed.device import Device, RunContext
from oxteam.kernels.distributed.partition import first_partition, next_partition, shard_rows
from oxteam.kernels.distributed.transfer_plan import Transfer, TransferPlanner
from oxteam.kernels.spans import Spans

_DECAY = 0.7  # the weight of earlier tiles in a device's rate
_TIMED_BYTES, _TIMED_SECONDS = 2**18, 0.02  # a smaller or quicker transfer is too noisy to measure bandwidth
_GRACE_SECONDS = 5  # how late a tile must be to be redone, if it is reserved or the driver only stands by


@dataclass(eq=False)
class Tile:
    device: Device
    rows: range
    transfer: Transfer
    moved: int  # bytes, both ways
    seconds: float  # expected duration, once the device starts it
    given: float = field(default_factory=perf_counter)
    due: float = 0.0
    is_reserved: bool = False  # for its device, however slow that is


@dataclass
class DeviceStats:
    rows: float = 0.0
    computing: float = 0.0
    busy: float = 0.0  # computing and transfers
    free_since: float = 0.0
    last_size: int | None = None
    taken: Spans = field(default_factory=Spans)
    completed: Spans = field(default_factory=Spans)


class TileScheduler:
    def __init__(self, context: RunContext, wanted: Spans, transfers: TransferPlanner) -> None:
        self.unfinished, self.running = wanted, list[Tile]()
        self.device_stats = defaultdict[Device, DeviceStats](DeviceStats)
        self._context, self._transfers, self._rows = context, transfers, context.call.shape[0]
        self._grain = tiling.grain_of(context.call.shape)
        aligned = (array for array in context.inputs if array.shape[0] == self._rows)
        self.partition = next((array.partition for array in aligned if array.partition), None)
        # Tiles queued per device, so that it never waits. A shard is three: its interior and two edges.
        self.depth = 3 if self.partition else 2

    @property
    def pending(self) -> Spans:
        return self.unfinished - Spans.of(*(tile.rows for tile in self.running))

    def cells(self) -> Counter[str]:
        """Finished cells by each device's current name: the driver learns its own on reaching the team."""
        cells = Counter[str]()
        for device, stats in self.device_stats.items():
            cells[device.name] += stats.completed.size * self._context.call.row_cells
        return +cells

    def has_room(self, device: Device) -> bool:
        depth = self.depth if device.rate(self._context.call) else 1
        return sum(tile.device is device for tile in self.running) < depth

    def next_tile(self, device: Device, candidates: Sequence[Device], is_reserved: bool = False) -> Tile | None:
        """The device's next tile. None if the run would end sooner without it, unless `is_reserved`."""
        call, stats, pending = self._context.call, self.device_stats[device], self.pending
        throughputs = {other: self._throughput(other) for other in {*candidates, device}}
        rates = [rate for rate in throughputs.values() if rate]
        share = (throughputs[device] or 0) / sum(rates) if len(rates) == len(throughputs) else 1 / len(throughputs)
        size = tiling.tile_size(self._grain, pending.size, device.rate(call), share, stats.last_size)
        affinity = device.affinity[1] if device.affinity[0] == self._rows else Spans()
        if self.partition and (shard := self.partition.rows.get(device)):
            affinity, most = Spans.of(shard), max(size, int((device.rate(call) or 0) * tiling.USUAL_SECONDS))
            if own := shard_rows(pending, shard, most, self._grain):
                # Another device redoing it would move rows out of the shard.
                return self._estimated(device, own, is_reserved=True)
        has_owners = self.partition and self.partition.rows.keys() <= set(candidates)
        if has_owners and not is_reserved and self._row_seconds(candidates) * self._likely_rate(device) > 1:
            return None  # a row takes longer to move than to compute, and its owner would have to fetch it back
        rows = tiling.next_rows(self._rows, size, pending, affinity, stats.taken)
        others = sum(throughput for other, throughput in throughputs.items() if other is not device and throughput)
        theirs = sum(len(tile.rows) for tile in self.running if tile.device is not device)
        without = math.inf if is_reserved or not others else (pending.size + theirs) / others
        while tile := self._estimated(device, rows, is_reserved):
            if tile.due - tile.given <= without:
                return tile
            if (size := len(rows) // 2) < self._grain:
                break
            rows = tiling.next_rows(self._rows, size, pending, affinity, stats.taken)
        return None

    def backup_tile(self, device: Device, stands_by: bool) -> Tile | None:
        """Speculative execution: a copy of another device's tile that this idle one would finish much sooner."""
        if any(tile.device is device for tile in self.running):
            return None
        now, dues = perf_counter(), defaultdict[range, list[float]](list)
        for tile in self.running:
            is_left_alone = (stands_by or tile.is_reserved) and now < tile.due + _GRACE_SECONDS
            if Spans.of(tile.rows) & self.unfinished and not is_left_alone:
                dues[tile.rows].append(tile.due - now)
        for rows, due_in in sorted(((rows, min(due, key=abs)) for rows, due in dues.items()), key=lambda d: -abs(d[1])):
            if not tiling.is_worth_redoing(0, due_in):
                continue
            if (again := self._estimated(device, rows)) and tiling.is_worth_redoing(again.seconds, due_in):
                return again
        return None

    def assign(self, tile: Tile) -> None:
        stats = self.device_stats[tile.device]
        stats.taken, stats.last_size = stats.taken | Spans.of(tile.rows), len(tile.rows)
        self.running.append(tile)
        self._transfers.note_sent(tile.device.host, tile.rows, tile.transfer)

    def complete(self, tile: Tile, computing: float) -> Spans:
        """Note a finished tile. Returns those of its rows that nobody had finished before."""
        device, stats, now = tile.device, self.device_stats[tile.device], perf_counter()
        busy, stats.free_since = now - max(tile.given, stats.free_since), now
        if tile.moved >= _TIMED_BYTES and busy > 1.5 * computing + _TIMED_SECONDS:
            device.bandwidth = math.sqrt(device.bandwidth * tile.moved / (busy - computing))
        stats.rows = _DECAY * stats.rows + len(tile.rows)
        stats.computing = _DECAY * stats.computing + max(computing, 1e-6)
        # Other delays, such as compiling, do not count against the device.
        stats.busy = _DECAY * stats.busy + max(computing, min(busy, computing + tile.moved / device.bandwidth), 1e-6)
        device.note_rate(self._context.call, stats.rows / stats.computing)
        self._transfers.note_received(device.host, tile.rows)
        completed = Spans.of(tile.rows) & self.unfinished
        self.unfinished, stats.completed = self.unfinished - completed, stats.completed | completed
        return completed

    def close(self, working: Sequence[Device]) -> None:
        """Note who computed what, for the next call."""
        for device, stats in self.device_stats.items():
            device.affinity = self._rows, stats.completed
        output = self._context.output
        if not output.is_kept or not working:
            return
        if not self.partition or not self.partition.rows.keys() <= set(working):
            done = {d: stats.completed for d, stats in self.device_stats.items() if stats.completed and d in working}
            output.partition = first_partition(done or {working[0]: output.rows}, self._rows, self._grain)
            return
        rates = {device: self._likely_rate(device) for device in working}
        output.partition = next_partition(self.partition, rates, self._row_seconds(working), self._rows, self._grain)

    def _row_seconds(self, devices: Sequence[Device]) -> float:
        return self._context.output.row_bytes / min(device.bandwidth for device in devices)

    def _likely_rate(self, device: Device) -> float:
        known = (rate for other in list(self.device_stats) if (rate := other.rate(self._context.call)))
        return device.rate(self._context.call) or max(known, default=math.inf)

    def _throughput(self, device: Device) -> float | None:
        stats = self.device_stats[device]
        return stats.rows / stats.busy if stats.busy else device.rate(self._context.call)

    def _estimated(self, device: Device, rows: range, is_reserved: bool = False) -> Tile | None:
        if (transfer := self._transfers.plan(device.host, rows)) is None:
            return None
        output = self._context.output
        moved = transfer.size + len(rows) * output.row_bytes * (device.is_remote and not output.is_kept)
        seconds = device.latency + moved / device.bandwidth + len(rows) / self._likely_rate(device)
        tile = Tile(device, rows, transfer, moved, seconds, is_reserved=is_reserved)
        tile.due = max([tile.given, *(other.due for other in self.running if other.device is device)]) + tile.seconds
        return tile
