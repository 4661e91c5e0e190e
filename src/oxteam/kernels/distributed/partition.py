"""Which worker keeps which rows (its shard) from one step of a pipeline to the next.

Moving a row can cost forty times as much as computing it, and the number of steps to come is unknown. So, as in the
ski-rental problem, rows move once the time lost by not moving them equals the cost of the move.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from oxteam.kernels.spans import Spans

Worker = Any

_DECAY = 0.8  # the weight of earlier steps in a worker's rate
_MESSAGE_SECONDS = 0.002  # the overhead of a step that several workers share


@dataclass(frozen=True)
class Partition:
    rows: Mapping[Worker, range]  # in order, and covering the result
    rates: Mapping[Worker, float]  # in rows a second
    lost_seconds: float = 0.0


def first_partition(completed: Mapping[Worker, Spans], total: int, grain: int) -> Partition:
    sizes = {worker: rows.size for worker, rows in sorted(completed.items(), key=lambda item: item[1].runs) if rows}
    return Partition(_cut(sizes, total, grain), {})


def next_partition(
    partition: Partition, seen: Mapping[Worker, float], row_seconds: float, total: int, grain: int
) -> Partition:
    """After a step, in which the workers' rates were `seen`. `row_seconds` is the cost of moving a row."""
    rates = {
        worker: _DECAY * partition.rates.get(worker, seen[worker]) + (1 - _DECAY) * seen[worker]
        for worker in dict.fromkeys([*partition.rows, *seen])
    }

    def seconds(rows: Mapping[Worker, range]) -> float:
        computing = max(len(shard) / rates[worker] for worker, shard in rows.items())
        return computing if len(rows) == 1 else max(computing, row_seconds) + row_seconds + _MESSAGE_SECONDS

    better = min(_cut(rates, total, grain), {max(rates, key=rates.__getitem__): range(total)}, key=seconds)
    lost = max(0.0, partition.lost_seconds + seconds(partition.rows) - seconds(better))
    gained = (Spans.of(shard) - Spans.of(partition.rows.get(worker, range(0))) for worker, shard in better.items())
    moved = sum(rows.size for rows in gained)
    if moved and lost > moved * row_seconds:
        return Partition(better, rates)
    return Partition(partition.rows, rates, lost if moved else 0.0)


def shard_rows(pending: Spans, shard: range, size: int, grain: int) -> range | None:
    """The next rows of a shard: the interior first, while the rows that its edges need arrive from neighbours."""
    return next((run[:size] for part in (shard[grain:-grain], shard) for run in pending & Spans.of(part)), None)


def _cut(weights: Mapping[Worker, float], total: int, grain: int) -> dict[Worker, range]:
    sums = list(itertools.accumulate(weights.values()))
    edges = [0, *(min(total, round(total * part / sums[-1] / grain) * grain) for part in sums[:-1]), total]
    return {worker: range(a, b) for worker, (a, b) in zip(weights, itertools.pairwise(edges), strict=True) if a < b}
