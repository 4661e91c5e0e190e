"""Timing the whole team on one training, which shows the cost of the all-reduce and of waiting for stragglers."""

from itertools import pairwise
from time import perf_counter
from typing import Any

from oxteam.bench import workloads
from oxteam.bench.config import Size, Subject, name_of
from oxteam.bench.timing import percentiles
from oxteam.graphs.dataset import collate_one
from oxteam.team.team import Team
from oxteam.train.fit import fit

_SLICES_A_WORKER = 3  # so that unequal machines can take unequal shares
_UNTIMED_STEPS, _TIMED_STEPS = 2, 3


def measure(team: Team, name: Subject, size: Size) -> dict[str, Any]:
    """Each micro-batch is the size of the step that single devices were timed on."""
    work, slices, ends = workloads.make(name, size), _SLICES_A_WORKER * len(team.workers), []
    result = fit(
        work.model,
        [work.sample] * slices * (_UNTIMED_STEPS + _TIMED_STEPS),
        step=work.step,
        collate_fn=collate_one,
        optimizer=work.optimizer(),
        batch_size=slices,
        slice_size=1,
        callbacks=[lambda run: ends.append(perf_counter())],
        team=team,
        progress=False,
    )
    seconds = percentiles([end - start for start, end in pairwise(ends[_UNTIMED_STEPS - 1 :])])
    return {
        "name": name_of(name),
        "framework": "torch",
        "step_seconds": seconds,
        "samples_per_second": slices * workloads.samples(name, size) / seconds["median"],
        "shares": {worker: done / sum(result.samples.values()) for worker, done in result.samples.items() if done},
    }
