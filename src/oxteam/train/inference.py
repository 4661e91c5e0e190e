"""A model's outputs for a whole dataset, computed across a team or in this process."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from oxteam.report.progress import Progress
from oxteam.team.team import Team
from oxteam.train import protocol as m
from oxteam.train.core import data
from oxteam.train.core.batches import cut, generators_kept
from oxteam.train.core.spec import TrainSpec
from oxteam.train.driver.evaluation import QUEUED, joined_outputs, spread
from oxteam.train.driver.replica_group import ReplicaGroup
from oxteam.train.driver.scaling import start_scaling
from oxteam.train.planner.local_sizing import RunSize
from oxteam.train.worker import devices
from oxteam.train.worker.replica import Replica

_INPUT = "input"


def infer(model: nn.Module, dataset: Any, slice_size: int, team: Team, progress: Progress, title: str) -> Any:
    """`model`'s output for every row of `dataset`, computed across `team`."""
    micro_batches = cut(range(len(dataset)), slice_size)
    with ReplicaGroup(team, TrainSpec(model, {_INPUT: dataset}), progress.note) as replicas:
        start_scaling(replicas, _INPUT, micro_batches[0], RunSize(len(dataset), slice_size, steps=1, gradient_bytes=0))
        results = (result for _, result in spread(replicas, _INPUT, micro_batches, keep_outputs=True))
        return joined_outputs(list(progress.track(title, results, len(micro_batches))))[0]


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
