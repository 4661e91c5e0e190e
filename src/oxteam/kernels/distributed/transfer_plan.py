"""Where each row that a tile reads comes from, during one run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from oxteam.kernels.distributed import messages as m
from oxteam.kernels.distributed.array import Stock
from oxteam.kernels.distributed.device import Job
from oxteam.kernels.distributed.worker_proxy import Outpost
from oxteam.kernels.spans import Spans


class Starved(Exception):
    """Rows of a kept input were lost with a worker, and must be made again."""


@dataclass
class Delivery:
    fills: list[m.Fill] = field(default_factory=list)
    size: int = 0  # in bytes that must cross a link
    blocks: dict[str, memoryview] = field(default_factory=dict)


class Supply:
    def __init__(self, job: Job, offered: dict[str, memoryview]) -> None:
        """`offered` is where executors' requests for blocks are answered from."""
        self._job, self._offered = job, offered
        self._promised = defaultdict[tuple[Outpost | None, Stock], Spans](Spans)  # by tiles that it has been sent

    def plan(self, place: Outpost | None, rows: range) -> Delivery | None:
        """None if `place` cannot reach a holder of some row."""
        delivery = Delivery()
        for stock, wanted in self._reads(rows):
            if not (wanted := wanted - stock.at(place) - self._promised[place, stock]):
                continue
            if stock.lost(wanted):
                raise Starved
            for holder in [holder for holder in list(stock.holders) if holder is not None and stock.is_kept]:
                address = holder.executor.address
                if place is None or address not in place.cannot_reach:
                    there = wanted & stock.at(holder)
                    delivery.fills += [m.FromPeer(stock.key, run, address) for run in there]
                    delivery.size += there.size * stock.row_bytes
                    wanted -= there
            if wanted - stock.at(None):
                return None
            if stock.is_kept:
                delivery.fills += [m.Enclosed(stock.key, run, stock.here[run.start : run.stop]) for run in wanted]
                delivery.size += wanted.size * stock.row_bytes
            elif blocks := stock.blocks(wanted):
                delivery.fills.append(m.ByHash(stock.key, [(start, digest) for start, digest, _ in blocks]))
                delivery.blocks |= {digest: content for _, digest, content in blocks}
        if place is not None:
            delivery.size += sum(
                len(block) for digest, block in delivery.blocks.items() if digest not in place.has_blocks
            )
        return delivery

    def promise(self, place: Outpost | None, rows: range, delivery: Delivery) -> None:
        if place is not None:  # the caller's seats have a thread each, and so cannot count on one another
            self._offered.update(delivery.blocks)
            place.note_blocks(list(delivery.blocks))
            for stock, wanted in self._reads(rows):
                self._promised[place, stock] |= wanted

    def confirm(self, place: Outpost | None, rows: range) -> None:
        """A tile is done, and so its place has what it read."""
        for stock, wanted in self._reads(rows):
            if stock.is_kept:
                stock.add(place, wanted)

    def _reads(self, rows: range) -> Iterator[tuple[Stock, Spans]]:
        """An array that is passed twice is listed once."""
        reads = defaultdict[Stock, Spans](Spans)
        for stock, wanted in zip(self._job.inputs, self._job.call.rows_read(rows), strict=True):
            reads[stock] |= wanted
        return iter(reads.items())
