"""Which machines cannot connect to each other.

A trainer that cannot reach a peer says only that. If the peer still answers the driver, neither is at fault: the two
are recorded as a pair, and gradients go round by other machines.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from time import monotonic

from oxteam.timeouts import TIMEOUTS
from oxteam.train import protocol as m
from oxteam.train.allreduce.topology import Pairs
from oxteam.train.driver.replicas.handle import ReplicaHandle

_BREAKS_TO_GIVE_UP = 3  # a connection that once worked is dialled again


class Reachability:
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self.blocked: Pairs = frozenset()
        self._failed: dict[tuple[str, str], float] = {}  # from one machine to another: when that was last tried
        self._breaks: Counter[tuple[str, str]] = Counter()
        self._reports: dict[ReplicaHandle, list[tuple[ReplicaHandle, bool]]] = {}  # by the peer that they are of

    def connects(self, one: ReplicaHandle, other: ReplicaHandle) -> bool:
        return frozenset((one.machine, other.machine)) not in self.blocked

    def report(self, reporter: ReplicaHandle, peer: ReplicaHandle, had_connected: bool) -> None:
        """A peer that is dead will be lost, and not answer."""
        self._reports.setdefault(peer, []).append((reporter, had_connected))
        peer.send(m.Ping())

    def confirm(self, peer: ReplicaHandle) -> list[ReplicaHandle]:
        """It has answered the driver. Returns those that could not reach it."""
        reports = self._reports.pop(peer, [])
        for reporter, had_connected in reports:
            self._breaks[way := (reporter.machine, peer.machine)] += 1
            if not had_connected or self._breaks[way] % _BREAKS_TO_GIVE_UP == 0:
                self._block(reporter, peer)
        return [reporter for reporter, _ in reports]

    def forget(self, lost: ReplicaHandle) -> None:
        self._reports.pop(lost, None)
        for reports in self._reports.values():
            reports[:] = [report for report in reports if report[0] is not lost]

    def _block(self, reporter: ReplicaHandle, peer: ReplicaHandle) -> None:
        if reporter.machine == peer.machine:
            return
        if self.connects(reporter, peer):
            one, other = sorted((reporter.machine, peer.machine))
            self._notify(
                f"{one} and {other} cannot reach each other, even through the leader, though both answer this "
                "machine. Check that their firewalls admit the team's ports; `oxteam doctor` says how."
            )
        self._failed[reporter.machine, peer.machine] = monotonic()
        self.blocked = frozenset(map(frozenset, self._failed))

    def try_again(self, everyone: Iterable[ReplicaHandle]) -> None:
        """In the background, so that a pair that still fails stalls nobody."""
        due = [way for way, tried in self._failed.items() if monotonic() > tried + TIMEOUTS.unreachable_retry]
        by_machine = {each.machine: each for each in everyone if each.ready} if due else {}
        for source, target in due:
            self._failed[source, target] = monotonic()
            if source in by_machine and target in by_machine:
                by_machine[source].send(m.Reach(by_machine[target].executor.address))

    def unblock(self, reporter: ReplicaHandle, peer: ReplicaHandle) -> None:
        if self._failed.pop((reporter.machine, peer.machine), None):
            self.blocked = frozenset(map(frozenset, self._failed))
            if self.connects(reporter, peer):
                self._notify(f"{reporter.machine} and {peer.machine} reach each other again.")
