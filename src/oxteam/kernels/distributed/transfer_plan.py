"""Where each row that a tile reads comes from, during one run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from oxteam.kernels.distributed import messages as m
from oxteam.kernels.distributed.array import DistributedArray
from oxteam.kernels.distributed.device import RunContext
from oxteam.kernels.distributed.worker_proxy import WorkerProxy
from oxteam.kernels.spans import Spans


class InputLost(Exception):
    """Rows of a kept input were lost with a worker, and must be recomputed."""


@dataclass
class Transfer:
    sources: list[m.RowSource] = field(default_factory=list)
    size: int = 0  # in bytes that must cross a link
    blocks: dict[str, memoryview] = field(default_factory=dict)


class TransferPlanner:
    def __init__(self, context: RunContext, served_blocks: dict[str, memoryview]) -> None:
        """`served_blocks` is where executors' requests for blocks are answered from."""
        self._context, self._served_blocks = context, served_blocks
        # Rows that each executor will have once the tiles already sent to it have loaded their inputs.
        self._sent = defaultdict[tuple[WorkerProxy | None, DistributedArray], Spans](Spans)

    def plan(self, host: WorkerProxy | None, rows: range) -> Transfer | None:
        """None if `host` cannot reach a holder of some row."""
        transfer = Transfer()
        for array, wanted in self._reads(rows):
            if not (wanted := wanted - array.held_by(host) - self._sent[host, array]):
                continue
            if array.lost(wanted):
                raise InputLost
            for holder in [holder for holder in list(array.holders) if holder is not None and array.is_kept]:
                address = holder.executor.address
                if host is None or address not in host.cannot_reach:
                    there = wanted & array.held_by(holder)
                    transfer.sources += [m.FromPeer(array.key, run, address) for run in there]
                    transfer.size += there.size * array.row_bytes
                    wanted -= there
            if wanted - array.held_by(None):
                return None
            if array.is_kept:
                transfer.sources += [m.Inline(array.key, run, array.local[run.start : run.stop]) for run in wanted]
                transfer.size += wanted.size * array.row_bytes
            elif blocks := array.blocks(wanted):
                transfer.sources.append(m.ByHash(array.key, [(start, digest) for start, digest, _ in blocks]))
                transfer.blocks |= {digest: content for _, digest, content in blocks}
        if host is not None:
            unsent = (block for digest, block in transfer.blocks.items() if digest not in host.has_blocks)
            transfer.size += sum(map(len, unsent))
        return transfer

    def note_sent(self, host: WorkerProxy | None, rows: range, transfer: Transfer) -> None:
        if host is not None:  # local devices load in separate threads, so one cannot rely on another's rows
            self._served_blocks.update(transfer.blocks)
            host.note_blocks(list(transfer.blocks))
            for array, wanted in self._reads(rows):
                self._sent[host, array] |= wanted

    def note_received(self, host: WorkerProxy | None, rows: range) -> None:
        """A tile is done, so its host now holds the rows that it read."""
        for array, wanted in self._reads(rows):
            if array.is_kept:
                array.add(host, wanted)

    def _reads(self, rows: range) -> Iterator[tuple[DistributedArray, Spans]]:
        """An array that is passed twice is listed once."""
        reads = defaultdict[DistributedArray, Spans](Spans)
        for array, wanted in zip(self._context.inputs, self._context.call.rows_read(rows), strict=True):
            reads[array] |= wanted
        return iter(reads.items())
