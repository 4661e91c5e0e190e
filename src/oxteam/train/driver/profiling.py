"""Measuring a team's workers on the run itself: memory, speed and links."""

import math
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from oxteam.train import protocol as m
from oxteam.train.core.batches import MicroBatch
from oxteam.train.driver.replica_group import ReplicaGroup, ReplicaHandle
from oxteam.train.planner.cost_model import Candidate

_REMEASURE_SECONDS = 120  # a worker that sits out may have been slow only for a while
_PROBES = 2  # a machine's link is the best that it shows with this many others, lest a slow one be blamed on it


@dataclass
class WorkerProfile:
    """What is known of one trainer."""

    estimate: m.MemoryEstimate | None = None
    fits: bool = True
    warm: bool = False
    timed_at: float | None = None
    loopback: float | None = None


class Profiler:
    """Standbys' memory and speed are measured in the background, and links between steps, on a quiet network."""

    def __init__(self, replicas: ReplicaGroup, dataset: str, sample: MicroBatch, timed: bool) -> None:
        self._replicas, self._dataset, self._sample, self._timed = replicas, dataset, sample, timed
        self.profiles: WeakKeyDictionary[ReplicaHandle, WorkerProfile] = WeakKeyDictionary()
        self._links: dict[str, float] = {}
        self._probed: dict[str, set[str]] = {}
        replicas.on_standby = self._on_message

    def is_done(self, standby: ReplicaHandle) -> bool:
        profile = self.profiles.get(standby, WorkerProfile())
        return profile.estimate is not None and (profile.timed_at is not None or not self._timed or not profile.fits)

    def known(self) -> list[ReplicaHandle]:
        return [*self._replicas.active.values(), *filter(self.is_done, self._replicas.standbys.values())]

    def remeasure_idle(self) -> None:
        for standby in self._replicas.standbys.values():
            profile = self.profiles.get(standby, WorkerProfile())
            if profile.timed_at is not None and monotonic() - profile.timed_at > _REMEASURE_SECONDS:
                profile.timed_at = monotonic()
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
                member.executor.worker.machine,
                member.throughput.seconds_per_sample or math.inf,
                member.throughput.overhead,
                self._links.get(member.executor.worker.machine, math.inf),
                self.profiles[member].loopback or math.inf,
                member.device == "cpu",
                self.profiles[member].fits,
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
                profile.timed_at = monotonic()

    def _next_to_measure(self) -> tuple[ReplicaHandle, ReplicaHandle] | None:
        able = sorted(
            (k for k in self.known() if self.profiles[k].fits), key=lambda k: k.throughput.seconds_per_sample or 0
        )
        if len(able) < 2:
            return None
        for one in able:
            if self.profiles[one].loopback is None:
                return one, one
            probed = self._probed.setdefault(machine := one.executor.worker.machine, set())
            others = (other for other in able if other.executor.worker.machine not in {machine, *probed})
            if len(probed) < _PROBES and (other := next(others, None)):
                return one, other
        return None

    def _measure(self, one: ReplicaHandle, other: ReplicaHandle) -> None:
        speeds = []
        for sender, receiver in {(one, other), (other, one)}:
            sender.send(m.MeasureLink(receiver.executor.address))
            if (answer := self._replicas.answer_of(sender, m.LinkSpeed)) is None:
                return
            speeds.append(answer.bytes_per_second)
        if one is other:
            self.profiles[one].loopback = speeds[0] or math.inf
            return
        machines = one.executor.worker.machine, other.executor.worker.machine
        for machine, partner in (machines, machines[::-1]):
            self._links[machine] = max(self._links.get(machine, 0.0), min(speeds))
            self._probed.setdefault(machine, set()).add(partner)
