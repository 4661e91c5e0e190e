"""Which workers of a team of machines take part in a run: decided before it starts, and again as it goes."""

import math
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import monotonic

from oxteam.errors import NoWorkerLeft, count
from oxteam.train.core.batches import MicroBatch
from oxteam.train.driver.profiling import Profiler
from oxteam.train.driver.replicas.group import ReplicaGroup
from oxteam.train.driver.replicas.handle import ReplicaHandle
from oxteam.train.planner import cost_model, local_sizing
from oxteam.train.planner.compression import Compressions
from oxteam.train.planner.cost_model import Candidate, Forecast, StepSpec
from oxteam.train.planner.what_if import slow_link_remedies

_REVIEW_SECONDS = 0.5
_REVIEW_COST_RATIO = 50  # its thread shares the GIL with the step's, so a review that takes long is made less often
_WORTH_A_CHANGE = 1.05  # catching up costs time, and measurements wander
_REVIEWS_TO_AGREE = 3
_WORTH_SUGGESTING = 1.1
_WORTH_HIDING = 0.05  # of a step, spent waiting for the exchange


@dataclass(frozen=True)
class _Choice:
    newcomers: Collection[ReplicaHandle]
    step_spec: StepSpec
    compression: str | None
    best: Forecast
    present_seconds: float  # a step, with the members as they are
    took_seconds: float


