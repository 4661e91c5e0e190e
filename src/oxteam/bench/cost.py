"""What an epoch takes in time, money and energy. Pure functions of numbers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from oxteam.bench.config import unit_of
from oxteam.errors import UserError, some

ESTIMATE = "estimate"


@dataclass(frozen=True)
class PerMachine:
    """Numbers that the user gave, as X for each machine or NAME=X for one."""

    flag: str
    numbers: Mapping[str, float]  # under "" for each machine

    @classmethod
    def parse(cls, flag: str, words: Sequence[str]) -> Self:
        numbers = {}
        for name, _, text in (word.rpartition("=") for word in words):
            try:
                numbers[name] = float(text)
            except ValueError:
                numbers[name] = math.nan
            if not 0 <= numbers[name] < math.inf:
                raise UserError(f"{flag} takes a number of 0 or more, such as 0.25 or MACHINE=0.25, not {text!r}.")
        return cls(flag, numbers)

    def check(self, machines: Collection[str]) -> None:
        if unknown := [name for name in self.numbers if name and name not in machines]:
            raise UserError(f"{self.flag} names {some(unknown)}, but the machines are {some(sorted(machines), 20)}.")

    def total(self, machines: Collection[str]) -> float | None:
        """None unless each has a number."""
        each = [self.numbers.get(machine, self.numbers.get("", math.nan)) for machine in set(machines)]
        return None if math.isnan(sum(each)) else sum(each)


@dataclass(frozen=True)
class EpochPricing:
    epoch: Mapping[str, int]  # samples, by unit
    prices: PerMachine  # of an hour
    watts: PerMachine

    def of_epoch(
        self, workload: Mapping[str, Any], machines: Collection[str], power: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """Measured `power` comes before the user's watts."""
        seconds = self.epoch[unit_of(workload["name"])] / workload["samples_per_second"]
        price, watts = self.prices.total(machines), power["watts"] if power else self.watts.total(machines)
        return {
            "seconds": seconds,
            "price": None if price is None else price * seconds / 3600,
            "joules": None if watts is None else watts * seconds,
            "energy_source": None if watts is None else power["source"] if power else ESTIMATE,
        }

    def of_team(
        self, workload: Mapping[str, Any], devices: Sequence[Mapping[str, Any]], machines: Mapping[str, str]
    ) -> dict[str, Any]:
        """Only workers that took part are priced. Each one's power was measured alone, so the sum is an estimate."""
        powers = {
            device["worker"]: own["power"]["watts"]
            for device in devices
            for own in device["workloads"]
            if (own["name"], own["framework"]) == (workload["name"], workload["framework"]) and own["power"]
        }
        workers, power = workload["shares"], None
        if all(worker in powers for worker in workers):
            power = {"watts": sum(powers[worker] for worker in workers), "source": ESTIMATE}
        return self.of_epoch(workload, [machines.get(worker, worker) for worker in workers], power)
