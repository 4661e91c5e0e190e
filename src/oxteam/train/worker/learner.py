"""A replica that trains: its passes, its gradients and its optimizer's step."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any

import torch
from torch import nn

from oxteam.train.allreduce.buckets import Gradients
from oxteam.train.core import calling, frozen, modes, optimizers
from oxteam.train.core.batches import MicroBatch, seed_generators
from oxteam.train.core.batchnorm_sync import BufferTracker, RunningRows, Snapshot
from oxteam.train.core.host_copy import fence
from oxteam.train.core.serialization import Packed, unpack
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.protocol import Commit, MicroBatchResult
from oxteam.train.worker import devices, fusion, loss, trials
from oxteam.train.worker.replica import Replica

_MOST_FUSED = 512  # samples in one pass: more are no faster


@dataclass(frozen=True)
class _Queued:
    """A micro-batch whose work the device has been given."""

    micro_batch: MicroBatch
    figures: loss.Figures
    snapshot: Snapshot | None
    row: int
    draws: int | None


class LearningReplica(Replica):
    """Computes gradients too. Its weights, buffers and optimizer change only at a commit.

    Nothing here waits for a GPU but the function that `compute` returns, and that only for the last forward pass. The
    driver then commits the step, and sends the next, while the GPU is busy with the backward pass.
    """

    def __init__(self, spec: TrainSpec, device: torch.device, load: Callable[[str, MicroBatch], Any]) -> None:
        super().__init__(spec, device, load)
        assert spec.optimizer is not None
        self._optimizer = spec.optimizer
        spec.make_buffers_resizable()
        for parameter in spec.loose_parameters():
            parameter.data = parameter.data.to(device)
        if not spec.model.training:
            spec.model.train()
        self._in_evaluation, self._is_training, self._has_run = modes.left_in_evaluation(spec.model), True, False
        self.parameters = spec.trained_parameters()
        staged = device.type != "cpu" and spec.sync_config.transport != "nccl"
        self.gradients = Gradients(self.parameters, device, staged)
        self.buffers = BufferTracker(spec, device)
        self._samples_a_pass = 0
        # A CPU gains nothing from one longer pass, but gradients can then travel during twice as much computing.
        self.fuses_last_two = False
        self._fusion_checked = False
        self.why_not_fused: str | None = "it has a step function" if spec.loss is None else None
        self._forward_done = fence(device)
        self.load_state(spec.state())  # moves the optimizer's state to the device

    def use_precision(self, name: str) -> None:
        super().use_precision(name)
        # Every worker has the same summed gradient, and so skips the same steps and keeps the same scale.
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=name == "fp16")
        if self.spec.loss_scale:
            self._scaler.load_state_dict(self.spec.loss_scale)
        self._scaler.scale(torch.zeros((), device=self.device))  # a worker may have to step before it has computed

    def fuse_up_to(self, samples: int) -> None:
        """Let one pass take several micro-batches, of this many samples together."""
        self._samples_a_pass = min(samples, _MOST_FUSED)

    def compute(
        self,
        micro_batches: Sequence[MicroBatch],
        batch_size: int,
        before_last_backward: Callable[[], None] = lambda: None,
        keep_buffers: bool = False,
    ) -> Callable[[], list[MicroBatchResult]]:
        """Add each micro-batch's gradient, times its weight over `batch_size`, to those held.

        Returns the function that gives their results.
        """
        self.set_training(True)
        started, held_before = perf_counter(), self.gradients.used.copy()
        waiting, queued = deque(micro_batches), []
        while waiting:
            taken, outcomes, running = self._next_forward(waiting, may_fuse=not keep_buffers)
            if not waiting:
                before_last_backward()
            snapshot = self._backward(outcomes, batch_size, running, keep_buffers)
            queued += [
                _Queued(each, outcomes[row].figures, snapshot, row, outcomes[row].draws)
                for row, each in enumerate(taken)
            ]
            del outcomes  # or their outputs would stay in memory during the next pass
        if not micro_batches:
            before_last_backward()

        def results() -> list[MicroBatchResult]:
            self._forward_done()
            if all(each.figures.is_void() for each in queued):
                self.gradients.used &= held_before
            pace = (perf_counter() - started) / (sum(each.cost for each in micro_batches) or 1)
            return [self._result(each, pace) for each in queued]

        return results

    def dry_run(self, dataset: str, micro_batch: MicroBatch) -> None:
        try:
            # The first pass shows which parameters it writes to, in time to undo that.
            watching = nullcontext() if self._has_run else trials.AccessWatcher(self.buffers.others).watching()
            self.set_training(True)
            with trials.attributes_kept(self.spec), watching:
                self.compute([micro_batch], len(micro_batch.rows))()
            fence(self.device)()
            self._has_run = True
        finally:
            self.forget_passes()

    def forget_passes(self) -> None:
        """All since the last commit, even one that failed midway."""
        self.buffers.take_changes()
        self.gradients.clear()

    def set_training(self, training: bool) -> None:
        if training != self._is_training:
            self._is_training = training
            modes.train(self.spec.model, self._in_evaluation) if training else self.spec.model.eval()
            if switch := getattr(self._optimizer, "train" if training else "eval", None):  # as schedule-free ones have
                switch()
            self.buffers.rebase()

    def set_hyperparameters(self, news: Packed | None) -> None:
        if news is not None:
            for group, changes in zip(optimizers.param_groups(self._optimizer), unpack(news), strict=True):
                group.update(changes)

    def commit(self, commit: Commit, exchanged: bool) -> None:
        self.set_hyperparameters(commit.hyperparameters)
        if commit.buffers is not None:  # first, as a plain loop's update comes after its forward pass's writes
            self.buffers.adopt(commit.buffers)
        self.gradients.hand_to_optimizer(commit.scale, commit.used, exchanged, commit.sparse_rows)
        seed_generators(commit.seed)
        devices.seed(self.device, commit.seed)
        for hooks in self.spec.hooks:
            hooks.run()
        if commit.used.any() or not self._scaler.is_enabled():
            if self.spec.clip_grad_norm is not None:
                self._scaler.unscale_(self._optimizer)
                nn.utils.clip_grad_norm_(self.parameters, self.spec.clip_grad_norm)
            self._scaler.step(self._optimizer)
            self._scaler.update()
        self.gradients.clear()
        self.buffers.others.note_update()

    def state(self, known: frozen.Hashes) -> dict[str, Any]:
        self.set_training(True)
        self.spec.loss_scale = self._scaler.state_dict()
        return frozen.leave_out(self.spec.state(), known)

    def load_state(self, state: dict[str, Any]) -> None:
        self.set_training(True)
        self.spec.load_state(frozen.put_back(state, self.spec))
        self.buffers.rebase()
        self.use_precision(self.spec.precision)

    @contextmanager
    def _evaluating(self) -> Iterator[list[str]]:
        """It stays in evaluation mode until it next trains."""
        self.set_training(False)
        undone: list[str] = []
        yield undone
        self.buffers.others.undo(seen := self.buffers.others.look())
        fence(self.device)()
        undone += [name for name, each in seen.items() if each.has_changed and not each.is_resized]

    def _next_forward(
        self, waiting: deque[MicroBatch], may_fuse: bool
    ) -> tuple[list[MicroBatch], list[loss.ForwardResult], RunningRows | None]:
        """Take one or more micro-batches off `waiting`, and run their forward pass."""
        size = len(waiting[0].rows)
        alike = len(list(next(groupby(waiting, lambda each: len(each.rows)))[1]))
        # The check needs the gradients for itself.
        may_fuse &= self.why_not_fused is None and (self._fusion_checked or not self.gradients.used.any())
        count = min(alike, self._samples_a_pass // size)
        if self.fuses_last_two and not waiting[0].by_sample and (len(waiting) == 2 or not self._fusion_checked):
            count = max(count, min(alike, 2))
        if may_fuse and count > 1:
            try:
                outcomes, running = self._fused_forward([waiting[at] for at in range(count)])
                return [waiting.popleft() for _ in range(count)], outcomes, running
            except (fusion.CannotFuse, torch.OutOfMemoryError) as error:
                self.why_not_fused = str(error)
                self.buffers.take_changes()
        micro_batch = waiting.popleft()
        return [micro_batch], [self.forward(micro_batch, self.load(TRAINING, micro_batch))], None

    def _fused_forward(self, micro_batches: Sequence[MicroBatch]) -> tuple[list[loss.ForwardResult], RunningRows]:
        model, samples = self.spec.model, len(micro_batches[0].rows)
        inputs, targets = zip(*(calling.split(model, self.load(TRAINING, each)) for each in micro_batches), strict=True)
        fusion.require_alike(inputs, samples)
        if not self._fusion_checked:
            fusion.check(model, inputs, self.buffers, self.gradients.take_own)
            self._fusion_checked = True
        running, outcomes = self.buffers.running_rows(len(inputs)), []
        with self._computing():
            outputs = fusion.forward(model, inputs, running)
            for micro_batch, output, target in zip(micro_batches, outputs, targets, strict=True):
                outcomes.append(self.seeded(micro_batch, partial(loss.score, self.spec, output, target, micro_batch)))
        if any(_has_gradient(each) is not True for each in outcomes):
            raise fusion.CannotFuse("its loss has a divisor of its own")  # one 0/0 would spoil the others' gradients
        return outcomes, running

    def _backward(
        self, outcomes: Sequence[loss.ForwardResult], batch_size: int, running: RunningRows | None, keep_buffers: bool
    ) -> Snapshot | None:
        is_early = not keep_buffers and self.device.type == "cuda"
        snapshot = self.buffers.snapshot(running) if is_early else None
        version, self._forward_done = is_early and self.buffers.version(), fence(self.device)
        terms = [_weighted(each, batch_size) for each in outcomes if each.loss is not None and each.loss.requires_grad]
        if terms:
            with self.gradients.counted_only_if(_has_gradient(outcomes[0])) as counted:
                if counted:
                    self._scaler.scale(sum(terms[1:], terms[0])).backward()
        if keep_buffers:
            return None
        if not is_early or self.buffers.version() != version:  # activation checkpointing runs layers again
            snapshot, self._forward_done = self.buffers.snapshot(running), fence(self.device)
        self.buffers.undo(snapshot)
        return snapshot

    def _result(self, queued: _Queued, seconds_per_cost: float) -> MicroBatchResult:
        micro_batch, snapshot = queued.micro_batch, queued.snapshot
        if queued.row and snapshot and snapshot.changes_others():
            self.why_not_fused = fusion.CHANGES_BUFFERS
        size = micro_batch.index, len(micro_batch.rows), micro_batch.cost
        change = snapshot.change(queued.row, len(micro_batch.rows) / micro_batch.batch_size) if snapshot else None
        seconds = seconds_per_cost * micro_batch.cost
        return MicroBatchResult(*size, queued.figures.read(), seconds, change, draws=queued.draws)


def _weighted(outcome: loss.ForwardResult, batch_size: int) -> torch.Tensor:
    assert outcome.loss is not None
    weight = outcome.weight
    if torch.is_tensor(weight):  # whole numbers would be divided in float32, which is too coarse for a float64 model
        weight = weight.to(torch.promote_types(outcome.loss.dtype, torch.float32))
    return outcome.loss * (weight / batch_size)


def _has_gradient(outcome: loss.ForwardResult) -> torch.Tensor | bool:
    """False for a mean over nothing, whose gradient is NaN."""
    assert outcome.loss is not None
    if not outcome.may_be_void or (not torch.is_tensor(outcome.weight) and outcome.weight):
        return True
    return (outcome.loss.isfinite() | (outcome.weight != 0)).reshape(())
