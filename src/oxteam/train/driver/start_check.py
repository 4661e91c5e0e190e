"""The driver's side of the check at the start of a run."""

from dataclasses import replace

from torch.nn.modules.batchnorm import _BatchNorm

from oxteam.train import protocol as m
from oxteam.train.core import cautions, gradient_hooks
from oxteam.train.core.batches import Batches
from oxteam.train.driver.replica_group import ReplicaGroup

_MOST_ROWS, _FEWEST_ROWS = 16, 3  # in the trial batch
_FEWEST_FOR_BATCH_NORM = 16


def check_job(replicas: ReplicaGroup, batches: Batches) -> cautions.Cautions:
    """Has every worker follow the findings, and returns what the user should hear."""
    spec, slices = replicas.spec, batches.micro_batches(1)
    is_cut = len(slices) > 1 or batches.batch_size > batches.slice_size + batches.join_lone
    every = [row for each in slices for row in each.rows]
    wanted = min(max(batches.slice_size, _FEWEST_ROWS), _MOST_ROWS) if is_cut else min(len(every), _FEWEST_ROWS)
    rows = [every[at * len(every) // wanted] for at in range(wanted)]  # spread out, as the data may be sorted
    trial = replace(slices[0], rows=tuple(rows))
    checked = replicas.ask(m.Check(trial, batches.slice_size, is_cut), m.Checked)
    replicas.use_findings(checked.findings)

    found = dict(checked.cautions)
    normalises = any(isinstance(module, _BatchNorm) and module.training for module in spec.model.modules())
    if normalises and is_cut and batches.slice_size < _FEWEST_FOR_BATCH_NORM:
        found |= cautions.small_slices(batches.slice_size, _FEWEST_FOR_BATCH_NORM)
    if names := gradient_hooks.of(spec.named_parameters())[1]:
        found |= cautions.unsent_hooks(names)
    return found
