"""Which rows a worker takes next, and how many."""

import math

from oxteam.kernels.spans import Spans

SHORTEST_SECONDS = 0.005  # a tile this long outweighs the cost of its messages
MEASURABLE_SECONDS = 0.002  # a shorter time mostly measures waking threads
USUAL_SECONDS = 0.05  # short, since the next rows may be far harder than the last
_PARTS = 8  # tiles per fair share: a worker queues two, and its speed may be overestimated
_START_SECONDS = 0.02  # with less work than this, the team is not asked
_COPY_BYTES_A_SECOND = 5e8  # how fast a driver hashes and encrypts


def grain_of(shape: tuple[int, ...]) -> int:
    """The rows of a worker's first tile. Others are multiples of it, which keeps a CPU's blocks whole."""
    most = 64 if math.prod(shape[1:]) < 4 else 4
    return int(min(most, 2 ** int(math.log2(max(1, shape[0] // 32)))))


def tile_size(grain: int, left: int, rate: float | None, share: float, last_size: int | None) -> int:
    """`rate` is the worker's in rows a second, and `share` its part of the team's. Tiles shrink towards the end."""
    if rate is None:
        return grain
    fair, last_size = left * share, last_size or grain
    size = min(fair / _PARTS, rate * USUAL_SECONDS, 2 * last_size)
    quick = min(fair / (_PARTS / 2), rate * SHORTEST_SECONDS, 8 * last_size)
    return max(1, math.ceil(max(size, quick) / grain)) * grain


def trial_size(grain: int, rows: int, rate: float, last_size: int) -> int:
    """The size of the driver's next tile while it works alone: small, as nobody can help if it proves slow."""
    if rows / rate < MEASURABLE_SECONDS:
        return rows
    return max(1, min(8 * last_size, rows // 32) // grain) * grain


def next_rows(rows: int, size: int, pending: Spans, affinity: Spans, taken: Spans) -> range:
    """Up to `size` rows of `pending`, chosen so that each worker's rows stay together, and the same from call to call.

    `affinity` is what the worker computed in the last call, and `taken` what it has been given in this one.
    """
    if own := pending & affinity:
        run = max(own, key=len)
        # From the outside in, so that what a neighbour may take over lies next to that neighbour.
        return _end_of(run, size, from_stop=_touches(taken, run.stop) or (run.stop == rows and run.start > 0))
    for run in pending:
        for edge in run.start, run.stop:
            if _touches(affinity | taken, edge):
                return _end_of(run, size, from_stop=edge == run.stop)
    run = max(pending, key=len)
    if run.start == 0 or run.stop == rows:
        return _end_of(run, size, from_stop=run.start > 0)
    return run[len(run) // (2 * size) * size :][:size]


def repays_sharing(seconds_left: float, bytes_to_move: float) -> bool:
    """An optimistic test. Whether each worker's link is fast enough is judged later, tile by tile."""
    return seconds_left > _START_SECONDS + bytes_to_move / _COPY_BYTES_A_SECOND


def is_worth_redoing(own_seconds: float, due_in: float) -> bool:
    """Whether to redo another worker's tile. One that is late by some time is expected to need that time again."""
    return abs(due_in) > 1.5 * own_seconds + SHORTEST_SECONDS


def _touches(spans: Spans, edge: int) -> bool:
    return any(edge in run for run in spans.runs)


def _end_of(run: range, size: int, from_stop: bool) -> range:
    return run[-size:] if from_stop else run[:size]
