"""Which workers take part in a run: decided before it starts, and again between its steps."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import monotonic

from oxteam.errors import NoWorkerLeft, UserError, count
from oxteam.team.system import resources
from oxteam.team.team import Team
from oxteam.train import protocol as m
from oxteam.train.core.batches import Batches, MicroBatch
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.driver.in_process import in_process_team
from oxteam.train.driver.profiling import Profiler
from oxteam.train.driver.replica_group import ReplicaGroup
from oxteam.train.planner import cost_model, local_sizing
from oxteam.train.planner.cost_model import Candidate, Forecast, StepSpec
from oxteam.train.planner.load_balance import idle_workers_advice
from oxteam.train.planner.what_if import slow_link_remedies

_REVIEW_SECONDS = 0.5
_WORTH_A_CHANGE = 1.05  # catching up costs time, and measurements wander
_REVIEWS_TO_AGREE = 3
_WORTH_SUGGESTING = 1.1
_TRIALS, _LONGEST_TRIAL_SECONDS = 3, 2.0  # the first may be slow, as it loads the kernels


@contextmanager
def team_or_this_machine(team: Team | None) -> Iterator[Team]:
    if team is None:
        with Team.local() as own:
            yield own
    elif isinstance(team, Team):
        yield team
    else:
        raise UserError(f"team must be an oxteam.Team, such as Team.local(2), not {team!r}.")


def suits_this_process(spec: TrainSpec, batches: Batches, steps: int) -> bool:
    """Whether a run with no team is too small to repay starting workers, by a trial of one micro-batch."""
    weights = sum(parameter.nbytes for parameter in spec.model.parameters())
    if spec.loaders or spec.sync_config.transport != "tls" or weights > local_sizing.SMALL_MODEL_BYTES:
        return False
    trial, sample, run_size = replace(spec, loaders=0), batches.trial_micro_batch(), size_of_run(spec, batches, steps)
    # A mistake in the model is left for the workers to report, as it may not be one on their device.
    with suppress(UserError), in_process_team() as team, ReplicaGroup(team, trial, lambda _: None) as replicas:
        start_scaling(replicas, TRAINING, sample, run_size)
        for _ in range(_TRIALS):
            seconds = replicas.ask(m.MeasureSpeed(TRAINING, sample), m.Timing).seconds
            if local_sizing.needs_no_workers(seconds, run_size):
                return True
            if seconds > _LONGEST_TRIAL_SECONDS:
                break
    return False


def size_of_run(spec: TrainSpec, batches: Batches, steps: int) -> local_sizing.RunSize:
    batch_size = sum(len(micro_batch.rows) for micro_batch in batches.micro_batches(1))
    return local_sizing.RunSize(batch_size, batches.slice_size, steps, spec.gradient_bytes())


def start_scaling(
    replicas: ReplicaGroup, dataset: str, sample: MicroBatch, run_size: local_sizing.RunSize
) -> "OneMachine | ManyMachines":
    """Gathers the group's first members."""
    scaling = (OneMachine if replicas.pool.is_local else ManyMachines)(replicas, dataset, sample, run_size)
    scaling.gather()
    replicas.begin()
    return scaling


