"""How long a step will take, and so which workers should take part. Pure functions of numbers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from oxteam.train.core.batches import cut
from oxteam.train.planner.load_balance import Throughput, share_out

# Most of a gradient's bytes belong to the last layers, and are ready for this share of a micro-batch's time.
_OVERLAP = 0.45
_CONTENTION = 2  # an exchange that shares caches with a backward pass costs this many times a quiet probe
_STEP_SECONDS = 1e-3  # the driver's messages, for each worker
_TOLERANCE = 1.02  # a worker that costs less than this takes part: the measurements are no better
_SYNC_SHARE = 0.06  # of the time, that "auto" lets go on exchanges
_POOLED_STEPS = 8
MOST_LOCAL_STEPS = 32


@dataclass(frozen=True)
class Candidate:
    """A worker's measurements."""

    name: str
    machine: str
    seconds_per_sample: float
    update_seconds: float  # the optimizer's step
    link: float = math.inf  # bytes a second between its machine and the others
    loopback: float = math.inf  # bytes a second that it can encrypt, send, receive and decrypt
    on_cpu: bool = True  # then that work is taken from its computing
    fits: bool = True  # a micro-batch, in its memory


@dataclass(frozen=True)
class StepSpec:
    batch_size: int
    slice_size: int
    wire_bytes: float  # a gradient, as sent
    sync_every: int = 1


@dataclass(frozen=True)
class Forecast:
    step_seconds: float
    samples_per_second: float
    shares: dict[str, int]  # samples a step
    bottleneck: str
    link_bound: bool = False
    left_out: dict[str, str] = field(default_factory=dict)  # and why


def predict(workers: Sequence[Candidate], spec: StepSpec) -> Forecast:
    """For a team of exactly these `workers`."""
    size, every = len(workers), spec.sync_every
    handled = 2 * (size - 1) / size * spec.wire_bytes  # each worker sends this much, and receives it
    overheads = {w.name: w.update_seconds + w.on_cpu * _CONTENTION * handled / w.loopback / every for w in workers}
    throughputs = {w.name: Throughput.steady(w.seconds_per_sample, overheads[w.name]) for w in workers}
    # Between two averages, workers need not keep in step, so the micro-batches of several steps are shared out as one.
    pooled = min(every, _POOLED_STEPS)
    micro_batches = share_out(cut(range(pooled * spec.batch_size), min(spec.slice_size, spec.batch_size)), throughputs)
    shares = {name: round(sum(len(each.rows) for each in share) / pooled) for name, share in micro_batches.items()}
    busy = {worker.name: overheads[worker.name] + shares[worker.name] * worker.seconds_per_sample for worker in workers}

    neighbours = Counter(worker.machine for worker in workers)

    def transfer(worker: Candidate) -> float:
        here = neighbours[worker.machine]
        crossing = 2 * here * (size - here) / size * spec.wire_bytes
        return max(crossing / max(worker.link, 1.0), handled / worker.loopback)

    def wait_after(worker: Candidate) -> float:
        if every > 1:
            return transfer(worst_linked) / every
        last_slice = min(shares[worker.name], spec.slice_size) * worker.seconds_per_sample
        return max(0.0, transfer(worst_linked) - _OVERLAP * last_slice)

    worst_linked = max(workers, key=transfer)
    last = max(workers, key=lambda worker: busy[worker.name] + wait_after(worker))
    seconds = busy[last.name] + wait_after(last) + size * _STEP_SECONDS
    link_bound = len(neighbours) > 1 and wait_after(last) > 0.15 * seconds
    link = f"the link of {worst_linked.machine} ({megabits(worst_linked.link)})"
    bottleneck = link if link_bound else f"computing on {last.name}"
    return Forecast(seconds, spec.batch_size / seconds, shares, bottleneck, link_bound)


def choose(candidates: Sequence[Candidate], spec: StepSpec) -> Forecast:
    """The fastest team that was found among `candidates`, of which one at least must fit. Never slower than any one."""
    ranked = sorted((c for c in candidates if c.fits), key=lambda candidate: candidate.seconds_per_sample)
    micro_batches = -(-spec.batch_size // spec.slice_size)

    def seconds(team: Sequence[Candidate]) -> float:
        return predict(team, spec).step_seconds

    # A second machine may not repay the link where five would, so the search starts from many teams.
    starts = [ranked[:size] for size in range(1, min(micro_batches, len(ranked)) + 1)] + [[one] for one in ranked]
    team = min(starts, key=seconds)
    while True:
        added = [[*team, other] for other in ranked if other not in team and len(team) < micro_batches]
        removed = [[kept for kept in team if kept is not gone] for gone in team if len(team) > 1]
        swapped = [[*fewer, other] for fewer in removed for other in ranked if other not in team]
        better = min([team, *added, *removed, *swapped], key=seconds)
        if better is team:
            break
        team = better
    limit = min(_TOLERANCE * seconds(team), *(seconds([one]) for one in ranked))
    for other in ranked:
        if other not in team and len(team) < micro_batches and seconds([*team, other]) <= limit:
            team = [*team, other]

    best = predict(team, spec)
    reasons = {other.name: _why_not(other, team, spec, best) for other in candidates if other not in team}
    link_bound = best.link_bound or any(predict([*team, o], spec).link_bound for o in ranked if o not in team)
    return replace(best, left_out=reasons, link_bound=link_bound)


def local_steps(candidates: Sequence[Candidate], spec: StepSpec) -> int:
    """How many steps between exchanges "auto" means: the fewest that give nearly all that more would."""
    speeds = {
        every: choose(candidates, replace(spec, sync_every=every)).samples_per_second
        for every in (1, 2, 3, 4, 6, 8, 12, 16, 24, MOST_LOCAL_STEPS)
    }
    return next(every for every, speed in speeds.items() if speed >= (1 - _SYNC_SHARE) * max(speeds.values()))


def megabits(bytes_per_second: float) -> str:
    return f"{8 * bytes_per_second / 1e6:,.0f} Mbit/s"


def _why_not(other: Candidate, team: Sequence[Candidate], spec: StepSpec, best: Forecast) -> str:
    if not other.fits:
        return "a slice does not fit in its memory"
    if not other.link:
        return "the other workers cannot reach it; check its firewall"
    if len(team) * spec.slice_size >= spec.batch_size:
        return f"faster workers take every slice; a batch size of {(len(team) + 1) * spec.slice_size} would use it"
    worse = predict([*team, other], spec)
    cause = f"of {worse.bottleneck}" if worse.link_bound else "the others would wait for it"
    return f"with it a step would take {worse.step_seconds:.3g} s, not {best.step_seconds:.3g} s, because {cause}"
