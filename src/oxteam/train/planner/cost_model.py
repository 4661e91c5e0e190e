"""How long a step will take, and so which workers should take part. Pure functions of numbers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from oxteam.train.planner.load_balance import apportion

# Most of a gradient's bytes belong to the last layers, and are ready for this share of a micro-batch's time.
_OVERLAP = 0.45
_CONTENTION = 2  # an exchange that shares caches with a backward pass costs this many times a quiet probe
_STEP_SECONDS = 1e-3  # the driver's messages, for each worker
_TOLERANCE = 1.02  # a worker that costs less than this takes part: the measurements are no better
_SYNC_SHARE = 0.06  # of the time, that "auto" lets go on exchanges
_POOLED_STEPS = 8
MOST_LOCAL_STEPS = 32
_MEMBERS_TO_SWAP = 3
_MOST_TIMES_THE_BATCH = 64  # that is ever suggested
_EFFICIENT = 0.93  # of the workers' summed speeds

UNREACHABLE = "the other workers cannot reach it, even through the leader; check its firewall"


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
    is_closed: bool = False  # others cannot dial its machine, so the leader relays between it and another such
    leads: bool = False

    @property
    def can_work(self) -> bool:
        return self.fits and self.link > 0


@dataclass(frozen=True)
class StepSpec:
    batch_size: int
    slice_size: int
    wire_bytes: float  # a gradient, as sent
    sync_every: int = 1
    by_sample: bool = False
    coding_bytes: float = 0.0  # compressing takes a worker as long as handling this many more
    epoch_steps: int | None = None

    @property
    def steps_an_exchange(self) -> float:
        """An epoch ends with an exchange, however few steps have passed since the last."""
        return self.epoch_steps / math.ceil(self.epoch_steps / self.sync_every) if self.epoch_steps else self.sync_every

    @property
    def unit(self) -> int:
        """The fewest samples that a worker can take."""
        return 1 if self.by_sample else min(self.slice_size, self.batch_size)


@dataclass(frozen=True)
class Forecast:
    step_seconds: float
    samples_per_second: float
    shares: dict[str, int]  # samples a step
    bottleneck: str
    link_bound: bool = False
    left_out: dict[str, str] = field(default_factory=dict)  # and why
    waiting_share: float = 0.0  # of a step, that goes on waiting for other machines' gradients


def predict(workers: Sequence[Candidate], spec: StepSpec) -> Forecast:
    """For a team of exactly these `workers`."""
    size, every, machines = len(workers), spec.steps_an_exchange, len({worker.machine for worker in workers})
    handled = 2 * (size - 1) / size * spec.wire_bytes  # each worker sends this much, and receives it
    crossing = 2 * (machines - 1) / machines * spec.wire_bytes  # and each machine this much
    work = (_CONTENTION * handled + spec.coding_bytes * (size > 1)) / every
    overheads = [worker.update_seconds + worker.on_cpu * work / worker.loopback for worker in workers]
    shares = _shares(workers, overheads, spec)

    def transfer(worker: Candidate) -> float:
        return max(crossing / max(worker.link, 1.0), handled / worker.loopback)

    worst_linked = max(workers, key=transfer)
    exchange, ends = transfer(worst_linked), []
    link = f"the link of {worst_linked.machine} ({megabits(worst_linked.link)})"
    if (relaying := _relay_seconds(workers, crossing)) > exchange:
        exchange, link = relaying, "the leader's link, which relays between machines that have firewalls"
    for worker, overhead, share in zip(workers, overheads, shares, strict=True):
        last_slice = share / max(1, math.ceil(share / spec.slice_size)) * worker.seconds_per_sample
        wait = exchange / every if every > 1 else max(0.0, exchange - _OVERLAP * last_slice)
        ends.append((overhead + share * worker.seconds_per_sample + wait, wait, worker.name))
    end, wait, last = max(ends)
    seconds = end + size * _STEP_SECONDS
    waiting_share = wait / seconds if machines > 1 else 0.0
    link_bound = waiting_share > 0.15
    by_name = {worker.name: round(share) for worker, share in zip(workers, shares, strict=True)}
    bottleneck = link if link_bound else f"computing on {last}"
    return Forecast(seconds, spec.batch_size / seconds, by_name, bottleneck, link_bound, waiting_share=waiting_share)


def _relay_seconds(workers: Sequence[Candidate], crossing: float) -> float:
    """All that passes between two closed machines enters the leader's link, and leaves by it."""
    closed = {worker.machine: worker.link for worker in workers if worker.is_closed and not worker.leads}
    if len(closed) < 2:
        return 0.0
    to_each = crossing / (len({worker.machine for worker in workers}) - 1)
    own = crossing * any(worker.leads for worker in workers)
    return (len(closed) * (len(closed) - 1) * to_each + own) / max(*closed.values(), 1.0)