class ManyMachines:
    """The forecast picks the workers. Work that exchanges nothing, such as scoring, takes all on which it fits."""

    def __init__(
        self, replicas: ReplicaGroup, dataset: str, sample: MicroBatch, run_size: local_sizing.RunSize
    ) -> None:
        self._replicas, self._slice_size = replicas, len(sample.rows)
        self.largest_slice = run_size.slice_size
        self._selective = replicas.spec.optimizer is not None and replicas.team.only is None
        self._profiler = Profiler(replicas, dataset, sample, timed=self._selective)
        self.compressions = Compressions(replicas.spec)
        sizes = StepSpec(run_size.batch_size, run_size.slice_size, 0, epoch_steps=run_size.epoch_steps)
        self._step_spec = self.compressions.applied(replicas.compression, sizes)
        self._chooser = replicas.held.enter_context(ThreadPoolExecutor(1, "oxteam-chooser"))
        self._choice: Future[_Choice] | None = None
        self._considered: set[ReplicaHandle] = set()
        self._next_review, self._reviews_for_change = 0.0, 0

    @property
    def sync_every(self) -> int:
        return self._step_spec.sync_every

    def gather(self, check: Callable[[], bool]) -> None:
        replicas, profiler = self._replicas, self._profiler
        if not (workers := replicas.team.granted()):
            raise NoWorkerLeft("The team has no workers. Run `oxteam join` on a machine, or lead without --no-work.")
        replicas.start(workers)
        replicas.settle_precision()
        replicas.wait_for_standbys(profiler.is_done, profiler.can_work)
        if not any(map(profiler.can_work, profiler.known())):
            estimates = [(estimate, each.name) for each in profiler.known() if (estimate := profiler.estimate(each))]
            estimate, name = max(estimates, key=lambda estimate: estimate[0].free_memory)
            local_sizing.check_fit(
                estimate.footprint, self._slice_size, 1, estimate.free_memory, f"the roomiest, {name},"
            )
        if not self._selective:
            self._take_all()
            check()
            return
        replicas.activate(max(filter(profiler.can_work, profiler.known()), key=lambda each: each.speed))
        self._step_spec = replace(self._step_spec, by_sample=check())
        for member in list(replicas.active.values()):
            replicas.deactivate(member)
        self._act_on(self._choose(profiler.candidates(), self._take_newcomers(), set()))

    def measured(self, more_timings: int = 0) -> tuple[list[Candidate], StepSpec]:
        for _ in range(more_timings):
            self._profiler.measure_again()
        candidates = self._profiler.candidates()
        return self._reachable(candidates, self._step_spec) if self._selective else candidates, self._step_spec

    def describe(self) -> list[str]:
        replicas = self._replicas
        active = ", ".join(f"{member.name} ({member.device})" for member in replicas.active.values())
        lines = [f"Training on {count(len(replicas.active), 'worker')}: {active}."]
        if self._selective:
            expected = cost_model.choose(*(measured := self.measured()))
            averaging = f", averaging every {self.sync_every} steps" if self.sync_every > 1 else ""
            compressing = f", with {replicas.compression} compression" if replicas.compression else ""
            lines.append(f"Forecast: {expected.samples_per_second:,.1f} samples/s{averaging}{compressing}.")
            self._suggest(expected, *measured)
        return lines

    def review(self, by_sample: bool) -> None:
        replicas = self._replicas
        replicas.release_taken_workers()
        replicas.start(replicas.team.granted())
        if not self._selective:
            self._take_all()
        elif self._choice and self._choice.done():
            choice, self._choice = self._choice.result(), None
            self._act_on(choice)
        replicas.admit()
        if not self._selective or self._choice or replicas.catching_up:
            return
        if monotonic() > self._next_review or not self._considered.issuperset(self._profiler.known()):
            self._step_spec = replace(self._step_spec, by_sample=by_sample)
            replicas.reachability.try_again(replicas.everyone)
            self._profiler.remeasure_idle()
            arguments = self._profiler.candidates(), self._take_newcomers(), set(replicas.active)
            self._choice = self._chooser.submit(self._choose, *arguments)

    def _take_all(self) -> None:
        for standby in [each for each in self._replicas.standbys.values() if self._profiler.can_work(each)]:
            self._replicas.activate(standby)

    def _take_newcomers(self) -> set[ReplicaHandle]:
        before, self._considered = self._considered, set(self._profiler.known())
        return self._considered - before

    def _choose(self, candidates: list[Candidate], newcomers: Collection[ReplicaHandle], members: set[str]) -> _Choice:
        """On a thread of its own, once the run is under way. It changes nothing."""
        started, config, step = monotonic(), self._replicas.spec.sync_config, self._step_spec
        compression, candidates = self._replicas.compression, self._reachable(candidates, step)
        if newcomers:
            if config.compress == "auto":
                compression = self.compressions.best(candidates, replace(step, sync_every=1))
                step = self.compressions.applied(compression, step)
            every = cost_model.local_steps(candidates, step) if config.every == "auto" else config.every
            step = replace(step, sync_every=every)
        best, working = cost_model.choose(candidates, step), [each for each in candidates if each.name in members]
        present_seconds = cost_model.predict(working, step).step_seconds if working else math.inf
        return _Choice(newcomers, step, compression, best, present_seconds, monotonic() - started)

    def _reachable(self, candidates: list[Candidate], step: StepSpec) -> list[Candidate]:
        """With no link for those that the best team could not include, as they cannot reach the rest of it."""
        while self._replicas.reachability.blocked:
            team = cost_model.choose(candidates, step).shares
            if self._replicas.under_way:  # the state must come from a member
                team |= dict.fromkeys(list(self._replicas.active), 0)
            speeds = [
                (each.machine, 1 / each.seconds_per_sample) for each in candidates if each.name in team and each.link
            ]
            if not (apart := self._replicas.cut_off(speeds)):
                break
            candidates = [replace(each, link=0.0) if each.machine in apart else each for each in candidates]
        return candidates

    def _act_on(self, choice: _Choice) -> None:
        replicas, best = self._replicas, choice.best
        if replicas.under_way and choice.compression != replicas.compression:
            replicas.notify(f"Gradients are now sent with {choice.compression or 'no'} compression.")
        self._step_spec, replicas.compression = choice.step_spec, choice.compression
        replicas.is_link_slow = best.waiting_share > _WORTH_HIDING
        self._next_review = monotonic() + max(_REVIEW_SECONDS, _REVIEW_COST_RATIO * choice.took_seconds)
        for newcomer in sorted(choice.newcomers, key=lambda each: each.name):
            if reason := best.left_out.get(newcomer.name):
                newcomer.sat_out = reason
                replicas.pool.tell_once(f"{newcomer.name} is left out: {reason}.")
        is_worth_it = choice.present_seconds > _WORTH_A_CHANGE * best.step_seconds
        self._reviews_for_change = self._reviews_for_change + 1 if is_worth_it else 0
        is_agreed = self._reviews_for_change >= _REVIEWS_TO_AGREE
        if is_agreed or choice.newcomers:
            for standby in [each for each in replicas.standbys.values() if each.name in best.shares]:
                if standby in self._considered:  # and has not started again meanwhile
                    replicas.activate(standby)
        if not replicas.under_way:
            self._reviews_for_change = 0
        elif is_agreed and best.shares.keys() <= replicas.active.keys():  # those who come go first
            self._reviews_for_change = 0
            for name in [name for name in best.left_out if name in replicas.active]:
                replicas.deactivate(replicas.active[name], best.left_out[name])

    def _suggest(self, expected: Forecast, candidates: list[Candidate], step: StepSpec) -> None:
        replicas, config = self._replicas, self._replicas.spec.sync_config
        is_idle = any(each.can_work and each.name in expected.left_out for each in candidates)
        if is_idle and (size := cost_model.batch_for_everyone(candidates, step)):
            replicas.notify(f"With a batch size of {size}, every machine would take part.")
        if not expected.link_bound or config.every != 1 or config.compress:
            return
        gains = [
            f"{remedy} would give {speed:,.1f}"
            for remedy, speed in slow_link_remedies(self.compressions, candidates, step).items()
            if speed > _WORTH_SUGGESTING * expected.samples_per_second
        ]
        if gains:
            replicas.notify(
                f"The link is the bottleneck: {', and '.join(gains)} samples/s in place of "
                f"{expected.samples_per_second:,.1f}, at some cost in exactness."
            )
