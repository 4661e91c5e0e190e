"""Who computes which micro-batches. Pure functions of numbers."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Self

from oxteam.errors import count
from oxteam.train.core.batches import MicroBatch

Shares = dict[str, list[MicroBatch]]


class Throughput:
    """A worker's recent timings. A median of three ignores one hiccup, and follows a real change in two steps.

    A sample is one of average cost.
    """

    def __init__(self) -> None:
        self._per_sample: deque[float] = deque(maxlen=3)
        self._overhead: deque[float] = deque(maxlen=3)

    @classmethod
    def steady(cls, seconds_per_sample: float, overhead: float) -> Self:
        throughput = cls()
        throughput.record(1, seconds_per_sample, overhead)
        return throughput

    def record(self, samples: float, seconds: float, overhead: float) -> None:
        if samples:
            self._per_sample.append(seconds / samples)
        self._overhead.append(overhead)

    @property
    def seconds_per_sample(self) -> float | None:
        return median(self._per_sample) if self._per_sample else None

    @property
    def overhead(self) -> float:
        """Seconds a step that do not depend on the share: the optimizer's update."""
        return median(self._overhead) if self._overhead else 0.0


def share_out(
    micro_batches: Sequence[MicroBatch], throughputs: Mapping[str, Throughput], held: Shares | None = None
) -> Shares:
    """Give each micro-batch to the worker that would finish it first. Workers keep those that they have `held`.

    While micro-batches last, every worker gets one: that is also how its speed stays known.
    """
    if len(throughputs) == 1 and not held:
        return {name: sorted(micro_batches, key=lambda each: -each.cost) for name in throughputs}
    known = [each.seconds_per_sample for each in throughputs.values() if each.seconds_per_sample is not None]
    assumed = 0.99 * min(known, default=1.0)  # an unmeasured worker gets tried
    speed = {name: throughput.seconds_per_sample or assumed for name, throughput in throughputs.items()}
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
