"""A model's buffers, kept the same on every worker.

Each micro-batch starts from the step's buffers and reports what it did to them. The driver replays those changes
in order, which gives what one machine would hold had it run the micro-batches one after another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


@dataclass
class Buffers:
    """BatchNorm's statistics are joined into one array, as a model has dozens and each micro-batch copies them."""

    statistics: NDArray[np.float64]  # every layer's running mean, then its running variance
    updates: NDArray[np.int64]  # every layer's num_batches_tracked
    others: dict[str, torch.Tensor]  # any other buffers that changed


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def _tracking_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm) and module.track_running_stats]


def _read(layers: Sequence[Any]) -> Buffers:
    if not layers:
        return Buffers(np.zeros(0), np.zeros(0, dtype=np.int64), {})
    statistics = torch.cat([tensor for layer in layers for tensor in (layer.running_mean, layer.running_var)])
    updates = torch.stack([layer.num_batches_tracked for layer in layers])
    return Buffers(statistics.cpu().double().numpy(), updates.cpu().numpy(), {})


class BufferTracker:
    """A trainer's side: reports and undoes each micro-batch's changes, and adopts the committed ones."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layers = _tracking_layers(model)
        for layer in self._layers:
            _allow_single_samples(layer)
        statistics = {id(buffer) for layer in self._layers for buffer in layer.buffers(recurse=False)}
        self._other_names = [name for name, buffer in model.named_buffers() if id(buffer) not in statistics]
        self.rebase()

    def rebase(self) -> None:
        """Take the model's buffers as the step's starting point."""
        self._start = self.current()

    def current(self) -> Buffers:
        others = {name: self._model.get_buffer(name).detach().clone() for name in self._other_names}
        return replace(_read(self._layers), others=others)

    def take_changes(self) -> tuple[Buffers, Buffers] | None:
        """The buffers before and after the micro-batch, if it changed any. The model returns to the former."""
        after = _read(self._layers)
        for name, start in self._start.others.items():
            if not torch.equal(now := self._model.get_buffer(name), start):
                after.others[name] = now.detach().clone()
        if not after.others and np.array_equal(after.updates, self._start.updates):
            return None
        before = Buffers(self._start.statistics, self._start.updates, {})
        self._write(before, {name: self._start.others[name] for name in after.others})
        return before, after

    def adopt(self, committed: Buffers) -> None:
        self._write(committed, committed.others)
        # Read back, rounded to the model's precision: a resumed run would start from that.
        self._start = replace(_read(self._layers), others=self._start.others)
        self._start.others |= {name: self._model.get_buffer(name).clone() for name in committed.others}

    @torch.no_grad()
    def _write(self, buffers: Buffers, others: Mapping[str, torch.Tensor]) -> None:
        if self._layers:
            targets = [tensor for layer in self._layers for tensor in (layer.running_mean, layer.running_var)]
            values = torch.from_numpy(buffers.statistics).to(targets[0].dtype).to(targets[0].device)
            torch._foreach_copy_(targets, list(values.split([len(target) for target in targets])))
            for layer, updates in zip(self._layers, buffers.updates.tolist(), strict=True):
                layer.num_batches_tracked.fill_(updates)
        for name, value in others.items():
            owner, _, leaf = name.rpartition(".")
            setattr(self._model.get_submodule(owner), leaf, value.to(self._model.get_buffer(name).device, copy=True))


def _allow_single_samples(layer: _BatchNorm) -> None:
    """One value a channel has no variance: normalise it with the running statistics, and leave those alone."""
    paused = False

    def pause(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        nonlocal paused
        paused = layer.training and bool(inputs) and inputs[0].numel() == layer.num_features
        layer.training &= not paused

    def carry_on(layer: nn.Module, *_: object) -> None:
        layer.training |= paused

    layer.register_forward_pre_hook(pause)
    layer.register_forward_hook(carry_on, always_call=True)


def average(ends: Sequence[tuple[int, Buffers]]) -> Buffers | None:
    """After local steps: statistics weighted by each trainer's samples, and the rest from the busiest trainer."""
    if not ends:
        return None
    statistics = np.average([end.statistics for _, end in ends], axis=0, weights=[samples for samples, _ in ends])
    return replace(max(ends, key=lambda end: end[0])[1], statistics=statistics)


class BufferCombiner:
    """The driver's side."""

    def __init__(self, model: nn.Module) -> None:
        layers = _tracking_layers(model)
        self._widths = np.array([2 * len(layer.running_mean) for layer in layers], dtype=np.int64)
        self._cumulative = self._spread([layer.momentum is None for layer in layers]).astype(bool)
        self._retained = self._spread([1 - (layer.momentum or 0.0) for layer in layers])

    def combine(self, changes: Sequence[tuple[Buffers, Buffers]]) -> Buffers:
        """Replay `changes`, given in micro-batch order. Of a buffer that is not BatchNorm's, the last change stands."""
        start = changes[0][0]
        combined = Buffers(start.statistics, start.updates, {})
        for _, after in changes:
            # An update is affine, so one that took `start` to `after` takes `start + d` to `after + kept * d`.
            calls = after.updates - start.updates
            moving = after.statistics + self._retained ** self._spread(calls) * (combined.statistics - start.statistics)
            totals = self._totals(combined) + self._totals(after) - self._totals(start)
            updates = combined.updates + calls
            average = np.where(self._spread(updates), totals / self._spread(np.maximum(updates, 1)), start.statistics)
            combined = Buffers(np.where(self._cumulative, average, moving), updates, combined.others | after.others)
        return combined

    def _totals(self, buffers: Buffers) -> NDArray[np.float64]:
        return np.asarray(buffers.statistics * self._spread(buffers.updates))

    def _spread(self, per_layer: Any) -> NDArray[Any]:
        return np.repeat(per_layer, self._widths)
