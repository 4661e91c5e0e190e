"""Who works on a job: decided before it starts, and again between its steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic

from oxteam.errors import NoWorkerLeft, UserError, count
from oxteam.team.cluster.client import LocalCluster
from oxteam.team.system import resources
from oxteam.team.team import Team
from oxteam.train import protocol as m
from oxteam.train.core.batches import Slice
from oxteam.train.driver.profiling import Audition
from oxteam.train.driver.replica_group import Crew
from oxteam.train.planner import cost_model, local_sizing
from oxteam.train.planner.cost_model import Candidate, Demand, Forecast
from oxteam.train.planner.load_balance import idle_workers_advice
from oxteam.train.planner.what_if import slow_link_remedies

_REVIEW_SECONDS = 0.5
_WORTH_A_CHANGE = 1.05  # catching up costs time, and measurements wander
_REVIEWS_TO_AGREE = 3
_WORTH_SUGGESTING = 1.1


@contextmanager
def team_or_this_machine(team: Team | None) -> Iterator[Team]:
    if team is None:
        with Team.local() as own:
            yield own
    elif isinstance(team, Team):
        yield team
    else:
        raise UserError(f"team must be an oxteam.Team, such as Team.local(2), not {team!r}.")


def staffing_for(
    crew: Crew, dataset: str, sample: Slice, workload: local_sizing.Workload
) -> "OneMachine | ManyMachines":
    """Gathers the crew's first members."""
    staffing = (OneMachine if crew.gang.is_local else ManyMachines)(crew, dataset, sample, workload)
    staffing.gather()
    crew.begin()
    return staffing


