"""The driver's side of a step: share out, wait, commit."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from oxteam.errors import NoWorkerLeft, UserError
from oxteam.train import protocol as m
from oxteam.train.core import batchnorm_sync, cautions, frozen
from oxteam.train.core.batches import Batches, MicroBatch, derive_seed
from oxteam.train.core.serialization import pack, unpack
from oxteam.train.driver.callback_changes import Changes
from oxteam.train.driver.drift import DriftCheck
from oxteam.train.driver.param_groups import Groups, Hyperparameters
from oxteam.train.driver.replicas.group import MOST_RESTARTS, ReplicaGroup
from oxteam.train.driver.rounds import Reports, Rounds, Work

T = TypeVar("T")


@dataclass(frozen=True)
class Committed:
    loss: float
    micro_batches: dict[str, list[m.MicroBatchResult]]  # by worker
    bytes_sent: dict[str, int]


class Stepper:
    def __init__(self, replicas: ReplicaGroup, batches: Batches) -> None:
        assert replicas.spec.optimizer is not None
        self._replicas, self._batches = replicas, batches
        self._hyperparameters = Hyperparameters(replicas.spec.optimizer)
        self._combiner = batchnorm_sync.BufferCombiner(replicas.spec.model)
        self._rounds = Rounds(replicas, batches.slice_size)
        self._early: Work | None = None
        self._steps_ahead = 1  # of which the workers would like to be told
        self._drift, self._exchanges = DriftCheck(replicas.spec), 0
        self._driver_is_current = True
        self._shared: frozen.Hashes = {}  # what the driver and the members were last seen to have in common
        self._steps_to_replay: list[tuple[Work, Groups]] = []

    @property
    def has_begun_early(self) -> bool:
        return self._early is not None

    @property
    def steps_to_replay(self) -> int:
        return sum(len(work.steps) for work, _ in self._steps_to_replay)

    def allow_slices_of(self, samples: int) -> None:
        """Where batches are cut by sample."""
        self._rounds.allow_slices_of(samples)

    def begin_early(self, step: int, last_step: int) -> None:
        """Have the members compute `step` while the driver logs the one before it, and calls the callbacks."""
        self._early = self._work(range(step, step + 1), last_step, lambda _: None)
        self._rounds.begin_early(self._early)

    def call_off(self) -> None:
        """Drop any step that was begun early."""
        if self._early:
            self.with_failover(self._rounds.settle)
            self._early = None

    def take(self, steps: range, last_step: int, between: Callable[[int], None]) -> list[Committed]:
        """Compute and commit one step, whoever is lost on the way. No trainer changes its state before the commit.

        Given several `steps`, each trainer takes them by itself, and the commit is of their weighted average.
        `between` then advances the scheduler after each but the last.
        """
        work, self._early = self._early or self._work(steps, last_step, between), None
        reports = self.with_failover(partial(self._rounds.finish, work))
        if self._batches.by_sample and _depend_on_the_cut(reports):
            self.fix_the_cut(steps.start, "the model has done something that depends on the cut")
            work = self._work(steps, last_step, between)
            reports = self.with_failover(partial(self._rounds.finish, work))
        self._exchanges += 1
        committed = [self._account(*each, reports) for each in zip(steps, work.steps, strict=True)]
        self._commit(work, reports, self._hyperparameters.take_changes(everything=bool(work.local_steps)))
        if not self._replicas.pool.is_local:
            self._steps_to_replay.append((Work(work.steps, local_steps=work.local_steps), self._hyperparameters.sent))
        self._look_for_inexactness(reports)
        return committed

    def fix_the_cut(self, step: int, reason: str) -> None:
        self._batches.by_sample = False
        self._replicas.notify(f"From step {step}, batches are cut into slices of {self._batches.slice_size}: {reason}.")

    def pass_on(self, changes: Changes) -> None:
        """Between steps, and with the driver's state current: have the workers follow what was changed there."""
        replicas, spec = self._replicas, self._replicas.spec
        self.call_off()
        self.with_failover(partial(replicas.admit, everyone=True))
        if changes.job or changes.datasets:
            replicas.replace(changes.job, changes.datasets, self._shared)
        if changes.job:
            self._combiner, self._shared = batchnorm_sync.BufferCombiner(spec.model), {}
            self._rounds.forget()
        elif changes.values:
            state = frozen.leave_out(spec.state(), self._shared)
            self._shared = frozen.left_out(state)
            replicas.broadcast(m.ReplicaState(pack(state)))
        if changes.job or changes.values:
            self._hyperparameters = Hyperparameters(spec.optimizer)  # type: ignore[arg-type]
            self._drift.forget()

    def with_failover(self, work: Callable[[], T]) -> T:
        """Do `work`. If all who held the state are lost, a standby replays the steps since the driver's copy."""
        for restarts in itertools.count():
            try:
                for earlier, hyperparameters in self._steps_to_replay if restarts else []:
                    self._commit(earlier, self._rounds.finish(earlier), hyperparameters)
                return work()
            except NoWorkerLeft:
                self._rounds.forget()
                self._shared = {}
                if restarts == MOST_RESTARTS or not self._replicas.start_over():
                    raise
                self._replicas.notify(f"Every working machine is lost. {next(iter(self._replicas.active))} takes over.")
        raise AssertionError

    def fetch_state(self) -> None:
        """Bring the driver's own model and optimizer up to the last commit."""
        if self._driver_is_current:
            return
        spec = self._replicas.spec
        order = m.FetchState(frozen.hashes(spec))
        self.with_failover(self._rounds.settle)
        state = unpack(self.with_failover(partial(self._replicas.ask, order, m.ReplicaState)).state)
        weights = [state["model"].get(name) for name, _ in spec.model.named_parameters()]
        if not all(weight.isfinite().all() for weight in weights if weight is not None):
            raise UserError(
                "The weights became NaN or infinite, so they were not saved and no checkpoint was touched. "
                "Lower the learning rate, or clip the gradients."
            )
        with self._hyperparameters.keeping_unsent():
            spec.load_state(frozen.put_back(state, spec))
        self._driver_is_current, self._steps_to_replay, self._shared = True, [], frozen.left_out(state)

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
                self._shared = {}  # one member's word does not hold for the others
                self.pass_on(Changes(values=True))
        if not findings.written_parameters.issuperset(names):
            replicas.use_findings(replace(findings, written_parameters=findings.written_parameters.union(names)))

    def _work(self, steps: range, last_step: int, between: Callable[[int], None]) -> Work:
        batches, local_steps = self._batches, []
        later = batches.upcoming(steps[-1], min(self._steps_ahead, last_step - steps[-1]))
        now = [*map(batches.to_share_out, steps)]
        if len(steps) > 1:
            numbers = itertools.count()
            now = [[replace(micro_batch, index=next(numbers)) for micro_batch in step] for step in now]
            for step, micro_batches in zip(steps, now, strict=True):
                if step > steps.start:
                    between(step - 1)
                indices = frozenset(each.index for each in micro_batches)
                local_steps.append(m.LocalStep(indices, pack(self._hyperparameters.current())))
        wants_digest = self._drift.is_due(self._exchanges + 1)
        return Work(now, [*map(batches.to_share_out, later)], tuple(local_steps), wants_digest)

    def _account(self, step: int, micro_batches: Sequence[MicroBatch], reports: Reports) -> Committed:
        first = micro_batches[0]
        wanted = range(first.batch_size) if first.by_sample else range(first.index, micro_batches[-1].index + 1)
        by_worker = {name: [r for r in report.micro_batches if r.index in wanted] for name, report in reports.items()}
        results = sorted(itertools.chain(*by_worker.values()), key=lambda result: result.index)
        done = [r.index + at for r in results for at in range(r.samples if first.by_sample else 1)]
        assert done == list(wanted), "no slice is lost or counted twice"
        weight = sum(result.weight for result in results)
        loss = sum(result.loss_sum for result in results) / weight if weight else 0.0
        if not math.isfinite(loss):
            raise UserError(
                f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}, so that step was not "
                "applied and no checkpoint was touched. Lower the learning rate, or look for NaN in the data."
            )
        return Committed(loss, by_worker, {name: self._rounds.bytes_sent.pop(name, 0) for name in reports})

    def _commit(self, work: Work, reports: Reports, news: Groups) -> None:
        results = sorted(
            (result for report in reports.values() for result in report.micro_batches), key=lambda r: r.index
        )
        weight = sum(result.weight for result in results)
        used = np.any([report.used for report in reports.values()], axis=0)
        if weight and not used.any():
            raise UserError("The loss gave no parameter a gradient. Look for detach() or no_grad() on its way.")
        if work.local_steps:
            ends = [(sum(r.samples for r in each.micro_batches), each.buffers) for each in reports.values()]
            merged = batchnorm_sync.average([(samples, end) for samples, end in ends if end is not None])
            scale = 1 / weight if weight else 0.0
        else:
            changes = [result.buffers for result in results if result.buffers is not None]
            merged = self._combiner.combine(changes) if changes else None
            scale = sum(result.samples for result in results) / weight if weight else 1.0
        seed, rows = derive_seed(work.steps[0][0].seed, "update"), _sparse_rows(reports)
        self._replicas.commit(m.Commit(scale, used, merged, pack(news) if any(news) else None, seed, rows))
        self._driver_is_current = False
        self._steps_ahead = max(1, *(each.lookahead // max(1, len(each.micro_batches)) for each in reports.values()))
        for name in reports.keys() & self._replicas.active.keys():
            member, report = self._replicas.active[name], reports[name]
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


def _depend_on_the_cut(reports: Reports) -> bool:
    results = [result for each in reports.values() for result in each.micro_batches]
    is_uneven = _have_uneven_terms([result.loss for result in results])
    return is_uneven or m.depends_on_the_cut(results) or any(each.late_writes for each in reports.values())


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
