"""One worker's copy of the model, and what it can do with a micro-batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from oxteam.train.allreduce.buckets import Gradients
from oxteam.train.core.batches import MicroBatch, derive_seed, seed_generators
from oxteam.train.core.batchnorm_sync import BufferTracker
from oxteam.train.core.serialization import Packed, pack, unpack
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.protocol import Commit, MicroBatchResult
from oxteam.train.worker import devices, loss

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

    def infer(self, dataset: str, micro_batch: MicroBatch, keep_outputs: bool) -> MicroBatchResult:
        started = perf_counter()
        with self._evaluating(), torch.no_grad():
            outcome = self.forward(dataset, micro_batch)
        loss_sum = outcome.loss.item() * outcome.weight if outcome.loss is not None and outcome.weight else 0.0
        outputs = pack((outcome.output, outcome.target)) if keep_outputs else None
        seconds = perf_counter() - started
        return MicroBatchResult(
            micro_batch.index, len(micro_batch.rows), micro_batch.cost, loss_sum, outcome.weight, seconds, None, outputs
        )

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

    def forward(self, dataset: str, micro_batch: MicroBatch) -> loss.ForwardResult:
        batch = self._load(dataset, micro_batch)
        if self.device.type != "cpu":
            batch = pytree.tree_map(lambda leaf: leaf.to(self.device) if hasattr(leaf, "to") else leaf, batch)
        # Seeded afresh, so that dropout does not depend on where the batch was loaded.
        seed_generators(model_seed := derive_seed(micro_batch.seed, "model"))
        devices.seed(self.device, model_seed)
        return loss.evaluate(self.spec, batch, len(micro_batch.rows))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.spec.model.modules()}
        self.spec.model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():  # layers that the user froze stay frozen
                module.training = training


class LearningReplica(Replica):
    """Computes gradients too. Its weights, buffers and optimizer change only at a commit."""

    def __init__(self, spec: TrainSpec, device: torch.device, load: Callable[[str, MicroBatch], Any]) -> None:
        super().__init__(spec, device, load)
        assert spec.optimizer is not None
        self._optimizer = spec.optimizer
        for parameter in spec.loose_parameters():
            parameter.data = parameter.data.to(device)
        if not spec.model.training:
            spec.model.train()
        self.parameters = spec.trained_parameters()
        self.gradients = Gradients(self.parameters, device, staged=device.type != "cpu")
        embeddings = [module for module in spec.model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        self.gradients.expect_sparse({embedding.weight for embedding in embeddings if embedding.sparse})
        self.buffers = BufferTracker(spec.model)
        self.load_state(spec.state())  # moves the optimizer's state to the device

    def compute(self, micro_batch: MicroBatch, batch_size: int, keep_buffers: bool = False) -> MicroBatchResult:
        """Add a micro-batch's gradient, times its weight over `batch_size`, to those held."""
        started = perf_counter()
        outcome = self.forward(TRAINING, micro_batch)
        assert outcome.loss is not None
        loss_sum = 0.0
        if outcome.weight or outcome.loss.isfinite():
            if outcome.loss.requires_grad:
                (outcome.loss * (outcome.weight / batch_size)).backward()
            loss_sum = outcome.loss.item() * outcome.weight
        changes = None if keep_buffers else self.buffers.take_changes()
        buffers = None if changes is None else pack(changes)
        seconds = perf_counter() - started
        return MicroBatchResult(
            micro_batch.index, len(micro_batch.rows), micro_batch.cost, loss_sum, outcome.weight, seconds, buffers
        )

    def dry_run(self, dataset: str, micro_batch: MicroBatch) -> None:
        try:
            self.compute(micro_batch, len(micro_batch.rows))
        finally:
            self.buffers.take_changes()
            self.gradients.clear()

    def set_hyperparameters(self, news: Packed | None) -> None:
        if news is not None:
            for group, changes in zip(self._optimizer.param_groups, unpack(news), strict=True):
                group.update(changes)

    def commit(self, commit: Commit, exchanged: bool) -> None:
        self.set_hyperparameters(commit.hyperparameters)
        self.gradients.hand_to_optimizer(commit.scale, commit.used, exchanged)
        if self.spec.clip_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.spec.clip_grad_norm)
        self._optimizer.step()
        self.gradients.clear()
        if commit.buffers is not None:
            self.buffers.adopt(unpack(commit.buffers))

    def load_state(self, state: dict[str, Any]) -> None:
        self.spec.load_state(state)
        self.buffers.rebase()
