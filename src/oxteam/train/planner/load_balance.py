"""Who computes which micro-batches. Pure functions of numbers."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import median

from oxteam.errors import count
from oxteam.train.core.batches import MicroBatch

Shares = dict[str, list[MicroBatch]]

_TIMINGS_KEPT = 9
_SUDDEN = 0.12  # a change of the last three timings, after which earlier ones no longer count
_WORTH_A_CHANGE = 1.02  # of shares that are cut by sample, as a change wastes what was loaded ahead
_WORTH_AN_EARLY_CHANGE = 1.2  # a worker's first steps are the least even


class Throughput:
    """The median of a worker's recent timings. It ignores one hiccup, and follows a sudden change in two steps.

    A sample is one of average cost.
    """

    def __init__(self) -> None:
        self._per_sample: deque[float] = deque(maxlen=_TIMINGS_KEPT)
        self._overhead: deque[float] = deque(maxlen=_TIMINGS_KEPT)
        self.seconds_per_sample: float | None = None
        self.overhead = 0.0  # seconds a step that do not depend on the share: the optimizer's update

    @property
    def is_settled(self) -> bool:
        return len(self._overhead) > _TIMINGS_KEPT // 2

    def record(self, samples: float, seconds: float, overhead: float) -> None:
        if samples:
            self._per_sample.append(seconds / samples)
            latest = [*self._per_sample][-3:]
            if not math.isclose(median(latest), median(self._per_sample), rel_tol=_SUDDEN):
                self._per_sample = deque(latest, maxlen=_TIMINGS_KEPT)
            self.seconds_per_sample = median(self._per_sample)
        self._overhead.append(overhead)
        self.overhead = median(self._overhead)


def share_out(
    micro_batches: Sequence[MicroBatch], throughputs: Mapping[str, Throughput], held: Shares | None = None
) -> Shares:
    """Give each micro-batch to the worker that would finish it first. Workers keep those that they have `held`.

    While micro-batches last, every worker gets one: that is also how its speed stays known.
    """
    if len(throughputs) == 1 and not held:
        return {name: sorted(micro_batches, key=lambda each: -each.cost) for name in throughputs}
    speed = _paces(throughputs)
    shares = {name: list((held or {}).get(name, [])) for name in throughputs}
    finish = {name: throughputs[name].overhead + speed[name] * sum(s.cost for s in shares[name]) for name in shares}

    taken = {micro_batch.index for share in shares.values() for micro_batch in share}
    waiting = sorted((each for each in micro_batches if each.index not in taken), key=lambda each: -each.cost)
    takers: dict[float, list[str]] = {}  # by the micro-batch's cost
    idle = [name for name, share in shares.items() if not share]
    for position, micro_batch in enumerate(waiting):
        candidates = idle if len(idle) >= len(waiting) - position else list(shares)
        chosen = min(candidates, key=lambda name: finish[name] + speed[name] * micro_batch.cost)
        takers.setdefault(micro_batch.cost, []).append(chosen)
        idle = [name for name in idle if name != chosen]
        finish[chosen] += speed[chosen] * micro_batch.cost
    # Those of equal cost go out in the workers' order, so that a small change in speed wastes no prefetched data.
    in_order = (name for names in takers.values() for name in sorted(names, key=list(shares).index))
    for name, micro_batch in zip(in_order, waiting, strict=True):
        shares[name].append(micro_batch)
    return shares


def apportion(units: int, paces: Sequence[float], starts: Sequence[float], is_idle: Sequence[bool]) -> list[int]:
    """How many equal units each worker takes, so that the last finishes soonest. While they last, none stays idle."""
    workers, counts = range(len(paces)), [0] * len(paces)
    for at in sorted(itertools.compress(workers, is_idle), key=lambda at: starts[at] + paces[at])[:units]:
        counts[at] = 1
    left, ends = units - sum(counts), [starts[at] + paces[at] * counts[at] for at in workers]
    # If units could be split, all who take any more would finish at `level`. Only the fractions remain to hand out.
    level, rate, work = 0.0, 0.0, float(left)
    for at in sorted(workers, key=ends.__getitem__):
        if rate and ends[at] >= level:
            break
        rate, work = rate + 1 / paces[at], work + ends[at] / paces[at]
        level = work / rate
    counts = [counts[at] + max(0, int((level - ends[at]) / paces[at] - 1e-6)) for at in workers]
    heapq.heapify(queue := [(starts[at] + paces[at] * (counts[at] + 1), at) for at in workers])
    for _ in range(units - sum(counts)):
        end, at = queue[0]
        counts[at] += 1
        heapq.heapreplace(queue, (end + paces[at], at))
    return counts


class Balancer:
    """`share_out`, which also cuts a batch that may be cut by sample, into slices of at most `slice_size`."""

    def __init__(self, slice_size: int) -> None:
        self._slice_size = slice_size
        self._names: list[str] = []
        self._counts: dict[int, list[int]] = {}  # by the batch's size

    def share_out(
        self, micro_batches: Sequence[MicroBatch], throughputs: Mapping[str, Throughput], held: Shares | None = None
    ) -> Shares:
        if not (batch := micro_batches[0]).by_sample:
            return share_out(micro_batches, throughputs, held)
        if len(throughputs) == 1 and not held:
            return {name: self._even_slices(batch, range(len(batch.rows))) for name in throughputs}
        shares = {name: list((held or {}).get(name, [])) for name in throughputs}
        taken = {each.index + at for share in shares.values() for each in share for at in range(len(each.rows))}
        waiting = [place for place in range(len(batch.rows)) if place not in taken]
        places = iter(waiting)
        for share, size in zip(shares.values(), self._sizes(len(waiting), throughputs, shares), strict=True):
            for _, run in itertools.groupby(enumerate(itertools.islice(places, size)), lambda each: each[1] - each[0]):
                share += self._even_slices(batch, [place for _, place in run])
        return shares

    def _sizes(self, samples: int, throughputs: Mapping[str, Throughput], held: Shares) -> list[int]:
        paces = _paces(throughputs)
        starts = [throughputs[name].overhead + paces[name] * sum(each.cost for each in held[name]) for name in held]
        best = apportion(samples, [*paces.values()], starts, [not share for share in held.values()])
        if any(held.values()):
            return best
        if self._names != [*held]:
            self._names, self._counts = [*held], {}

        def seconds(counts: Sequence[int]) -> float:
            return max(start + pace * n for start, pace, n in zip(starts, paces.values(), counts, strict=True))

        worth = _WORTH_A_CHANGE if all(each.is_settled for each in throughputs.values()) else _WORTH_AN_EARLY_CHANGE
        if seconds(self._counts.setdefault(samples, best)) > worth * seconds(best):
            self._counts[samples] = best
        return self._counts[samples]

    def _even_slices(self, batch: MicroBatch, places: Sequence[int]) -> list[MicroBatch]:
        slices = -(-len(places) // self._slice_size)
        ends = [places[0] + -(-len(places) * at // slices) for at in range(slices + 1)]
        return sorted(itertools.starmap(batch.part, itertools.pairwise(ends)), key=lambda each: each.cost)


def _paces(throughputs: Mapping[str, Throughput]) -> dict[str, float]:
    """Seconds a sample."""
    known = {name: each.seconds_per_sample for name, each in throughputs.items()}
    assumed = 0.99 * min(filter(None, known.values()), default=1.0)  # an unmeasured worker gets tried
    return {name: seconds or assumed for name, seconds in known.items()}


def share_out_in_turn(
    micro_batches: Sequence[MicroBatch], throughputs: Mapping[str, Throughput], held: Shares | None = None
) -> Shares:
    """The same for the micro-batches of several local steps, in order. Only the last must end together."""
    totals = share_out(micro_batches, throughputs, held)
    shares = {name: list((held or {}).get(name, [])) for name in throughputs}
    owed = {name: Counter(each.cost for each in share[len(shares[name]) :]) for name, share in totals.items()}
    taken = {micro_batch.index for share in shares.values() for micro_batch in share}
    for micro_batch in (each for each in micro_batches if each.index not in taken):
        # Each worker's micro-batches are spread evenly, so that it takes part in as many of the steps as it can.
        takers = (name for name in shares if owed[name][micro_batch.cost])
        chosen = min(takers, key=lambda name: (len(shares[name]) + 0.5) / len(totals[name]))
        owed[chosen][micro_batch.cost] -= 1
        shares[chosen].append(micro_batch)
    return shares


def idle_workers_advice(workers: int, micro_batches: int, batch_size: int, slice_size: int) -> str | None:
    if workers <= micro_batches:
        return None
    enough = workers * slice_size
    cure = (
        f"A batch size of {enough} would give every worker a slice."
        if enough > batch_size
        else f"The data set is too small for a batch size of {enough}, which would give every worker a slice."
    )
    cut = count(micro_batches, "slice")
    return f"{workers} workers outnumber the {cut} of a batch, so some will be idle each step. {cure}"