class OneMachine:
    """If the user gave a number of workers, all take part. Otherwise, as many as are measured to be fastest."""

    def __init__(
        self, replicas: ReplicaGroup, dataset: str, sample: MicroBatch, run_size: local_sizing.RunSize
    ) -> None:
        assert replicas.team.local is not None
        self._replicas, self._cluster = replicas, replicas.team.local
        self._dataset, self._sample, self._run_size = dataset, sample, run_size
        self._wanted: int | None = None if self._cluster.fixed_size or replicas.team.only else 1
        self._activations = m.ExpectActivations(0, 0, 0)
        every = replicas.spec.sync_config.every
        self.sync_every = 1 if every == "auto" else every

    def gather(self) -> None:
        replicas = self._replicas
        self._wait_for_all()
        estimate = replicas.ask(m.MeasureMemory(self._dataset, self._sample), m.MemoryEstimate)
        first = next(iter(replicas.active.values()))
        sharing = sum(member.device == first.device for member in replicas.active.values())
        place = "this machine" if first.device == "cpu" else first.device
        local_sizing.check_fit(estimate.footprint, len(self._sample.rows), sharing, estimate.free_memory, place)
        self._activations = estimate.activations(len(self._sample.rows), sharing)
        self._send_settings()
        if self._wanted is not None:
            assert first.ready is not None
            gpus = (
                min(first.ready.gpus, self._run_size.slices_per_step) if self._cluster.device in (None, "cuda") else 1
            )
            self._wanted = self._best_for_cpu(estimate) if first.device == "cpu" else max(1, gpus)
            self._cluster.grow_to(self._wanted)
            self._wait_for_all()

    def describe(self) -> list[str]:
        workers, work = len(self._replicas.active), self._run_size
        devices = ", ".join(sorted({member.device for member in self._replicas.active.values()}))
        if advice := idle_workers_advice(workers, work.slices_per_step, work.batch_size, work.slice_size):
            self._replicas.notify(advice)
        return [f"Training on {count(workers, 'worker')} ({devices}; {count(self._threads(workers), 'thread')} each)."]

    def review(self) -> None:
        replicas = self._replicas
        replicas.start(replicas.team.granted()[: self._wanted])
        for standby in [standby for standby in replicas.standbys.values() if standby.device]:
            if standby.name in replicas.standbys:  # it may have been lost while another caught up
                replicas.activate(standby)
            if standby.name in replicas.active:
                replicas.notify(f"{standby.name} has joined.")
                self._send_settings()

    def _wait_for_all(self) -> None:
        replicas = self._replicas
        replicas.start(replicas.team.granted()[: self._wanted])
        replicas.settle_precision()
        while not all(standby.device for standby in replicas.standbys.values()):
            replicas.receive()
        for standby in list(replicas.standbys.values()):
            replicas.activate(standby)
        self._send_settings()

    def _send_settings(self) -> None:
        self._replicas.broadcast(m.UseThreads(self._threads(len(self._replicas.active))))
        self._replicas.broadcast(self._activations)

    def _threads(self, workers: int) -> int:
        sharing = len(self._cluster.workers()) if self._replicas.team.only else workers
        return self._cluster.threads or max(1, resources.cores() // sharing)

    def _best_for_cpu(self, estimate: m.MemoryEstimate) -> int:
        replicas, run_size, trial = self._replicas, self._run_size, m.MeasureSpeed(self._dataset, self._sample)
        cores = max(1, resources.cores() // (self._cluster.threads or 1))
        counts = local_sizing.process_counts(cores, run_size, estimate.footprint, estimate.free_memory)
        if len(counts) == 1 or run_size.steps * run_size.slices_per_step < 4 * sum(counts):
            return 1  # measuring would cost more than it could save
        replicas.ask(trial, m.Timing)  # the first pass plans the convolutions and faults memory in
        seconds = {}
        for processes in counts:
            replicas.broadcast(m.UseThreads(self._threads(processes)))
            seconds[processes] = replicas.ask(trial, m.Timing).seconds
        return local_sizing.fastest_count(seconds, run_size)


class ManyMachines:
    """The forecast picks the workers. Work that exchanges nothing, such as scoring, takes all on which it fits."""

    def __init__(
        self, replicas: ReplicaGroup, dataset: str, sample: MicroBatch, run_size: local_sizing.RunSize
    ) -> None:
        self._replicas, self._slice_size = replicas, len(sample.rows)
        self._selective = replicas.spec.optimizer is not None and replicas.team.only is None
        self._profiler = Profiler(replicas, dataset, sample, timed=self._selective)
        self._step_spec = StepSpec(
            run_size.batch_size, run_size.slice_size, replicas.spec.wire_bytes(replicas.spec.sync_config)
        )
        self._considered: set[object] = set()
        self._reviewed, self._reviews_for_change = 0.0, 0

    @property
    def sync_every(self) -> int:
        return self._step_spec.sync_every

    def gather(self) -> None:
        replicas = self._replicas
        if not (workers := replicas.team.granted()):
            raise NoWorkerLeft("The team has no workers. Run `oxteam join` on a machine, or lead without --no-work.")
        replicas.start(workers)
        replicas.settle_precision()
        while not all(map(self._profiler.is_done, replicas.standbys.values())):
            replicas.receive()
        profiles = {standby: self._profiler.profiles[standby] for standby in replicas.standbys.values()}
        if not any(profile.fits for profile in profiles.values()):
            estimates = [(profile.estimate, standby.name) for standby, profile in profiles.items() if profile.estimate]
            estimate, name = max(estimates, key=lambda estimate: estimate[0].free_memory)
            local_sizing.check_fit(
                estimate.footprint, self._slice_size, 1, estimate.free_memory, f"the roomiest, {name},"
            )
        self._scale()

    def measured(self, more_timings: int = 0) -> tuple[list[Candidate], StepSpec]:
        for _ in range(more_timings):
            self._profiler.measure_again()
        return self._profiler.candidates(), self._step_spec

    def describe(self) -> list[str]:
        active = ", ".join(f"{member.name} ({member.device})" for member in self._replicas.active.values())
        lines = [f"Training on {count(len(self._replicas.active), 'worker')}: {active}."]
        if self._selective:
            expected = cost_model.choose(*self.measured())
            averaging = f", averaging every {self.sync_every} steps" if self.sync_every > 1 else ""
            lines.append(f"Forecast: {expected.samples_per_second:,.1f} samples/s{averaging}.")
            self._suggest(expected)
        return lines

    def review(self) -> None:
        self._replicas.release_taken_workers()
        self._replicas.start(self._replicas.team.granted())
        self._profiler.remeasure_idle()
        newcomers = set(self._profiler.known()) - self._considered
        if newcomers or monotonic() - self._reviewed > _REVIEW_SECONDS:
            self._scale(at_once=bool(newcomers))

    def _scale(self, at_once: bool = True) -> None:
        replicas, profiles = self._replicas, self._profiler.profiles
        if self._selective:
            candidates = self._profiler.candidates()
            chosen = self._choose(candidates, at_once)
        else:
            chosen = {member.name: None for member in self._profiler.known() if profiles[member].fits}
        self._considered, self._reviewed = set(self._profiler.known()), monotonic()
        for name, reason in chosen.items():
            if reason is None and name in replicas.standbys:
                replicas.activate(replicas.standbys[name])
                if replicas.under_way and name in replicas.active:
                    replicas.notify(f"{name} has joined.")
        for name, reason in chosen.items():
            if reason is not None and name in replicas.active and len(replicas.active) > 1:
                replicas.deactivate(replicas.active[name])
                replicas.notify(f"{name} is left out: {reason}.")

    def _choose(self, candidates: list[Candidate], at_once: bool) -> dict[str, str | None]:
        """Names to act on, each with the reason to leave it out, or None to have it work."""
        if at_once:
            every = self._replicas.spec.sync_config.every
            every = cost_model.local_steps(candidates, self._step_spec) if every == "auto" else every
            self._step_spec = replace(self._step_spec, sync_every=every)
        best = cost_model.choose(candidates, self._step_spec)
        for member in set(self._profiler.known()) - self._considered:
            if reason := best.left_out.get(member.name):
                self._replicas.pool.tell_once(f"{member.name} is left out: {reason}.")
        if working := [candidate for candidate in candidates if candidate.name in self._replicas.active]:
            worth_it = cost_model.predict(working, self._step_spec).step_seconds > _WORTH_A_CHANGE * best.step_seconds
            self._reviews_for_change = self._reviews_for_change + 1 if worth_it else 0
            if self._reviews_for_change < _REVIEWS_TO_AGREE:
                return dict.fromkeys(best.shares) if at_once else {}
        self._reviews_for_change = 0
        return {**dict.fromkeys(best.shares), **best.left_out}

    def _suggest(self, expected: Forecast) -> None:
        spec = self._replicas.spec
        if not expected.link_bound or spec.sync_config.every != 1 or spec.sync_config.compress:
            return
        gains = [
            f"{remedy} would give {speed:,.1f}"
            for remedy, speed in slow_link_remedies(spec, *self.measured()).items()
            if speed > _WORTH_SUGGESTING * expected.samples_per_second
        ]
        if gains:
            self._replicas.notify(
                f"The link is the bottleneck: {', and '.join(gains)} samples/s, at some cost in exactness."
            )
