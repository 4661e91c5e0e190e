"""A model's buffers, kept the same on every worker.

Each micro-batch starts from the step's buffers and reports what it did to them. The driver replays those changes
in order, which gives what one machine would hold had it run the micro-batches one after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from oxteam.train.core.host_copy import download, upload
from oxteam.train.core.precision import widen
from oxteam.train.core.serialization import Packed, pack, unpack


@dataclass(frozen=True)
class Buffers:
    """BatchNorm's statistics are joined into one array, as a model has dozens and each micro-batch copies them."""

    statistics: NDArray[Any]  # every layer's running mean, then its running variance
    updates: NDArray[np.int64]  # every layer's num_batches_tracked
    others: dict[str, Packed]  # any other buffers that changed


Change = tuple[Buffers, Buffers]  # before and after a micro-batch


@dataclass(frozen=True)
class Snapshot:
    """The buffers after one pass, on their way to the host. Read it after a fence."""

    before: Buffers
    statistics: torch.Tensor  # a row for each of the pass's micro-batches
    updates: torch.Tensor
    others: dict[str, tuple[torch.Tensor, torch.Tensor]]  # a copy on the device, and whether it changed

    def changes_others(self) -> bool:
        return any(changed for _, changed in self.others.values())

    def change(self, row: int) -> Change | None:
        others = {name: pack(value) for name, (value, changed) in self.others.items() if changed}
        if not others and np.array_equal(self.updates.numpy(), self.before.updates):
            return None
        return self.before, Buffers(self.statistics[row].numpy(), self.updates.numpy(), others)


class RunningRows:
    """A copy of the running statistics for each micro-batch of a fused pass, so that each starts from the step's."""

    def __init__(self, layers: Sequence[Any], start: torch.Tensor, rows: int) -> None:
        self.matrix = start.expand(rows, -1).clone()
        parts = self.matrix.split([len(tensor) for tensor in _statistics_of(layers)], dim=1) if layers else ()
        self._layers = {id(layer.running_mean): (parts[2 * at], parts[2 * at + 1]) for at, layer in enumerate(layers)}

    def of_layer(self, running_mean: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        return self._layers.get(id(running_mean))


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def _tracking_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm) and module.track_running_stats]


def _statistics_of(layers: Sequence[Any]) -> list[torch.Tensor]:
    return [tensor for layer in layers for tensor in (layer.running_mean, layer.running_var)]


