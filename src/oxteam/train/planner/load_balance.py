"""Who computes which slices. Pure functions of numbers."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Self

from oxteam.errors import count
from oxteam.train.core.batches import Slice

Shares = dict[str, list[Slice]]


class Pace:
    """A worker's recent timings. A median of three ignores one hiccup, and follows a real change in two steps.

    A sample is one of average cost.
    """

    def __init__(self) -> None:
        self._per_sample: deque[float] = deque(maxlen=3)
        self._overhead: deque[float] = deque(maxlen=3)

    @classmethod
    def steady(cls, seconds_per_sample: float, overhead: float) -> Self:
        pace = cls()
        pace.record(1, seconds_per_sample, overhead)
        return pace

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


def share_out(slices: Sequence[Slice], paces: Mapping[str, Pace], held: Shares | None = None) -> Shares:
    """Give each slice to the worker that would finish it first. Workers keep the slices that they have `held`.

    While slices last, every worker gets one: that is also how its speed stays known.
    """
    known = [pace.seconds_per_sample for pace in paces.values() if pace.seconds_per_sample is not None]
    hopeful = 0.99 * min(known, default=1.0)  # an unmeasured worker gets tried
    speed = {name: pace.seconds_per_sample or hopeful for name, pace in paces.items()}
    shares = {name: list((held or {}).get(name, [])) for name in paces}
    finish = {name: paces[name].overhead + speed[name] * sum(s.cost for s in shares[name]) for name in paces}

    taken = {piece.index for share in shares.values() for piece in share}
    waiting = sorted((piece for piece in slices if piece.index not in taken), key=lambda piece: -piece.cost)
    takers: dict[float, list[str]] = {}  # by the slice's cost
    idle = [name for name, share in shares.items() if not share]
    for position, piece in enumerate(waiting):
        candidates = idle if len(idle) >= len(waiting) - position else list(shares)
        chosen = min(candidates, key=lambda name: finish[name] + speed[name] * piece.cost)
        takers.setdefault(piece.cost, []).append(chosen)
        idle = [name for name in idle if name != chosen]
        finish[chosen] += speed[chosen] * piece.cost
    # Like slices are dealt in the roster's order, so that a wobble in speed does not waste what was decoded ahead.
    dealt = (name for names in takers.values() for name in sorted(names, key=list(shares).index))
    for name, piece in zip(dealt, waiting, strict=True):
        shares[name].append(piece)
    return shares


def share_out_in_turn(slices: Sequence[Slice], paces: Mapping[str, Pace], held: Shares | None = None) -> Shares:
    """The same for the slices of several local steps, in their order. Workers need only finish the last together."""
    totals = share_out(slices, paces, held)
    shares = {name: list((held or {}).get(name, [])) for name in paces}
    owed = {name: Counter(piece.cost for piece in share[len(shares[name]) :]) for name, share in totals.items()}
    taken = {piece.index for share in shares.values() for piece in share}
    for piece in (piece for piece in slices if piece.index not in taken):
        # Each worker's slices are spread evenly, so that it takes part in as many of the steps as it can.
        takers = (name for name in shares if owed[name][piece.cost])
        chosen = min(takers, key=lambda name: (len(shares[name]) + 0.5) / len(totals[name]))
        owed[chosen][piece.cost] -= 1
        shares[chosen].append(piece)
    return shares


def idle_workers_advice(workers: int, slices: int, batch_size: int, slice_size: int) -> str | None:
    if workers <= slices:
        return None
    enough = workers * slice_size
    cure = (
        f"A batch size of {enough} would give every worker a slice."
        if enough > batch_size
        else f"The data set is too small for a batch size of {enough}, which would give every worker a slice."
    )
    return (
        f"{workers} workers outnumber the {count(slices, 'slice')} of a batch, so some will be idle each step. {cure}"
    )
