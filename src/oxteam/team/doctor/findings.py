"""From facts to problems and their cures. Pure functions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from oxteam.errors import size_in_words, some
from oxteam.team.auth import versions
from oxteam.team.doctor.facts import Facts
from oxteam.team.executors.runtime import LinkSpeed
from oxteam.team.net import addresses
from oxteam.team.net.routing import Route

_LEAST_MEMORY, _LEAST_DISK = 2_000_000_000, 5_000_000_000
_SLOW_MEGABITS = 300
_STAY_AWAKE = {
    "Linux": "Run: gsettings set org.gnome.settings-daemon.plugins.power sleep-inactive-ac-type nothing; "
    "or join under `systemd-inhibit --what=idle:sleep`.",
    "Darwin": "Join under `caffeinate -s`, or turn sleep off in System Settings, Energy.",
    "Windows": "Run: powercfg /change standby-timeout-ac 0",
}


@dataclass(frozen=True)
class Finding:
    machine: str
    problem: str
    cure: str


def of_machine(name: str, facts: Facts, reference: Mapping[str, str]) -> Iterator[Finding]:
    if mismatch := versions.mismatch(name, facts.versions, reference):
        yield Finding(name, "Its versions have changed since it joined.", mismatch)
    yield from (Finding(name, *problem) for problem in facts.trial.problems())
    if facts.free_memory < _LEAST_MEMORY:
        problem = f"Only {size_in_words(facts.free_memory)} of memory is free, and a training needs about 2 GB."
        yield Finding(name, problem, "Close programs there, raise its --memory, or train with a smaller --slice-size.")
    if facts.free_disk < _LEAST_DISK:
        problem = (
            f"Only {size_in_words(facts.free_disk)} is free for {facts.cache}, so data may travel again and again."
        )
        yield Finding(name, problem, "Free some space, or set OXTEAM_HOME to a folder on a larger disk.")
    if facts.sleeps_after:
        problem = f"It is set to sleep after {facts.sleeps_after / 60:.0f} idle minutes, which ends its jobs."
        yield Finding(name, problem, _STAY_AWAKE.get(facts.system, "Turn sleep off."))


def of_links(links: Mapping[tuple[str, str], LinkSpeed], systems: Mapping[str, str], port: int) -> Iterator[Finding]:
    """`links` are from one machine to another."""
    for name, system in systems.items():
        inward = {source: link for (source, target), link in links.items() if target == name}
        if cut_off := [source for source, link in inward.items() if not link.bytes_per_second]:
            yield unreachable(name, some(cut_off), system, port)
        elif relayed := [source for source, link in inward.items() if link.route == Route.relay]:
            problem = f"Its traffic with {some(relayed)} goes through the leader. That works, but is slower."
            yield Finding(name, problem, _open_ports(name, system, port))
        # A machine is blamed only for the best that it does with any other, in the slower direction.
        both_ways = ((link, links.get((name, source), link)) for source, link in inward.items())
        best = max((min(there.megabits, back.megabits) for there, back in both_ways), default=0)
        if 0 < best < _SLOW_MEGABITS:
            cure = "Use a cable, and a gigabit switch. Failing that, train with --sync-every auto or --folds."
            yield Finding(name, f"Its link carries {best:,.0f} Mbit/s at best, too little for gradients.", cure)


def unreachable(name: str, source: str, system: str, port: int) -> Finding:
    problem = f"It cannot be reached from {source}, even through the leader."
    return Finding(name, problem, _open_ports(name, system, port))


def _open_ports(name: str, system: str, port: int) -> str:
    how = addresses.firewall_line(system.partition(" ")[0], port, whole_range=True)
    return f"Open TCP ports {port} to {addresses.ports_after(port)[-1]} on {name}: {how}"
