"""The driver's side of the check at the start of a run, and of the check that batches may be cut by sample."""

import sys
from dataclasses import replace

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from oxteam.train import protocol as m
from oxteam.train.core import cautions, data, gradient_hooks
from oxteam.train.core.batches import Batches
from oxteam.train.core.spec import TRAINING
from oxteam.train.driver.replicas.group import ReplicaGroup

_MOST_ROWS, _FEWEST_ROWS = 16, 3  # in the trial batch
_ROWS_TO_CUT = 7
_FEWEST_FOR_BATCH_NORM = 16


class JobCheck:
    def __init__(self, replicas: ReplicaGroup, batches: Batches) -> None:
        self._replicas, self._batches = replicas, batches
        self._slices = batches.micro_batches(1)
        self._rows = [row for each in self._slices for row in each.rows]

    def at_the_start(self) -> cautions.Cautions:
        """Has every worker follow the findings, settles `batches.by_sample`, and returns what the user should hear."""
        spec, batches = self._replicas.spec, self._batches
        is_cut = len(self._slices) > 1 or batches.batch_size > batches.slice_size + batches.join_lone
        is_candidate = batches.by_sample and self._may_cut_by_sample()
        found = self._check(is_cut or is_candidate)
        batches.by_sample = is_candidate and not found and not spec.findings.written_parameters and self._check_cut()
        if is_candidate and not batches.by_sample and not is_cut:
            found = self._check(is_cut=False)
        if self._normalises() and is_cut and batches.slice_size < _FEWEST_FOR_BATCH_NORM:
            found |= cautions.small_slices(batches.slice_size, _FEWEST_FOR_BATCH_NORM)
        if names := gradient_hooks.of(spec.named_parameters())[1]:
            found |= cautions.unsent_hooks(names)
        return found

    def still_allows_cutting_by_sample(self) -> bool:
        """After a callback has changed the job."""
        return self._may_cut_by_sample() and self._check_cut()

    def _may_cut_by_sample(self) -> bool:
        spec = self._replicas.spec
        return (
            len(self._rows) > 1
            and self._batches.costs is None
            and spec.sync_config.every == 1
            and data.loads_by_sample(spec.datasets[TRAINING], spec.collate_fns.get(TRAINING))
            and not self._normalises()
            and not any(map(_is_compiled, spec.named_modules().values()))
        )

    def _normalises(self) -> bool:
        return any(isinstance(module, _BatchNorm) and module.training for module in self._replicas.spec.model.modules())

    def _check(self, is_cut: bool) -> cautions.Cautions:
        size = min(self._batches.slice_size, self._batches.batch_size)
        wanted = min(max(size, _FEWEST_ROWS), _MOST_ROWS) if is_cut else min(len(self._rows), _FEWEST_ROWS)
        order = m.Check(replace(self._slices[0], rows=self._spread(wanted)), self._batches.slice_size, is_cut)
        checked = self._replicas.ask(order, m.Checked, 2 * wanted)
        self._replicas.use_findings(checked.findings)
        return dict(checked.cautions)

    def _check_cut(self) -> bool:
        replicas, rows = self._replicas, self._spread(min(len(self._slices[0].rows), _ROWS_TO_CUT))
        trial = replace(self._slices[0], rows=rows, cost=len(rows), by_sample=True)
        checked = replicas.ask(m.CheckCut(trial), m.CutChecked, 2 * len(rows))
        if checked.draws != replicas.spec.findings.draws:
            replicas.use_findings(replace(replicas.spec.findings, draws=checked.draws))
        return checked.by_sample

    def _spread(self, wanted: int) -> tuple[int, ...]:
        """Over the first batch, as the data may be sorted."""
        return tuple(self._rows[at * len(self._rows) // wanted] for at in range(wanted))


def _is_compiled(module: nn.Module) -> bool:
    """It would be compiled again for other sizes, and its random draws cannot be seen."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return module._compiled_call_impl is not None or (frames is not None and isinstance(module, frames.OptimizedModule))