class OneMachine:
    """Workers that the user counted out all take part. Otherwise, as many as are measured to pay."""

    def __init__(self, crew: Crew, dataset: str, sample: Slice, workload: local_sizing.Workload) -> None:
        assert isinstance(crew.team._cluster, LocalCluster)
        self._crew, self._cluster = crew, crew.team._cluster
        self._dataset, self._sample, self._workload = dataset, sample, workload
        self._wanted: int | None = None if self._cluster.counted_out or crew.team._only else 1
        self._activations = 0
        every = crew.job.syncing.every
        self.sync_every = 1 if every == "auto" else every

    def gather(self) -> None:
        crew = self._crew
        self._wait_for_all()
        weighed = crew.ask(m.Weigh(self._dataset, self._sample), m.Weighed)
        first = next(iter(crew.members.values()))
        sharing = sum(member.device == first.device for member in crew.members.values())
        place = "this machine" if first.device == "cpu" else first.device
        local_sizing.check_fit(weighed.footprint, len(self._sample.rows), sharing, weighed.free_memory, place)
        self._activations = weighed.footprint.per_sample * len(self._sample.rows)
        self._brief()
        if self._wanted is not None:
            gpus = min(first.gpus, self._workload.slices_per_step) if self._cluster.device in (None, "cuda") else 1
            self._wanted = self._best_for_cpu(weighed) if first.device == "cpu" else max(1, gpus)
            self._cluster.grow_to(self._wanted)
            self._wait_for_all()

    def describe(self) -> list[str]:
        workers, work = len(self._crew.members), self._workload
        devices = ", ".join(sorted({member.device for member in self._crew.members.values()}))
        if advice := idle_workers_advice(workers, work.slices_per_step, work.batch_size, work.slice_size):
            self._crew.notify(advice)
        return [f"Training on {count(workers, 'worker')} ({devices}; {count(self._threads(workers), 'thread')} each)."]

    def review(self) -> None:
        crew = self._crew
        crew.hire(crew.roll()[: self._wanted])
        for recruit in [recruit for recruit in crew.recruits.values() if recruit.device]:
            if recruit.name in crew.recruits:  # it may have been lost while another caught up
                crew.admit(recruit)
            if recruit.name in crew.members:
                crew.notify(f"{recruit.name} has joined.")
                self._brief()

    def _wait_for_all(self) -> None:
        crew = self._crew
        crew.hire(crew.roll()[: self._wanted])
        while not all(recruit.device for recruit in crew.recruits.values()):
            crew.receive()
        for recruit in list(crew.recruits.values()):
            crew.admit(recruit)
        self._brief()

    def _brief(self) -> None:
        self._crew.broadcast(m.UseThreads(self._threads(len(self._crew.members))))
        self._crew.broadcast(m.ExpectActivations(self._activations))

    def _threads(self, workers: int) -> int:
        sharing = len(self._cluster.workers()) if self._crew.team._only else workers
        return self._cluster.threads or max(1, resources.cores() // sharing)

    def _best_for_cpu(self, weighed: m.Weighed) -> int:
        crew, workload, trial = self._crew, self._workload, m.Time(self._dataset, self._sample)
        cores = max(1, resources.cores() // (self._cluster.threads or 1))
        counts = local_sizing.process_counts(cores, workload, weighed.footprint, weighed.free_memory)
        if len(counts) == 1 or workload.steps * workload.slices_per_step < 4 * sum(counts):
            return 1  # measuring would cost more than it could save
        crew.ask(trial, m.Timed)  # the first pass plans the convolutions and faults memory in
        seconds = {}
        for processes in counts:
            crew.broadcast(m.UseThreads(self._threads(processes)))
            seconds[processes] = crew.ask(trial, m.Timed).seconds
        return local_sizing.fastest_count(seconds, workload)


class ManyMachines:
    """The forecast picks the workers. Work that exchanges nothing, such as scoring, takes all on which it fits."""

    def __init__(self, crew: Crew, dataset: str, sample: Slice, workload: local_sizing.Workload) -> None:
        self._crew, self._slice_size = crew, len(sample.rows)
        self._choosy = crew.job.optimizer is not None and crew.team._only is None
        self._audition = Audition(crew, dataset, sample, timed=self._choosy)
        self._demand = Demand(workload.batch_size, workload.slice_size, crew.job.wire_bytes(crew.job.syncing))
        self._weighed_up: set[object] = set()
        self._reviewed, self._doubts = 0.0, 0

    @property
    def sync_every(self) -> int:
        return self._demand.sync_every

    def gather(self) -> None:
        crew = self._crew
        if not (roll := crew.roll()):
            raise NoWorkerLeft("The team has no workers. Run `oxteam join` on a machine, or lead without --no-work.")
        crew.hire(roll)
        while not all(map(self._audition.is_over, crew.recruits.values())):
            crew.receive()
        cards = {recruit: self._audition.cards[recruit] for recruit in crew.recruits.values()}
        if not any(card.fits for card in cards.values()):
            weighings = [(card.weighed, recruit.name) for recruit, card in cards.items() if card.weighed]
            weighed, name = max(weighings, key=lambda weighing: weighing[0].free_memory)
            local_sizing.check_fit(
                weighed.footprint, self._slice_size, 1, weighed.free_memory, f"the roomiest, {name},"
            )
        self._staff()

    def measured(self, more_timings: int = 0) -> tuple[list[Candidate], Demand]:
        for _ in range(more_timings):
            self._audition.time_again()
        return self._audition.candidates(), self._demand

    def describe(self) -> list[str]:
        members = ", ".join(f"{member.name} ({member.device})" for member in self._crew.members.values())
        lines = [f"Training on {count(len(self._crew.members), 'worker')}: {members}."]
        if self._choosy:
            expected = cost_model.choose(*self.measured())
            averaging = f", averaging every {self.sync_every} steps" if self.sync_every > 1 else ""
            lines.append(f"Forecast: {expected.samples_per_second:,.1f} samples/s{averaging}.")
            self._suggest(expected)
        return lines

    def review(self) -> None:
        self._crew.give_back()
        self._crew.hire(self._crew.roll())
        self._audition.retime_the_idle()
        newcomers = set(self._audition.known()) - self._weighed_up
        if newcomers or monotonic() - self._reviewed > _REVIEW_SECONDS:
            self._staff(at_once=bool(newcomers))

    def _staff(self, at_once: bool = True) -> None:
        crew, cards = self._crew, self._audition.cards
        if self._choosy:
            candidates = self._audition.candidates()
            chosen = self._choose(candidates, at_once)
        else:
            chosen = {member.name: None for member in self._audition.known() if cards[member].fits}
        self._weighed_up, self._reviewed = set(self._audition.known()), monotonic()
        for name, reason in chosen.items():
            if reason is None and name in crew.recruits:
                crew.admit(crew.recruits[name])
                if crew.under_way and name in crew.members:
                    crew.notify(f"{name} has joined.")
        for name, reason in chosen.items():
            if reason is not None and name in crew.members and len(crew.members) > 1:
                crew.bench(crew.members[name])
                crew.notify(f"{name} is left out: {reason}.")

    def _choose(self, candidates: list[Candidate], at_once: bool) -> dict[str, str | None]:
        """Names to act on, each with the reason to leave it out, or None to have it work."""
        if at_once:
            every = self._crew.job.syncing.every
            every = cost_model.local_steps(candidates, self._demand) if every == "auto" else every
            self._demand = replace(self._demand, sync_every=every)
        best = cost_model.choose(candidates, self._demand)
        for member in set(self._audition.known()) - self._weighed_up:
            if reason := best.left_out.get(member.name):
                self._crew.gang.tell_once(f"{member.name} is left out: {reason}.")
        if working := [candidate for candidate in candidates if candidate.name in self._crew.members]:
            worth_it = cost_model.predict(working, self._demand).step_seconds > _WORTH_A_CHANGE * best.step_seconds
            self._doubts = self._doubts + 1 if worth_it else 0
            if self._doubts < _REVIEWS_TO_AGREE:
                return dict.fromkeys(best.shares) if at_once else {}
        self._doubts = 0
        return {**dict.fromkeys(best.shares), **best.left_out}

    def _suggest(self, expected: Forecast) -> None:
        job = self._crew.job
        if not expected.link_bound or job.syncing.every != 1 or job.syncing.compress:
            return
        gains = [
            f"{remedy} would give {speed:,.1f}"
            for remedy, speed in slow_link_remedies(job, *self.measured()).items()
            if speed > _WORTH_SUGGESTING * expected.samples_per_second
        ]
        if gains:
            self._crew.notify(
                f"The link is the bottleneck: {', and '.join(gains)} samples/s, at some cost in exactness."
            )
