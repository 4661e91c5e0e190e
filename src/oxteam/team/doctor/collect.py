"""Examining each machine of a team, and timing the link between each pair."""

import itertools
import platform
from contextlib import closing
from dataclasses import asdict
from typing import Any

from oxteam.errors import UserError
from oxteam.team.auth import credentials, versions
from oxteam.team.auth.authority import TeamAuthority
from oxteam.team.doctor import findings
from oxteam.team.doctor.facts import Facts, examine
from oxteam.team.doctor.findings import Finding
from oxteam.team.executors.pool import Arrived, ExecutorPool, Lost
from oxteam.team.executors.runtime import ExecutorContext, Failed, LinkSpeed
from oxteam.team.net import addresses
from oxteam.team.team import Team, handle_of

_HERE = "this machine"


def serve(context: ExecutorContext) -> None:
    context.send(examine())
    while True:
        context.send(context.measure_link(context.inbox.get()))


def diagnose(team: str | None) -> dict[str, Any]:
    """What `oxteam doctor --json` prints. With no team, or no leader, it is of this machine alone."""
    facts: dict[str, Facts] = {}
    links: dict[tuple[str, str], LinkSpeed] = {}
    found: list[Finding] = []
    here, authority = _HERE, TeamAuthority()
    port = authority.read()["port"] if authority.exists() else None
    if team or credentials.is_known():
        try:
            with Team.connect(team) as connected:
                here = handle_of(connected).machine or here
                found += _examine_team(connected, facts, links)
        except UserError as error:
            found.append(Finding(here, "It cannot use its team.", str(error)))
    if here not in facts:
        facts[here] = examine()
    found += (
        finding for name, each in facts.items() for finding in findings.of_machine(name, each, versions.installed())
    )
    return {
        "machines": [_describe(name, each) for name, each in facts.items()],
        "links": [
            {"from": source, "to": target, "megabits": link.megabits, "route": link.route}
            for (source, target), link in links.items()
        ],
        "firewall": port and addresses.firewall_line(platform.system(), port),
        "findings": [asdict(finding) for finding in found],
    }


def _describe(name: str, facts: Facts) -> dict[str, Any]:
    described = {"name": name, **asdict(facts)}
    trial: dict[str, Any] = described.pop("trial")
    return described | trial


def _examine_team(team: Team, facts: dict[str, Facts], links: dict[tuple[str, str], LinkSpeed]) -> list[Finding]:
    membership = handle_of(team).membership
    assert membership is not None
    workers = {worker.machine: worker for worker in handle_of(team).cluster.workers()}
    port, found = membership.port, []
    with closing(ExecutorPool(handle_of(team).cluster, f"{__name__}:serve", (), lambda text: None)) as pool:

        def next_event() -> tuple[str, Any]:
            while not (event := pool.receive()) or isinstance(event[1], Arrived):
                pass
            executor, message = event
            name = executor.worker.machine
            if isinstance(message, Lost):
                found.append(findings.unreachable(name, _HERE, executor.worker.system, port))
            elif isinstance(message, Failed):
                pool.stop(executor)
                found.append(Finding(name, f"It could not be examined: {message.text}", "Install oxteam there again."))
            return name, message

        pool.start(workers.values())
        while any(executor.worker.machine not in facts for executor in pool.executors.values()):
            name, message = next_event()
            if isinstance(message, Facts):
                facts[name] = message
        for pair in itertools.permutations(list(pool.executors.values()), 2):  # one at a time, on a quiet network
            source, target = (executor.worker.machine for executor in pair)
            if all(executor.name in pool.executors for executor in pair):
                pair[0].send(pair[1].address)
                while pair[0].name in pool.executors and (source, target) not in links:
                    if isinstance(link := next_event()[1], LinkSpeed):
                        links[source, target] = link
    return [*found, *findings.of_links(links, {name: each.system for name, each in facts.items()}, port)]