def _shares(workers: Sequence[Candidate], overheads: Sequence[float], spec: StepSpec) -> list[float]:
    # Between two averages, workers need not keep in step, so the slices of several steps are shared out as one.
    pooled, unit = min(spec.sync_every, _POOLED_STEPS), spec.unit
    units, paces = -(-pooled * spec.batch_size // unit), [unit * worker.seconds_per_sample for worker in workers]
    counts = apportion(units, paces, [pooled * each for each in overheads], [True] * len(workers))
    last = max(range(len(workers)), key=lambda at: (counts[at] > 0, overheads[at] + counts[at] * paces[at]))
    short = units * unit - pooled * spec.batch_size  # the last slice, which goes to whoever would be last
    return [(count * unit - short * (at == last)) / pooled for at, count in enumerate(counts)]


def choose(candidates: Sequence[Candidate], spec: StepSpec) -> Forecast:
    """The fastest team that was found among `candidates`, of which one at least must fit. Never slower than any one."""
    ranked = sorted((c for c in candidates if c.can_work), key=lambda candidate: candidate.seconds_per_sample)
    everyone, most = range(len(ranked)), -(-spec.batch_size // spec.unit)

    @cache
    def forecast(team: frozenset[int]) -> Forecast:
        return predict([ranked[at] for at in sorted(team)], spec)

    def seconds(team: frozenset[int]) -> float:
        return forecast(team).step_seconds

    # A second machine may not repay the link where five would, so the search starts from many teams.
    alone = [frozenset([at]) for at in everyone]
    team = min([*(frozenset(range(size + 1)) for size in everyone[:most]), *alone], key=seconds)
    while True:
        others = [at for at in everyone if at not in team]
        added = [team | {other} for other in others if len(team) < most]
        removed = sorted((team - {gone} for gone in sorted(team) if len(team) > 1), key=seconds)
        swapped = [fewer | {other} for fewer in removed[:_MEMBERS_TO_SWAP] for other in others]
        if (better := min([team, *added, *removed, *swapped], key=seconds)) is team:
            break
        team = better
    limit = min(_TOLERANCE * seconds(team), *map(seconds, alone))
    for other in others:
        if len(team) < most and seconds(team | {other}) <= limit:
            team |= {other}

    best = forecast(team)
    with_one_more = {ranked[at].name: forecast(team | {at}) for at in everyone if at not in team}
    outside = (other for other in candidates if other.name not in best.shares)
    reasons = {other.name: _why_not(other, len(team) >= most, best, with_one_more.get(other.name)) for other in outside}
    link_bound = any(each.link_bound for each in (best, *with_one_more.values()))
    return replace(best, left_out=reasons, link_bound=link_bound)


def batch_for_everyone(candidates: Sequence[Candidate], spec: StepSpec) -> int | None:
    """The smallest larger batch that was found to use every worker that can work; None if there is none in reason."""
    able = [candidate for candidate in candidates if candidate.can_work]
    slices = max(spec.batch_size // spec.slice_size + 1, 0 if spec.by_sample else len(able))
    while (size := slices * spec.slice_size) <= _MOST_TIMES_THE_BATCH * max(spec.batch_size, spec.slice_size):
        if not choose(able, replace(spec, batch_size=size)).left_out:
            return size
        slices += max(1, slices // 8)
    return None


def efficient_batch(candidates: Sequence[Candidate], spec: StepSpec, larger: Iterable[int]) -> int:
    """The smallest batch with which the team reaches nearly its summed speeds, or else nearly all that it can."""
    forecasts = {size: choose(candidates, replace(spec, batch_size=size)) for size in (spec.batch_size, *larger)}
    speeds = {size: each.samples_per_second for size, each in forecasts.items()}
    if len(forecasts[max(speeds, key=speeds.__getitem__)].shares) == 1:
        return spec.batch_size
    summed = sum(1 / candidate.seconds_per_sample for candidate in candidates if candidate.can_work)
    enough = min(_EFFICIENT * summed, max(speeds.values()) / _TOLERANCE)
    return min(size for size, speed in speeds.items() if speed >= enough)


def local_steps(candidates: Sequence[Candidate], spec: StepSpec) -> int:
    """How many steps between exchanges "auto" means: the fewest that give nearly all that more would."""
    speeds = {
        every: choose(candidates, replace(spec, sync_every=every)).samples_per_second
        for every in (1, 2, 3, 4, 6, 8, 12, 16, 24, MOST_LOCAL_STEPS)
    }
    return next(every for every, speed in speeds.items() if speed >= (1 - _SYNC_SHARE) * max(speeds.values()))


def megabits(bytes_per_second: float) -> str:
    return f"{8 * bytes_per_second / 1e6:,.0f} Mbit/s"


def _why_not(other: Candidate, team_is_full: bool, best: Forecast, worse: Forecast | None) -> str:
    if worse is None:
        return UNREACHABLE if other.fits else "a slice does not fit in its memory"
    if team_is_full:
        return "other workers take every slice of a batch"
    cause = f"of {worse.bottleneck}" if worse.link_bound else "the others would wait for it"
    return f"with it a step would take {worse.step_seconds:.3g} s, not {best.step_seconds:.3g} s, because {cause}"
