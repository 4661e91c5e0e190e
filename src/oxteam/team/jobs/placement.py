"""Which waiting jobs start, and where. Pure functions of numbers.

Jobs are taken in order. One that cannot start reserves the machines that will be free soonest, and later jobs may use
those only in ways that do not delay it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from oxteam.errors import count, size_in_words, some
from oxteam.team.jobs.records import ResourceRequest, Resources

_SHORT_SECONDS = 3600  # such a job may fill a gap whose end nobody knows


@dataclass(frozen=True)
class Usage:
    machine: str
    resources: Resources
    until: float = math.inf


@dataclass(frozen=True)
class _Reservation:
    job: int
    request: ResourceRequest
    start: float


@dataclass
class Decision:
    starts: dict[int, dict[str, Resources]] = field(default_factory=dict)
    waits: dict[int, str] = field(default_factory=dict)  # why each other job waits
    reserved: dict[str, _Reservation] = field(default_factory=dict)


def decide(
    waiting: Sequence[tuple[int, ResourceRequest]],
    machines: Mapping[str, Resources],
    uses: Sequence[Usage],
    away: Collection[str],
    now: float,
    barred: Mapping[int, Mapping[str, str]] | None = None,
) -> Decision:
    """`uses` are in the order in which they began. Machines that are `away` are needed by their owners.

    `barred` has, for some jobs, machines on which they cannot run, each with the reason.
    """
    decision = Decision()
    on = {name: [use for use in uses if use.machine == name] for name in machines}
    blocked: dict[tuple[ResourceRequest, frozenset[tuple[str, str]]], str] = {}  # a long queue holds few kinds of job
    for job, request in waiting:
        closed = barred.get(job, {}) if barred else {}
        if (kind := (request, frozenset(closed.items()))) in blocked:
            decision.waits[job] = blocked[kind]
            continue
        large = [name for name, whole in machines.items() if share_of(request, whole, whole)]
        able = [name for name in large if name not in closed]
        present = [name for name in able if name not in away]
        free = {name: left_of(machines[name], on[name]) for name in present}
        shares = {name: share for name in present if (share := share_of(request, free[name], machines[name]))}
        allowed = [
            name
            for name, share in shares.items()
            if _delays_nobody(request, share, decision.reserved.get(name), machines[name], on[name], now)
        ]
        if len(allowed) >= request.nodes:
            chosen = sorted(allowed, key=lambda name: _preference(request, free[name]))[: request.nodes]
            decision.starts[job] = {name: shares[name] for name in chosen}
            for name in chosen:
                on[name].append(Usage(name, shares[name], now + (request.seconds or math.inf)))
            continue
        if len(large) < request.nodes:
            blocked[kind] = _why_it_never_fits(request, machines, len(large))
        elif len(able) < request.nodes:
            blocked[kind] = "waits"
        elif len(present) < request.nodes:
            blocked[kind] = f"waits for the owner to finish using {some(sorted({*able} - {*present}))}"
        elif len(shares) >= request.nodes:
            earlier = min(decision.reserved[name].job for name in shares if name not in allowed)
            blocked[kind] = f"waits its turn, after job {earlier}"
        else:
            blocked[kind] = f"waits for {_in_words(request)} to come free"
        if obstacles := dict.fromkeys(closed[name] for name in large if name in closed):
            blocked[kind] += f", as {'; and '.join(obstacles)}"
        decision.waits[job] = blocked[kind]
        unreserved = [name for name in present if name not in decision.reserved]
        soonest = sorted((_earliest_fit(request, machines[name], on[name], now)[0], name) for name in unreserved)
        if len(soonest) >= request.nodes:
            reservation = _Reservation(job, request, soonest[request.nodes - 1][0])
            decision.reserved |= {name: reservation for _, name in soonest[: request.nodes]}
    return decision


def left_of(whole: Resources, uses: Sequence[Usage]) -> Resources:
    for use in uses:
        whole -= use.resources
    return whole


def free_on(machine: str, whole: Resources, uses: Sequence[Usage]) -> Resources:
    return left_of(whole, [use for use in uses if use.machine == machine])


def share_of(request: ResourceRequest, free: Resources, whole: Resources) -> Resources | None:
    if free.memory < request.memory or len(free.gpus) < request.gpus:
        return None
    if request.cores is None:
        return whole if free == whole else None
    return Resources(request.cores, request.memory, free.gpus[: request.gpus]) if free.cores >= request.cores else None


def _preference(request: ResourceRequest, free: Resources) -> tuple[int, int]:
    """The strongest of whole machines. Otherwise the tightest fit, which leaves GPUs and large gaps to others."""
    return (-len(free.gpus), -free.cores) if request.cores is None else (len(free.gpus), free.cores)


def _earliest_fit(
    request: ResourceRequest, whole: Resources, uses: Sequence[Usage], now: float
) -> tuple[float, list[Usage]]:
    """When a machine can fit `request`, and what may still run on it. Jobs with no time limit end oldest first."""
    staying = sorted(uses, key=lambda use: use.until)
    while not share_of(request, left_of(whole, staying), whole):
        now = max(now, staying.pop(0).until)
    return now, staying


def _delays_nobody(
    request: ResourceRequest,
    share: Resources,
    reservation: _Reservation | None,
    whole: Resources,
    uses: Sequence[Usage],
    now: float,
) -> bool:
    if reservation is None:
        return True
    gap = reservation.start - now if math.isfinite(reservation.start) else _SHORT_SECONDS
    if request.seconds is not None and request.seconds <= gap:
        return True
    _, staying = _earliest_fit(reservation.request, whole, uses, now)
    return share_of(reservation.request, left_of(whole, staying) - share, whole) is not None


def _in_words(request: ResourceRequest) -> str:
    needs = [count(request.cores, "core")] if request.cores else []
    needs += [f"{size_in_words(request.memory)} of memory"] if request.memory else []
    needs += [count(request.gpus, "GPU")] if request.gpus else []
    machines = count(request.nodes, "machine" if request.cores else "whole machine")
    return f"{machines} with {' and '.join(needs)}" if needs else machines


def _why_it_never_fits(request: ResourceRequest, machines: Mapping[str, Resources], able: int) -> str:
    text = f"waits for {_in_words(request)}, and the team has {able or 'none'}"
    if not machines or able == len(machines):
        return f"{text}; run `oxteam join` on another"
    cores, memory, gpus = (max(each) for each in zip(*((m.cores, m.memory, len(m.gpus)) for m in machines.values())))  # noqa: B905
    return f"{text}; the most on one is {count(cores, 'core')}, {size_in_words(memory)} and {count(gpus, 'GPU')}"
