"""A whole team at one training, which shows what exchanging gradients and waiting for each other cost."""

from itertools import pairwise
from time import perf_counter
from typing import Any

from oxteam.bench import workloads
from oxteam.bench.config import Size
from oxteam.bench.timing import spread
from oxteam.graphs.dataset import only
from oxteam.team.team import Team
from oxteam.train.fit import fit

_SLICES_A_WORKER = 3  # so that unequal machines can take unequal shares
_UNTIMED_STEPS, _TIMED_STEPS = 2, 3


def measure(team: Team, name: str, size: Size) -> dict[str, Any]:
    """A slice is what one device's step was."""
    work, slices, ends = workloads.make(name, size), _SLICES_A_WORKER * len(team.workers), []
    result = fit(
        work.model,
        [work.sample] * slices * (_UNTIMED_STEPS + _TIMED_STEPS),
        step=work.step,
        collate_fn=only,
        optimizer=work.optimizer(),
        batch_size=slices,
        slice_size=1,
        callbacks=[lambda run: ends.append(perf_counter())],
        team=team,
        progress=False,
    )
    seconds = spread([end - start for start, end in pairwise(ends[_UNTIMED_STEPS - 1 :])])
    return {
        "name": name,
        "framework": "torch",
        "step_seconds": seconds,
        "samples_per_second": slices * workloads.samples(name, size) / seconds["median"],
        "shares": {worker: done / sum(result.samples.values()) for worker, done in result.samples.items() if done},
    }
