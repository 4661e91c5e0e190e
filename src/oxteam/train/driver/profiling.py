"""Measuring a team's workers on the run itself: memory, speed and links."""

import math
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from oxteam.team.executors.runtime import LinkSpeed
from oxteam.team.net.routing import Route
from oxteam.train import protocol as m
from oxteam.train.core.batches import MicroBatch
from oxteam.train.driver.replicas.group import Disconnected, ReplicaGroup
from oxteam.train.driver.replicas.handle import ReplicaHandle
from oxteam.train.planner.cost_model import Candidate

_REMEASURE_SECONDS = 120  # a worker that sits out may have been slow only for a while
_FIRST_TIMINGS = 3  # follow each other at once, as one alone may have been disturbed
_PROBES = 2  # a machine's link is the best that it shows with this many others, lest a slow one be blamed on it


@dataclass
class WorkerProfile:
    """What is known of one trainer."""

    estimate: m.MemoryEstimate | None = None
    fits: bool = True
    warm: bool = False
    timed_at: float | None = None
    timings: int = 0
    is_being_timed: bool = False
    loopback: float | None = None


class Profiler:
    """Standbys' memory and speed are measured in the background, and links between steps, on a quiet network."""

    def __init__(self, replicas: ReplicaGroup, dataset: str, sample: MicroBatch, timed: bool) -> None:
        self._replicas, self._dataset, self._sample, self._timed = replicas, dataset, sample, timed
        self.profiles: WeakKeyDictionary[ReplicaHandle, WorkerProfile] = WeakKeyDictionary()
        self._links: dict[str, float] = {}
        self._probed: dict[str, set[str]] = {}
        self._closed: set[str] = set()  # machines that others cannot dial
        replicas.on_standby, replicas.can_work = self._on_message, self.can_work

    def is_done(self, standby: ReplicaHandle) -> bool:
        profile = self.profiles.get(standby, WorkerProfile())
        return profile.estimate is not None and (profile.timed_at is not None or not self._timed or not profile.fits)

    def can_work(self, standby: ReplicaHandle) -> bool:
        return self.is_done(standby) and self.profiles[standby].fits

    def estimate(self, standby: ReplicaHandle) -> m.MemoryEstimate | None:
        return self.profiles[standby].estimate

    def known(self) -> list[ReplicaHandle]:
        return [*self._replicas.active.values(), *filter(self.is_done, self._replicas.standbys.values())]

    def remeasure_idle(self) -> None:
        for standby in self._replicas.standbys.values():
            profile = self.profiles.get(standby, WorkerProfile())
            if profile.timed_at is None or not standby.sat_out or standby.name in self._replicas.catching_up:
                continue
            pause = _REMEASURE_SECONDS if profile.is_being_timed or profile.timings >= _FIRST_TIMINGS else 0
            if monotonic() - profile.timed_at >= pause:
                profile.timed_at, profile.is_being_timed = monotonic(), True
                standby.send(m.MeasureSpeed(self._dataset, self._sample))

    def measure_again(self) -> None:
        """Wait for one more timing of everyone. Speeds are the median of the last three."""
        waiting = {member for member in self.known() if self.profiles[member].fits}
        for member in waiting:
            member.send(m.MeasureSpeed(self._dataset, self._sample))
        while waiting.intersection(self.known()):
            sender, message = self._replicas.receive()
            if isinstance(message, m.Timing):
                waiting.discard(sender)
                if sender.name in self._replicas.active:
                    self._on_message(sender, message)

    def candidates(self) -> list[Candidate]:
        while (unmeasured := self._next_to_measure()) is not None:
            self._measure(*unmeasured)
        return [
            Candidate(
                member.name,
                member.machine,
                member.throughput.seconds_per_sample or math.inf,
                member.throughput.overhead,
                self._links.get(member.machine, math.inf),
                self.profiles[member].loopback or math.inf,
                member.device == "cpu",
                self.profiles[member].fits,
                member.machine in self._closed,
                self._replicas.team.leads(member.executor.worker),
            )
            for member in self.known()
        ]

    def _on_message(self, standby: ReplicaHandle, message: Any) -> None:
        profile, samples = self.profiles.setdefault(standby, WorkerProfile()), len(self._sample.rows)
        match message:
            case m.Ready():
                standby.send(m.UseThreads(standby.executor.worker.threads or standby.executor.worker.cores))
                standby.send(m.MeasureMemory(self._dataset, self._sample))
            case m.MemoryEstimate(footprint, free_memory):
                profile.estimate, profile.fits = message, footprint.of_slice(samples) <= free_memory
                standby.send(message.activations(samples))
                if profile.fits and self._timed:
                    standby.send(m.MeasureSpeed(self._dataset, self._sample))
            case m.Timing() if not profile.warm:  # the first pass plans the convolutions and fetches the images
                profile.warm = True
                standby.send(m.MeasureSpeed(self._dataset, self._sample))
            case m.Timing(seconds, update_seconds):
                standby.throughput.record(self._sample.cost, seconds, update_seconds)
                profile.timed_at, profile.timings, profile.is_being_timed = monotonic(), profile.timings + 1, False

    def _next_to_measure(self) -> tuple[ReplicaHandle, ReplicaHandle] | None:
        replicas = self._replicas
        able = sorted((each for each in self.known() if self.profiles[each].fits), key=lambda each: -each.speed)
        if len(able) < 2:
            return None
        if unmeasured := [one for one in able if self.profiles[one].loopback is None]:
            return unmeasured[0], unmeasured[0]
        # Under way, a probe holds up the team, and the links of its members are known.
        enough = 1 if replicas.under_way else _PROBES
        apart = replicas.cut_off((each.machine, each.speed) for each in able)
        for one in (each for each in able if len(self._probed.get(each.machine, ())) < enough):
            done = {one.machine, *self._probed.get(one.machine, ()), *apart}
            others = [each for each in able if each.machine not in done and replicas.reachability.connects(one, each)]
            if others and one.machine not in apart:
                return one, max(others, key=lambda each: replicas.under_way and self._links.get(each.machine, 0))
        return None

    def _measure(self, one: ReplicaHandle, other: ReplicaHandle) -> None:
        replicas, speeds = self._replicas, []
        for sender, receiver in dict.fromkeys([(one, other), (other, one)]):
            sender.send(m.MeasureLink(receiver.executor.address))
            if (answer := replicas.answer_of(sender, LinkSpeed, samples_due=1)) is None:
                return
            if not answer.bytes_per_second and one is not other:
                replicas.reachability.report(sender, receiver, had_connected=False)
                replicas.answer_of(receiver, Disconnected)
                return
            if answer.route != Route.direct and one is not other:
                self._closed.add(receiver.machine)
            speeds.append(answer.bytes_per_second)
        if one is other:
            self.profiles[one].loopback = speeds[0] or math.inf
            return
        for machine, partner in ((one.machine, other.machine), (other.machine, one.machine)):
            self._links[machine] = max(self._links.get(machine, 0.0), min(speeds))
            self._probed.setdefault(machine, set()).add(partner)
