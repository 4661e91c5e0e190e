"""The driver's side of a step: share out, wait, commit."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from oxteam.errors import NoWorkerLeft, UserError
from oxteam.team.executors.pool import Lost
from oxteam.train import protocol as m
from oxteam.train.allreduce.tls import Round
from oxteam.train.core import batchnorm_sync, cautions
from oxteam.train.core.batches import MicroBatch, derive_seed
from oxteam.train.core.serialization import pack, unpack
from oxteam.train.driver.callback_changes import Changes
from oxteam.train.driver.drift import DriftCheck
from oxteam.train.driver.param_groups import Groups, Hyperparameters
from oxteam.train.driver.replica_group import ReplicaGroup
from oxteam.train.planner.load_balance import Shares, share_out, share_out_in_turn

T = TypeVar("T")

_MOST_FAILED_ROUNDS = 3
_MOST_RESTARTS = 2  # for one piece of work, which may be what kills the workers

Reports = dict[str, m.StepReport]


@dataclass(frozen=True)
class Committed:
    loss: float
    micro_batches: dict[str, list[m.MicroBatchResult]]  # by worker
    bytes_sent: dict[str, int]


class Stepper:
    def __init__(self, replicas: ReplicaGroup) -> None:
        assert replicas.spec.optimizer is not None
        self._replicas = replicas
        self._hyperparameters = Hyperparameters(replicas.spec.optimizer)
        self._combiner = batchnorm_sync.BufferCombiner(replicas.spec.model)
        self._rounds = itertools.count(1)
        self._last_whole_round: Round | None = None
        self.steps_ahead = 1  # of which the workers would like to be told
        self._drift, self._exchanges = DriftCheck(replicas.spec), 0
        self._driver_is_current = True
        self._steps_to_replay: list[tuple[Sequence[Sequence[MicroBatch]], tuple[m.LocalStep, ...], Groups]] = []

    def take(
        self,
        first_step: int,
        steps: Sequence[Sequence[MicroBatch]],
        later_steps: Sequence[Sequence[MicroBatch]],
        between: Callable[[int], None],
    ) -> list[Committed]:
        """Compute and commit one step, whoever is lost on the way. No trainer changes its state before the commit.

        Given several `steps`, each trainer takes them by itself, and the commit is of their weighted average.
        `between` then advances the scheduler after each but the last.
        """
        numbers = itertools.count()
        steps = [[replace(micro_batch, index=next(numbers)) for micro_batch in step] for step in steps]
        local_steps = []
        for at, step in enumerate(steps if len(steps) > 1 else []):
            if at:
                between(first_step + at - 1)
            local_steps.append(m.LocalStep(frozenset(p.index for p in step), pack(self._hyperparameters.current())))

        self._exchanges += 1
        reports = self.with_failover(lambda: self._sum(steps, later_steps, tuple(local_steps)))
        committed = [self._account(first_step + at, step, reports, at == 0) for at, step in enumerate(steps)]
        self._commit(steps, reports, self._hyperparameters.take_changes(everything=bool(local_steps)))
        if not self._replicas.pool.is_local:
            self._steps_to_replay.append((steps, tuple(local_steps), self._hyperparameters.sent))
        self._look_for_inexactness(reports)
        return committed

    @property
    def steps_to_replay(self) -> int:
        return sum(len(steps) for steps, _, _ in self._steps_to_replay)

    def pass_on(self, changes: Changes) -> None:
        """Between steps, and with the driver's state current: have the workers follow what was changed there."""
        spec = self._replicas.spec
        if changes.job or changes.datasets:
            self._replicas.replace(changes.job, changes.datasets)
        if changes.job:
            self._combiner, self._last_whole_round = batchnorm_sync.BufferCombiner(spec.model), None
        elif changes.values:
            self._replicas.broadcast(m.ReplicaState(pack(spec.state())))
        if changes.job or changes.values:
            self._hyperparameters = Hyperparameters(spec.optimizer)  # type: ignore[arg-type]
            self._drift.forget()

    def with_failover(self, work: Callable[[], T]) -> T:
        """Do `work`. If all who held the state are lost, a standby replays the steps since the driver's copy."""
        for restarts in itertools.count():
            try:
                for steps, local_steps, hyperparameters in self._steps_to_replay if restarts else []:
                    self._commit(steps, self._sum(steps, [], local_steps), hyperparameters)
                return work()
            except NoWorkerLeft:
                if self._replicas.pool.is_local or restarts == _MOST_RESTARTS or not self._replicas.start_over():
                    raise
                self._replicas.notify(f"Every working machine is lost. {next(iter(self._replicas.active))} takes over.")
        raise AssertionError

    def fetch_state(self) -> None:
        """Bring the driver's own model and optimizer up to the last commit."""
        if self._driver_is_current:
            return
        state, spec = (
            unpack(self.with_failover(lambda: self._replicas.ask(m.FetchState(), m.ReplicaState)).state),
            self._replicas.spec,
        )
        weights = [state["model"].get(name) for name, _ in spec.model.named_parameters()]
        if not all(weight.isfinite().all() for weight in weights if weight is not None):
            raise UserError(
                "The weights became NaN or infinite, so they were not saved and no checkpoint was touched. "
                "Lower the learning rate, or clip the gradients."
            )
        with self._hyperparameters.keeping_unsent():
            spec.load_state(state)
        self._driver_is_current, self._steps_to_replay = True, []

    def _look_for_inexactness(self, reports: Reports) -> None:
        replicas, findings = self._replicas, self._replicas.spec.findings
        if _have_uneven_terms([result.loss for each in reports.values() for result in each.micro_batches]):
            replicas.caution(cautions.uneven_terms(replicas.spec))
        if conflicts := sorted(self._combiner.in_conflict):
            parameters = [name for name in conflicts if name in replicas.spec.parameter_slots()]
            replicas.caution(cautions.written_parameters(parameters) if parameters else {})
            replicas.caution(cautions.unmerged_buffers(conflicts) if parameters != conflicts else {})
            self._combiner.in_conflict.clear()
        names = sorted({name for report in reports.values() for name in report.late_writes})
        replicas.caution(cautions.late_writes(names) if names else {})
        if digests := [report.digest for report in reports.values() if report.digest is not None]:
            must_mend, drifted = self._drift.compare(self._exchanges, digests)
            replicas.caution(cautions.drift(drifted) if drifted else {})
            names += drifted
            if must_mend:
                self.fetch_state()
                self.pass_on(Changes(values=True))
        if not findings.written_parameters.issuperset(names):
            replicas.use_findings(replace(findings, written_parameters=findings.written_parameters.union(names)))

    def _sum(
        self,
        steps: Sequence[Sequence[MicroBatch]],
        later_steps: Sequence[Sequence[MicroBatch]],
        local_steps: tuple[m.LocalStep, ...],
    ) -> Reports:
        batch_size = sum(len(micro_batch.rows) for micro_batch in steps[0])
        micro_batches, divide = list(itertools.chain(*steps)), share_out_in_turn if local_steps else share_out
        shares: Shares = {}
        failures, wants_digest = 0, self._drift.is_due(self._exchanges)
        while True:
            throughputs = {name: member.throughput for name, member in self._replicas.active.items()}
            shares = divide(micro_batches, throughputs, shares)
            now, later = self._new_round(), [share_out(step, throughputs) for step in later_steps]
            for name, member in self._replicas.active.items():
                likely_next = [micro_batch for step in later for micro_batch in step[name]]
                member.send(m.Compute(now, shares[name], batch_size, likely_next, local_steps, wants_digest))
            outcome = self._await_reports(now, sum(micro_batch.cost for micro_batch in micro_batches))
            if isinstance(outcome, dict):
                self._last_whole_round = now
                return outcome
            if outcome and (failures := failures + 1) > _MOST_FAILED_ROUNDS + len(throughputs):
                raise UserError(f"The workers cannot exchange gradients: {outcome}. Use the default transport, tls.")

    def _new_round(self) -> Round:
        number, last = next(self._rounds), self._last_whole_round
        members = {name: member.executor.address for name, member in self._replicas.active.items()}
        unbroken = last is not None and last.number == number - 1 and [*last.members.items()] == [*members.items()]
        return Round(number, last.generation if last and unbroken else number, members)

    def _await_reports(self, now: Round, samples: float) -> Reports | str:
        """Every member's report; or, if the round must be tried again, why it failed ("" for a lost member)."""
        reports: Reports = {}
        while len(reports) < len(now.members):
            sender, message = self._replicas.receive(samples)
            if isinstance(message, Lost) and sender.name in now.members:
                return ""
            if isinstance(message, m.StepReport) and message.round == now.number:
                if message.failure:
                    return message.failure
                reports[sender.name] = message
        return {name: reports[name] for name in now.members}

    def _account(
        self, step: int, micro_batches: Sequence[MicroBatch], reports: Reports, with_traffic: bool
    ) -> Committed:
        wanted = [micro_batch.index for micro_batch in micro_batches]
        by_worker = {name: [r for r in report.micro_batches if r.index in wanted] for name, report in reports.items()}
        results = sorted(itertools.chain(*by_worker.values()), key=lambda result: result.index)
        assert [result.index for result in results] == wanted, "no slice is lost or counted twice"
        weight = sum(result.weight for result in results)
        loss = sum(result.loss_sum for result in results) / weight if weight else 0.0
        if not math.isfinite(loss):
            raise UserError(
                f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}, so that step was not "
                "applied and no checkpoint was touched. Lower the learning rate, or look for NaN in the data."
            )
        return Committed(loss, by_worker, {name: report.bytes_sent for name, report in reports.items() if with_traffic})

    def _commit(self, steps: Sequence[Sequence[MicroBatch]], reports: Reports, news: Groups) -> None:
        results = sorted(
            (result for report in reports.values() for result in report.micro_batches), key=lambda r: r.index
        )
        weight = sum(result.weight for result in results)
        used = np.any([report.used for report in reports.values()], axis=0)
        if weight and not used.any():
            raise UserError("The loss gave no parameter a gradient. Look for detach() or no_grad() on its way.")
        if len(steps) > 1:
            ends = [(sum(r.samples for r in each.micro_batches), each.buffers) for each in reports.values()]
            merged = batchnorm_sync.average([(samples, end) for samples, end in ends if end is not None])
            scale = 1 / weight if weight else 0.0
        else:
            changes = [result.buffers for result in results if result.buffers is not None]
            merged = self._combiner.combine(changes) if changes else None
            scale = sum(result.samples for result in results) / weight if weight else 1.0
        seed, rows = derive_seed(steps[0][0].seed, "update"), _sparse_rows(reports)
        self._replicas.broadcast(m.Commit(scale, used, merged, pack(news) if any(news) else None, seed, rows))
        self._driver_is_current = False
        self.steps_ahead = max(1, *(each.lookahead // max(1, len(each.micro_batches)) for each in reports.values()))
        for name, report in reports.items():
            member = self._replicas.active[name]
            member.throughput.record(
                sum(r.cost for r in report.micro_batches), sum(r.seconds for r in report.micro_batches), report.overhead
            )
            self._replicas.pool.reset_backoff(member.executor)


def _sparse_rows(reports: Reports) -> dict[int, Any]:
    """For each parameter of which every gradient was sparse."""
    every = list(reports.values())
    return {
        at: np.unique(np.concatenate([each.sparse_rows[at] for each in every if at in each.sparse_rows]))
        for at in {at for each in every for at in each.sparse_rows}
        if all(at in each.sparse_rows or not each.used[at] for each in every)
    }


def _have_uneven_terms(losses: Sequence[m.Loss | None]) -> bool:
    """Terms can share a slice's one weight only if their divisors keep in proportion to it."""
    known = [loss for loss in losses if loss]
    weight = sum(loss.weight for loss in known)
    for site in {site for loss in known for site in loss.divisors}:
        divisors = [loss.divisors.get(site, 0.0) for loss in known]
        pairs = zip(divisors, known, strict=True)
        if not all(math.isclose(each * weight, loss.weight * sum(divisors), rel_tol=1e-4) for each, loss in pairs):
            return True
    return False
