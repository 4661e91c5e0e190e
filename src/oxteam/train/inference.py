"""A model's outputs for a whole dataset, computed across a team or in this process."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Self

from torch import nn

from oxteam.report.progress import Progress
from oxteam.team.team import Team
from oxteam.train import protocol as m
from oxteam.train.core import data
from oxteam.train.core.batches import MicroBatch, cut, generators_kept
from oxteam.train.core.precision import FULL
from oxteam.train.core.spec import TrainSpec
from oxteam.train.driver.evaluation import QUEUED, joined_outputs, spread
from oxteam.train.driver.many_machines import ManyMachines
from oxteam.train.driver.replicas.group import ReplicaGroup
from oxteam.train.driver.scaling import start_scaling
from oxteam.train.planner.cost_model import Candidate
from oxteam.train.planner.local_sizing import RunSize
from oxteam.train.worker import devices
from oxteam.train.worker.replica import Replica

_INPUT = "input"
_ROUND_SECONDS, _ROUND_SECONDS_ON_A_NETWORK = 30, 600


class Inference:
    """Keeps `model` on a team's workers, to compute its outputs for some rows of `dataset` after others."""

    def __init__(
        self, model: nn.Module, dataset: Any, slice_size: int, team: Team, progress: Progress, precision: str = FULL
    ) -> None:
        self._spec, self._team = TrainSpec(model, {_INPUT: dataset}, precision=precision), team
        self._rows, self._slice_size, self._progress = len(dataset), slice_size, progress
        self._rounds: list[tuple[int, float]] = []  # the rows and the seconds of each

    def __enter__(self) -> Self:
        with ExitStack() as held:
            self._replicas = held.enter_context(ReplicaGroup(self._team, self._spec, self._progress.note))
            trial = cut(range(min(self._rows, self._slice_size)), self._slice_size)[0]
            run_size = RunSize(self._rows, self._slice_size, steps=1, gradient_bytes=0)
            self._scaling = start_scaling(self._replicas, _INPUT, trial, run_size)
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    @property
    def precision(self) -> str:
        return self._spec.precision

    @property
    def workers(self) -> int:
        return len(self._replicas.active)

    @property
    def rows_per_second(self) -> float:
        """Of late; 0 before any."""
        if self._is_networked and len(self._rounds) == 1:  # the first round went at the pace of the slowest machine
            return sum(member.speed for member in self._replicas.active.values())
        recent = self._rounds[1:] if self._is_networked else self._rounds[-2:]
        return sum(rows for rows, _ in recent) / (sum(seconds for _, seconds in recent) or 1)

    @property
    def _is_networked(self) -> bool:
        return not self._replicas.pool.is_local

    def candidates(self) -> list[Candidate]:
        """The workers of a team of machines, with their speeds at this work and their links. None on one machine."""
        measured = self._scaling.measured()[0] if isinstance(self._scaling, ManyMachines) else []
        return [candidate for candidate in measured if candidate.seconds_per_sample < math.inf]

    def outputs(self, rows: Sequence[int], title: str, seconds: float = math.inf, at_least: int = 1) -> Any:
        """For `rows`; or for as many of the first as take `seconds`, but `at_least` that many."""
        micro_batches = [replace(each, index=each.index * self._slice_size) for each in cut(rows, self._slice_size)]
        results = self._in_rounds(micro_batches, monotonic() + seconds, math.ceil(at_least / self._slice_size))
        return joined_outputs(list(self._progress.track(title, results, len(rows), lambda result: result.samples)))[0]

    def _in_rounds(self, micro_batches: list[MicroBatch], until: float, fewest: int) -> Iterator[m.MicroBatchResult]:
        """Between rounds, new workers join and the clock is read."""
        done = 0
        while done < len(micro_batches):
            self._scaling.review(by_sample=False)
            started, workers = monotonic(), self.workers
            a_second = self.rows_per_second / self._slice_size
            if done >= max(1, fewest) and (until - started) * a_second < workers:
                return
            longest = _ROUND_SECONDS_ON_A_NETWORK if self._is_networked else _ROUND_SECONDS
            affordable = int(a_second * min(longest, 0.7 * (until - started)))
            taken = micro_batches[done : done + max(workers, affordable, fewest - done)]
            rows = 0
            for result in self._round(taken, until, max(1, fewest) * self._slice_size):
                rows += result.samples
                yield result
            self._rounds.append((rows, monotonic() - started))
            if rows < sum(len(each.rows) for each in taken):
                return
            done += len(taken)

    def _round(self, micro_batches: list[MicroBatch], until: float, least_rows: int) -> Iterator[m.MicroBatchResult]:
        """Unequal machines wait for each other at a round's end. So theirs are long, and others can join during one."""

        def is_too_late(micro_batch: MicroBatch) -> bool:
            return self._is_networked and micro_batch.index >= least_rows and monotonic() > until

        for name, result in spread(self._replicas, _INPUT, micro_batches, True, self._is_networked, is_too_late):
            if self._is_networked:
                if result.samples == self._slice_size or not self._replicas.active[name].speed:
                    self._replicas.active[name].throughput.record(result.samples, result.seconds, 0.0)
                self._scaling.review(by_sample=False)
            yield result


def infer(model: nn.Module, dataset: Any, slice_size: int, team: Team, progress: Progress, title: str) -> Any:
    """`model`'s output for every row of `dataset`, computed across `team`."""
    with Inference(model, dataset, slice_size, team, progress) as inference:
        return inference.outputs(range(len(dataset)), title)


def infer_here(
    model: nn.Module, dataset: Any, slice_size: int, device: str | None, progress: Progress, title: str
) -> Any:
    """The same in this process, for work that would be over before workers had started."""
    micro_batches = cut(range(len(dataset)), slice_size)
    spec = TrainSpec(model, {_INPUT: dataset})
    replica = Replica(spec, devices.choose(device, 0, needs_float64=False), partial(data.load_from, spec))

    def results() -> Iterator[m.MicroBatchResult]:
        for micro_batch in micro_batches:
            data.prefetch(
                dataset,
                [row for ahead in micro_batches[micro_batch.index : micro_batch.index + QUEUED] for row in ahead.rows],
            )
            yield replica.infer(_INPUT, micro_batch, keep_outputs=True)

    with generators_kept():
        return joined_outputs(list(progress.track(title, results(), len(micro_batches))))[0]
