"""Which waiting jobs start, and where. Pure functions of numbers.

Jobs are taken in order. One that cannot start reserves the machines that will be free soonest, and later jobs may use
those only in ways that do not delay it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from oxteam.errors import count, size_in_words, some
from oxteam.team.jobs.records import Ask, Room

_SHORT_SECONDS = 3600  # such a job may fill a gap whose end nobody knows


@dataclass(frozen=True)
class Use:
    machine: str
    room: Room
    until: float = math.inf


@dataclass(frozen=True)
class _Reservation:
    job: int
    ask: Ask
    start: float


@dataclass
class Decision:
    starts: dict[int, dict[str, Room]] = field(default_factory=dict)
    waits: dict[int, str] = field(default_factory=dict)  # and for what
    reserved: dict[str, _Reservation] = field(default_factory=dict)


def decide(
    waiting: Sequence[tuple[int, Ask]],
    machines: Mapping[str, Room],
    uses: Sequence[Use],
    away: Collection[str],
    now: float,
) -> Decision:
    """`uses` are in the order in which they began. Machines that are `away` are needed by their owners."""
    decision = Decision()
    on = {name: [use for use in uses if use.machine == name] for name in machines}
    blocked: dict[Ask, str] = {}  # a long queue holds few kinds of job
    for job, ask in waiting:
        if ask in blocked:
            decision.waits[job] = blocked[ask]
            continue
        able = [name for name, whole in machines.items() if share_of(ask, whole, whole)]
        present = [name for name in able if name not in away]
        free = {name: left_of(machines[name], on[name]) for name in present}
        shares = {name: share for name in present if (share := share_of(ask, free[name], machines[name]))}
        allowed = [
            name
            for name, share in shares.items()
            if _delays_nobody(ask, share, decision.reserved.get(name), machines[name], on[name], now)
        ]
        if len(allowed) >= ask.nodes:
            chosen = sorted(allowed, key=lambda name: _preference(ask, free[name]))[: ask.nodes]
            decision.starts[job] = {name: shares[name] for name in chosen}
            for name in chosen:
                on[name].append(Use(name, shares[name], now + (ask.seconds or math.inf)))
            continue
        if len(able) < ask.nodes:
            blocked[ask] = _beyond_the_team(ask, machines, len(able))
        elif len(present) < ask.nodes:
            blocked[ask] = f"waits for the owner to finish using {some(sorted({*able} - {*present}))}"
        elif len(shares) >= ask.nodes:
            blocked[ask] = (
                f"waits its turn, after job {min(decision.reserved[n].job for n in shares if n not in allowed)}"
            )
        else:
            blocked[ask] = f"waits for {_in_words(ask)} to come free"
        decision.waits[job] = blocked[ask]
        soonest = sorted((_then(ask, machines[n], on[n], now)[0], n) for n in present if n not in decision.reserved)
        if len(soonest) >= ask.nodes:
            reservation = _Reservation(job, ask, soonest[ask.nodes - 1][0])
            decision.reserved |= {name: reservation for _, name in soonest[: ask.nodes]}
    return decision


def left_of(whole: Room, uses: Sequence[Use]) -> Room:
    for use in uses:
        whole -= use.room
    return whole


def share_of(ask: Ask, free: Room, whole: Room) -> Room | None:
    if free.memory < ask.memory or len(free.gpus) < ask.gpus:
        return None
    if ask.cores is None:
        return whole if free == whole else None
    return Room(ask.cores, ask.memory, free.gpus[: ask.gpus]) if free.cores >= ask.cores else None


def _preference(ask: Ask, free: Room) -> tuple[int, int]:
    """The strongest of whole machines. Otherwise the tightest fit, which leaves GPUs and large gaps to others."""
    return (-len(free.gpus), -free.cores) if ask.cores is None else (len(free.gpus), free.cores)


def _then(ask: Ask, whole: Room, uses: Sequence[Use], now: float) -> tuple[float, list[Use]]:
    """When a machine will have room for `ask`, and what may still run on it. Of unknown ends, older ones come first."""
    staying = sorted(uses, key=lambda use: use.until)
    while not share_of(ask, left_of(whole, staying), whole):
        now = max(now, staying.pop(0).until)
    return now, staying


def _delays_nobody(
    ask: Ask, share: Room, reservation: _Reservation | None, whole: Room, uses: Sequence[Use], now: float
) -> bool:
    if reservation is None:
        return True
    gap = reservation.start - now if math.isfinite(reservation.start) else _SHORT_SECONDS
    if ask.seconds is not None and ask.seconds <= gap:
        return True
    return (
        share_of(reservation.ask, left_of(whole, _then(reservation.ask, whole, uses, now)[1]) - share, whole)
        is not None
    )


def _in_words(ask: Ask) -> str:
    needs = [count(ask.cores, "core")] if ask.cores else []
    needs += [f"{size_in_words(ask.memory)} of memory"] * bool(ask.memory) + [count(ask.gpus, "GPU")] * bool(ask.gpus)
    machines = count(ask.nodes, "machine" if ask.cores else "whole machine")
    return f"{machines} with {' and '.join(needs)}" if needs else machines


def _beyond_the_team(ask: Ask, machines: Mapping[str, Room], able: int) -> str:
    text = f"waits for {_in_words(ask)}, and the team has {able or 'none'}"
    if not machines or able == len(machines):
        return f"{text}; run `oxteam join` on another"
    cores, memory, gpus = (max(each) for each in zip(*((m.cores, m.memory, len(m.gpus)) for m in machines.values())))  # noqa: B905
    return f"{text}; the most on one is {count(cores, 'core')}, {size_in_words(memory)} and {count(gpus, 'GPU')}"
