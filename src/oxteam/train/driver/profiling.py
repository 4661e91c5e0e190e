"""Measuring a team's workers on the job itself: memory, speed and links."""

import math
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from oxteam.train import protocol as m
from oxteam.train.core.batches import Slice
from oxteam.train.driver.replica_group import Crew, Member
from oxteam.train.planner.cost_model import Candidate

_RETIME_SECONDS = 120  # a worker that sits out may have been slow only for a while
_PROBES = 2  # a machine's link is the best that it shows with this many others, lest a slow one be blamed on it


@dataclass
class Card:
    """What is known of one trainer."""

    weighed: m.Weighed | None = None
    fits: bool = True
    warm: bool = False
    timed_at: float | None = None
    loopback: float | None = None


class Audition:
    """Recruits are weighed and timed in the background. Links are measured between steps, on a quiet network."""

    def __init__(self, crew: Crew, dataset: str, sample: Slice, timed: bool) -> None:
        self._crew, self._dataset, self._sample, self._timed = crew, dataset, sample, timed
        self.cards: WeakKeyDictionary[Member, Card] = WeakKeyDictionary()
        self._links: dict[str, float] = {}
        self._probed: dict[str, set[str]] = {}
        crew.on_recruit = self._hear

    def is_over(self, recruit: Member) -> bool:
        card = self.cards.get(recruit, Card())
        return card.weighed is not None and (card.timed_at is not None or not self._timed or not card.fits)

    def known(self) -> list[Member]:
        return [*self._crew.members.values(), *filter(self.is_over, self._crew.recruits.values())]

    def retime_the_idle(self) -> None:
        for recruit in self._crew.recruits.values():
            card = self.cards.get(recruit, Card())
            if card.timed_at is not None and monotonic() - card.timed_at > _RETIME_SECONDS:
                card.timed_at = monotonic()
                recruit.send(m.Time(self._dataset, self._sample))

    def time_again(self) -> None:
        """Wait for one more timing of everyone. Speeds are the median of the last three."""
        waiting = {member for member in self.known() if self.cards[member].fits}
        for member in waiting:
            member.send(m.Time(self._dataset, self._sample))
        while waiting.intersection(self.known()):
            sender, message = self._crew.receive()
            if isinstance(message, m.Timed):
                waiting.discard(sender)
                if sender.name in self._crew.members:
                    self._hear(sender, message)

    def candidates(self) -> list[Candidate]:
        while (unmeasured := self._next_to_measure()) is not None:
            self._measure(*unmeasured)
        return [
            Candidate(
                member.name,
                member.helper.worker.machine,
                member.pace.seconds_per_sample or math.inf,
                member.pace.overhead,
                self._links.get(member.helper.worker.machine, math.inf),
                self.cards[member].loopback or math.inf,
                member.device == "cpu",
                self.cards[member].fits,
            )
            for member in self.known()
        ]

    def _hear(self, recruit: Member, message: Any) -> None:
        card, samples = self.cards.setdefault(recruit, Card()), len(self._sample.rows)
        match message:
            case m.Ready():
                recruit.send(m.UseThreads(recruit.helper.worker.threads or recruit.helper.worker.cores))
                recruit.send(m.Weigh(self._dataset, self._sample))
            case m.Weighed(footprint, free_memory):
                card.weighed, card.fits = message, footprint.of_slice(samples) <= free_memory
                recruit.send(m.ExpectActivations(footprint.per_sample * samples))
                if card.fits and self._timed:
                    recruit.send(m.Time(self._dataset, self._sample))
            case m.Timed() if not card.warm:  # the first pass plans the convolutions and fetches the images
                card.warm = True
                recruit.send(m.Time(self._dataset, self._sample))
            case m.Timed(seconds, update_seconds):
                recruit.pace.record(self._sample.cost, seconds, update_seconds)
                card.timed_at = monotonic()

    def _next_to_measure(self) -> tuple[Member, Member] | None:
        able = sorted((k for k in self.known() if self.cards[k].fits), key=lambda k: k.pace.seconds_per_sample or 0)
        if len(able) < 2:
            return None
        for one in able:
            if self.cards[one].loopback is None:
                return one, one
            probed = self._probed.setdefault(machine := one.helper.worker.machine, set())
            others = (other for other in able if other.helper.worker.machine not in {machine, *probed})
            if len(probed) < _PROBES and (other := next(others, None)):
                return one, other
        return None

    def _measure(self, one: Member, other: Member) -> None:
        speeds = []
        for sender, receiver in {(one, other), (other, one)}:
            sender.send(m.MeasureLink(receiver.helper.address))
            if (answer := self._crew.answer_of(sender, m.LinkSpeed)) is None:
                return
            speeds.append(answer.bytes_per_second)
        if one is other:
            self.cards[one].loopback = speeds[0] or math.inf
            return
        machines = one.helper.worker.machine, other.helper.worker.machine
        for machine, partner in (machines, machines[::-1]):
            self._links[machine] = max(self._links.get(machine, 0.0), min(speeds))
            self._probed.setdefault(machine, set()).add(partner)
