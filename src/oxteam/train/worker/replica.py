"""One worker's copy of the model, and what it can do with a micro-batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from oxteam.ops.cnn import support
from oxteam.ops.cnn.mode import CpuKernels, may_gain
from oxteam.train.core import modes, precision
from oxteam.train.core.batches import MicroBatch, derive_seed, seed_generators
from oxteam.train.core.host_copy import fence, upload
from oxteam.train.core.serialization import pack
from oxteam.train.core.spec import TrainSpec
from oxteam.train.protocol import MicroBatchResult
from oxteam.train.worker import devices, loss, sample_draws

_TRIAL_PARAMETERS = 4_000_000


class Replica:
    """Runs micro-batches in evaluation mode."""

    def __init__(self, spec: TrainSpec, device: torch.device, load: Callable[[str, MicroBatch], Any]) -> None:
        self.spec = spec
        self.device = device
        self._load = load
        for module in (spec.model, spec.loss, spec.step):
            if isinstance(module, nn.Module):
                module.to(device)
        self._uses_kernels = may_gain(spec.model) and support.are_usable()

    def infer(self, dataset: str, micro_batch: MicroBatch, keep_outputs: bool) -> MicroBatchResult:
        started = perf_counter()
        with self._evaluating() as undone, torch.no_grad():
            outcome = self.forward(micro_batch, self.load(dataset, micro_batch))
        outputs = None
        if keep_outputs:
            output = outcome.output
            if self.spec.precision != precision.FULL:
                output = pytree.tree_map_only(torch.Tensor, precision.widen, output)
            outputs = pack((output, outcome.target))
        fence(self.device)()
        size = micro_batch.index, len(micro_batch.rows), micro_batch.cost
        figures = None if outcome.loss is None else outcome.figures.read()
        return MicroBatchResult(*size, figures, perf_counter() - started, None, outputs, tuple(undone))

    def use_precision(self, name: str) -> None:
        self.spec.precision = name

    def dry_run(self, dataset: str, micro_batch: MicroBatch) -> None:
        """Do a micro-batch's work, and keep nothing of it."""
        self.infer(dataset, micro_batch, keep_outputs=False)

    def time_update(self) -> float:
        """About how long the optimizer's step takes, from one on scratch weights."""
        if not (numbers := sum(parameter.numel() for parameter in self.spec.trained_parameters())):
            return 0.0
        weights = torch.zeros(min(numbers, _TRIAL_PARAMETERS), dtype=torch.float32, device=self.device)
        weights.grad = torch.ones_like(weights)
        optimizer, ends = torch.optim.AdamW([weights], fused=True), []
        for _ in range(4):
            optimizer.step()
            weights[0].item()
            ends.append(perf_counter())
        return (ends[-1] - ends[0]) / 3 * numbers / len(weights)

    def load(self, dataset: str, micro_batch: MicroBatch) -> Any:
        return upload(self._load(dataset, micro_batch), self.device)

    def forward(self, micro_batch: MicroBatch, batch: Any) -> loss.ForwardResult:
        with self._computing() as restore_order:
            outcome = self.seeded(micro_batch, partial(loss.evaluate, self.spec, batch, micro_batch))
        restore_order(outcome.output)
        return outcome

    def seeded(self, micro_batch: MicroBatch, compute: Callable[[], loss.ForwardResult]) -> loss.ForwardResult:
        if not micro_batch.by_sample:
            self.seed(micro_batch)
            return compute()
        outcome, draws = sample_draws.run(compute, micro_batch, self.device, self.spec.findings.draws)
        return outcome if draws == outcome.draws else replace(outcome, draws=draws)

    def seed(self, micro_batch: MicroBatch) -> None:
        """Afresh after loading, so that dropout does not depend on where the batch was loaded."""
        seed_generators(model_seed := derive_seed(micro_batch.seed, "model"))
        devices.seed(self.device, model_seed)

    @contextmanager
    def _computing(self) -> Iterator[Callable[[Any], None]]:
        """In the run's precision. Yields what puts outputs into the order in memory that torch would have given."""
        if self._uses_kernels and self.spec.precision == precision.FULL:
            with CpuKernels() as kernels:
                yield kernels.restore_order
        else:
            with precision.autocast(self.device, self.spec.precision):
                yield lambda outputs: None

    @contextmanager
    def _evaluating(self) -> Iterator[list[str]]:
        """Yields a list, which then holds the names of the buffers and parameters whose changes were undone."""
        model = self.spec.model
        was_training, in_evaluation = model.training, modes.left_in_evaluation(model)
        model.eval()
        try:
            yield []
        finally:
            if was_training:
                modes.train(model, in_evaluation)
