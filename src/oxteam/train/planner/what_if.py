"""What a team would do with a run, and what would make it faster."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oxteam.train.planner import cost_model
from oxteam.train.planner.compression import Compressions
from oxteam.train.planner.cost_model import Candidate, StepSpec


def slow_link_remedies(options: Compressions, candidates: Sequence[Candidate], step: StepSpec) -> dict[str, float]:
    """Samples a second with each of the flags for slow links."""
    changed = {
        "--compress auto": options.applied(options.best(candidates, step), step),
        "--sync-every auto": replace(step, sync_every=cost_model.local_steps(candidates, step)),
    }
    return {flag: cost_model.choose(candidates, each).samples_per_second for flag, each in changed.items()}


def outline(options: Compressions, candidates: Sequence[Candidate], step: StepSpec) -> dict[str, Any]:
    """What `oxteam plan --json` prints."""
    best = cost_model.choose(candidates, step)
    able = [candidate for candidate in candidates if candidate.can_work]
    fastest = min(able, key=lambda candidate: candidate.seconds_per_sample)
    link = min(fastest.link, 1e9 / 8) if len({candidate.machine for candidate in able}) == 1 else fastest.link
    linked = [replace(candidate, link=min(candidate.link, link)) for candidate in able]
    another = replace(fastest, name="another worker", machine="another machine", link=link)

    def speed(team: Sequence[Candidate], changed: StepSpec = step) -> float:
        return cost_model.choose(team, changed).samples_per_second

    batch_size = (len(best.shares) < len(able) and cost_model.batch_for_everyone(able, step)) or 2 * step.batch_size
    what_if = {
        f"one more machine like {fastest.name}": speed([*linked, another]),
        f"a batch size of {batch_size}": speed(able, replace(step, batch_size=batch_size)),
        "a switch ten times as fast": speed([replace(candidate, link=10 * candidate.link) for candidate in able]),
        **(slow_link_remedies(options, able, step) if best.link_bound else {}),
    }
    return {
        "samples_per_second": best.samples_per_second,
        "step_seconds": best.step_seconds,
        "bottleneck": best.bottleneck,
        "sync_every": step.sync_every,
        "workers": [
            {
                "name": candidate.name,
                "machine": candidate.machine,
                "samples": best.shares.get(candidate.name, 0),
                "alone": speed([replace(candidate, link=math.inf)]) if candidate.fits else 0.0,
                "adds": best.shares.get(candidate.name, 0) / best.step_seconds,
                "link_megabits": 8 * candidate.link / 1e6 if candidate.link < math.inf else None,
                "left_out": best.left_out.get(candidate.name),
            }
            for candidate in candidates
        ],
        "what_if": [{"change": change, "samples_per_second": value} for change, value in what_if.items()],
    }
