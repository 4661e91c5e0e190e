"""Having the members compute a step's gradients and sum them, in as many rounds as that takes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from oxteam.errors import UserError
from oxteam.team.executors.pool import Lost
from oxteam.train import protocol as m
from oxteam.train.allreduce.tls import Round
from oxteam.train.core.batches import MicroBatch
from oxteam.train.driver.replicas.group import Disconnected, ReplicaGroup
from oxteam.train.planner.cost_model import UNREACHABLE
from oxteam.train.planner.load_balance import Balancer, Shares, share_out_in_turn

_MOST_FAILED_ROUNDS = 3

Reports = dict[str, m.StepReport]


@dataclass(frozen=True, eq=False)
class Work:
    """All that comes before one commit."""

    steps: Sequence[Sequence[MicroBatch]]
    later_steps: Sequence[Sequence[MicroBatch]] = ()
    local_steps: tuple[m.LocalStep, ...] = ()
    wants_digest: bool = False


@dataclass
class _Attempt:
    work: Work
    round: Round
    shares: Shares
    is_early: bool
    outcome: Reports | str | None = None  # or why it must be tried again, which is "" if the team has changed


class Rounds:
    def __init__(self, replicas: ReplicaGroup, slice_size: int) -> None:
        self._replicas, self._balancer = replicas, Balancer(slice_size)
        self._numbers = itertools.count(1)
        self._last_whole: Round | None = None
        self._attempt: _Attempt | None = None
        self.bytes_sent: Counter[str] = Counter()

    def allow_slices_of(self, samples: int) -> None:
        self._balancer = Balancer(samples)

    def begin_early(self, work: Work) -> None:
        """Until it is finished, call `settle` before any other wait for the members, which would miss its reports."""
        self._send(work, {}, is_early=True)

    def settle(self) -> None:
        if self._attempt and self._attempt.outcome is None:
            self._attempt.outcome = self._await_reports(self._attempt)

    def forget(self) -> None:
        """After the members, or what they hold, were changed."""
        self._attempt = self._last_whole = None

    def finish(self, work: Work) -> Reports:
        """Every member then holds the sum."""
        if not (self._attempt and self._attempt.work is work):
            self.settle()
            self._send(work, {})
        failures = 0
        while True:
            self.settle()
            attempt = self._attempt
            assert attempt is not None
            if isinstance(attempt.outcome, dict):
                self._attempt, self._last_whole = None, attempt.round
                return attempt.outcome
            if attempt.outcome and (failures := failures + 1) > _MOST_FAILED_ROUNDS + len(attempt.shares):
                cure = "" if self._replicas.spec.sync_config.transport == "tls" else " Use the default transport, tls."
                raise UserError(f"The workers cannot exchange gradients: {attempt.outcome}.{cure}")
            self._send(work, {} if attempt.is_early and attempt.outcome else attempt.shares)

    def _send(self, work: Work, held: Shares, is_early: bool = False) -> None:
        self._leave_out_the_unreachable()
        members, first = self._replicas.active, work.steps[0]
        throughputs = {name: member.throughput for name, member in members.items()}
        divide = share_out_in_turn if work.local_steps else self._balancer.share_out
        shares = divide(list(itertools.chain(*work.steps)), throughputs, held)
        now, later = self._new_round(), [self._balancer.share_out(step, throughputs) for step in work.later_steps]
        rest = work.local_steps, work.wants_digest, bool(held), is_early, self._replicas.is_link_slow
        for name, member in members.items():
            likely_next = [micro_batch for step in later for micro_batch in step[name]]
            member.send(m.Compute(now, shares[name], first[0].batch_size, likely_next, *rest))
        self._attempt = _Attempt(work, now, shares, is_early)

    def _leave_out_the_unreachable(self) -> None:
        replicas = self._replicas
        apart = replicas.cut_off((member.machine, member.speed) for member in replicas.active.values())
        for member in [each for each in replicas.active.values() if each.machine in apart]:
            replicas.deactivate(member, UNREACHABLE)

    def _new_round(self) -> Round:
        replicas, number, last = self._replicas, next(self._numbers), self._last_whole
        members = {name: member.executor.address for name, member in replicas.active.items()}
        unbroken = last is not None and last.number == number - 1 and [*last.members.items()] == [*members.items()]
        generation = last.generation if last and unbroken else number
        machines = tuple(member.machine for member in replicas.active.values())
        return Round(number, generation, members, machines, replicas.reachability.blocked, replicas.compression)

    def _await_reports(self, attempt: _Attempt) -> Reports | str:
        now, samples = attempt.round, sum(each.cost for step in attempt.work.steps for each in step)
        reports: Reports = {}
        while len(reports) < len(now.members):
            sender, message = self._replicas.receive(samples)
            if sender.name not in now.members:
                continue
            if isinstance(message, Lost):
                return ""
            for other in message.reporters if isinstance(message, Disconnected) else ():
                if other.name in now.members:
                    return f"{other.name} cannot reach {sender.name}" if other.machine == sender.machine else ""
            if isinstance(message, m.StepReport):
                self.bytes_sent[sender.name] += message.bytes_sent
                if message.round == now.number:
                    if message.failure:
                        return message.failure
                    reports[sender.name] = message
        return {name: reports[name] for name in now.members}