class BufferTracker:
    """A trainer's side: reports and undoes each pass's changes, and adopts the committed ones. It never waits."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layers = _tracking_layers(model)
        for layer in self._layers:
            _allow_single_samples(layer)
        statistics = {id(buffer) for layer in self._layers for buffer in layer.buffers(recurse=False)}
        self._other_names = [name for name, buffer in model.named_buffers() if id(buffer) not in statistics]
        self.is_empty = not self._layers and not self._other_names
        self.rebase()

    def rebase(self) -> None:
        """Take the model's buffers as the step's starting point."""
        self._others = {name: self._model.get_buffer(name).detach().clone() for name in self._other_names}
        self._memory = {name: _memory_of(self._model.get_buffer(name)) for name in self._other_names}
        self._rebase_statistics()

    def current(self) -> Buffers:
        """All the buffers as they are. Unlike the rest, this waits for the device."""
        statistics, updates = self._read()
        others = {name: pack(self._model.get_buffer(name).detach()) for name in self._other_names}
        return Buffers(widen(statistics).cpu().numpy(), updates.cpu().numpy(), others)

    def running_rows(self, rows: int) -> RunningRows:
        return RunningRows(self._layers, self._statistics, rows)

    def version(self) -> list[tuple[int, int]]:
        """Differs after a buffer was written to, which the host knows without asking the device."""
        counters = (layer.num_batches_tracked for layer in self._layers)
        return [(id(each), each._version) for each in (*counters, *map(self._model.get_buffer, self._other_names))]

    def snapshot(self, running: RunningRows | None = None) -> Snapshot:
        statistics, updates = self._read()
        others = {}
        for name, start in self._others.items():
            now = self._model.get_buffer(name).detach()
            comparable = (now.shape, now.layout, now.device) == (start.shape, torch.strided, start.device)
            changed = now.ne(start).any() if comparable else torch.tensor(True)
            if not changed.is_cpu or changed:
                others[name] = now.clone(), download(changed)
        rows = running.matrix if running else statistics[None]
        return Snapshot(self._before, download(widen(rows)), download(updates), others)

    def undo(self, snapshot: Snapshot) -> None:
        """Return to the step's buffers. Not before the backward pass, which may need the pass's own."""
        self._write(self._statistics, self._updates)
        for name in snapshot.others:
            self._set(name, self._others[name])

    def take_changes(self) -> Snapshot:
        self.undo(snapshot := self.snapshot())
        return snapshot

    def adopt(self, committed: Buffers) -> None:
        statistics = torch.tensor(committed.statistics, dtype=self._statistics.dtype)
        self._write(*upload((statistics, torch.tensor(committed.updates)), self._statistics.device))
        self._rebase_statistics()  # rounded to the model's precision: a resumed run would start from that
        for name, packed in committed.others.items():
            self._others[name] = upload(unpack(packed), self._others[name].device)
            self._set(name, self._others[name])

    def _rebase_statistics(self) -> None:
        self._statistics, self._updates = self._read()
        self._before = Buffers(download(widen(self._statistics)).numpy(), download(self._updates).numpy(), {})

    def _read(self) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._layers:
            return torch.zeros(0), torch.zeros(0, dtype=torch.int64)
        counters = [layer.num_batches_tracked for layer in self._layers]
        return torch.cat(_statistics_of(self._layers)), torch.stack(counters)

    @torch.no_grad()
    def _write(self, statistics: torch.Tensor, updates: torch.Tensor) -> None:
        if self._layers:
            targets = _statistics_of(self._layers)
            torch._foreach_copy_(targets, list(statistics.split([len(target) for target in targets])))
            torch._foreach_copy_([layer.num_batches_tracked for layer in self._layers], list(updates.unbind()))

    @torch.no_grad()
    def _set(self, name: str, value: torch.Tensor) -> None:
        """In place where that is safe, so that other references to the buffer stay true."""
        now, own = self._model.get_buffer(name), self._memory[name]
        if own is not None and _memory_of(now) is own and (now.shape, now.dtype) == (value.shape, value.dtype):
            now.copy_(value)
        else:
            owner, _, leaf = name.rpartition(".")
            setattr(self._model.get_submodule(owner), leaf, value.clone())
            self._memory[name] = _memory_of(self._model.get_buffer(name))


def _memory_of(buffer: torch.Tensor) -> torch.UntypedStorage | None:
    """The forward pass may point a buffer at another tensor's memory, which must then not be written to."""
    return buffer.untyped_storage() if buffer.layout == torch.strided and buffer.is_contiguous() else None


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
        self._retained = np.array([1 - (layer.momentum or 0.0) for layer in layers])

    def combine(self, changes: Sequence[Change]) -> Buffers:
        """Replay `changes`, given in micro-batch order. Of a buffer that is not BatchNorm's, the last change stands."""
        start = replace(changes[0][0], statistics=changes[0][0].statistics.astype(np.float64))
        combined = start
        for _, after in changes:
            # An update is affine, so one that took `start` to `after` takes `start + d` to `after + kept * d`.
            calls = after.updates - start.updates
            updates, kept = combined.updates + calls, self._spread(self._retained**calls)
            statistics = after.statistics + kept * (combined.statistics - start.statistics)
            if self._cumulative.any():
                totals = self._totals(combined) + self._totals(after) - self._totals(start)
                mean = np.where(self._spread(updates), totals / self._spread(np.maximum(updates, 1)), start.statistics)
                statistics = np.where(self._cumulative, mean, statistics)
            combined = Buffers(statistics, updates, combined.others | after.others)
        return combined

    def _totals(self, buffers: Buffers) -> NDArray[np.float64]:
        return np.asarray(buffers.statistics * self._spread(buffers.updates))

    def _spread(self, per_layer: Any) -> NDArray[Any]:
        return np.repeat(per_layer, self._widths)
