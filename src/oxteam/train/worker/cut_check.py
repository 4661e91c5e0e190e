"""Whether a batch may be cut anywhere: a few rows are computed whole and in slices, as a real step would compute them.

Unlike the check at the start, this leaves randomness on, and one slice has a single sample. In doubt, the answer is no.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from oxteam.train.core import precision
from oxteam.train.core.batches import MicroBatch
from oxteam.train.protocol import CutChecked, MicroBatchResult, depends_on_the_cut
from oxteam.train.worker import check, sample_draws, trials
from oxteam.train.worker.learner import LearningReplica

_BOUNDARIES = 0, 1, 3


def check_cut(replica: LearningReplica, trial: MicroBatch) -> CutChecked:
    spec, size = replica.spec, len(trial.rows)
    findings, usual_precision = spec.findings, spec.precision
    parts = [trial.part(*ends) for ends in itertools.pairwise([*(at for at in _BOUNDARIES if at < size), size])]
    spec.findings, spec.precision = replace(findings, draws=True), precision.FULL
    replica.set_training(True)
    try:
        with (
            trials.attributes_kept(spec),
            trials.without_zero_weights(spec.model),
            precision.without_tf32() if replica.device.type == "cuda" else nullcontext(),
            _BackwardDraws() as backward,
        ):
            replica.buffers.others.note_update()
            (results, value, gradient), (of_parts, parts_value, parts_gradient) = (
                _step(replica, each) for each in ([trial], parts)
            )
    except Exception:  # as from a `squeeze()`, which takes the samples' dimension too if there is only one
        return CutChecked(False)
    finally:
        spec.findings, spec.precision = findings, usual_precision
        replica.buffers.others.note_update()
        replica.forget_passes()
    scale = float(gradient.norm())
    if backward.seen or depends_on_the_cut(results + of_parts) or not 0 < scale < math.inf:
        return CutChecked(False)
    gaps = abs(value - parts_value) / (abs(value) or 1), float((gradient - parts_gradient).norm()) / scale
    bounds = check.rounding_bounds({parameter.dtype for parameter in replica.parameters})
    return CutChecked(math.isfinite(sum(gaps)) and check.is_rounding(*gaps, bounds), draws=results[0].draws != 0)


def _step(replica: LearningReplica, slices: Sequence[MicroBatch]) -> tuple[list[MicroBatchResult], float, torch.Tensor]:
    """Their results, and their loss and flat gradient together."""
    results = [result for each in slices for result in replica.compute([each], batch_size=1)()]
    weight = sum(result.weight for result in results)
    gradient = torch.cat([each.flatten() for each in replica.gradients.take_own()])
    return results, sum(result.loss_sum for result in results) / weight, gradient.div_(weight)


class _BackwardDraws(TorchDispatchMode):
    """Activation checkpointing draws again in the backward pass, where the samples' generators are not in use."""

    supports_higher_order_operators = True
    seen = False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.seen |= torch._C._current_graph_task_id() != -1 and sample_draws.is_random(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
