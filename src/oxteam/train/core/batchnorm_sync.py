"""A model's buffers, kept the same on every worker.

Each micro-batch starts from the step's buffers and reports what it did to them. The driver replays those changes
in order, which for BatchNorm gives what one machine would hold had it run the micro-batches one after another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from oxteam.train.core import writes
from oxteam.train.core.findings import Merge
from oxteam.train.core.host_copy import download, upload
from oxteam.train.core.precision import widen
from oxteam.train.core.serialization import Packed, pack, unpack
from oxteam.train.core.slots import Slot
from oxteam.train.core.spec import TrainSpec
from oxteam.train.core.writes import Seen, Write, WriteTracker

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class Buffers:
    """BatchNorm's statistics are joined into one array, as a model has dozens and each micro-batch copies them."""

    statistics: NDArray[Any]  # every layer's running mean, then its running variance
    updates: NDArray[np.int64]  # every layer's num_batches_tracked
    others: Packed | None  # a `Write` for the name of any other buffer or parameter that changed


Change = tuple[Buffers, Buffers]  # before and after a micro-batch


@dataclass(frozen=True)
class Snapshot:
    """The buffers after one pass, on their way to the host. Read it after a fence."""

    before: Buffers
    statistics: torch.Tensor  # a row for each of the pass's micro-batches
    updates: torch.Tensor
    others: dict[str, Seen]
    merges: Mapping[str, Merge]

    def changes_others(self) -> bool:
        return any(seen.has_changed for seen in self.others.values())

    def change(self, row: int, share: float) -> Change | None:
        """`share` is the micro-batch's part of its batch."""
        changed = ((name, seen) for name, seen in self.others.items() if seen.has_changed)
        others = {name: seen.write(self.merges.get(name, Merge.UNION), share) for name, seen in changed}
        if not others and np.array_equal(self.updates.numpy(), self.before.updates):
            return None
        return self.before, Buffers(
            self.statistics[row].numpy(), self.updates.numpy(), pack(others) if others else None
        )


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

    def __init__(self, spec: TrainSpec, device: torch.device) -> None:
        self._spec, self._layers = spec, _tracking_layers(spec.model)
        for layer in self._layers:
            _allow_single_samples(layer)
        statistics = {Slot(layer, leaf) for layer in self._layers for leaf in _STATISTICS}
        self.others = WriteTracker(spec, device, apart_from=statistics)
        self.rebase()

    def rebase(self) -> None:
        """Take the model's buffers as the step's starting point."""
        self.others.rebase()
        self._rebase_statistics()

    def current(self) -> Buffers:
        """All the buffers as they are. Unlike the rest, this waits for the device."""
        statistics, updates = self._read()
        return Buffers(widen(statistics).cpu().numpy(), updates.cpu().numpy(), pack(self.others.everything()))

    def running_rows(self, rows: int) -> RunningRows:
        return RunningRows(self._layers, self._statistics, rows)

    def version(self) -> list[tuple[int, int]]:
        """Differs after a buffer was written to, which the host knows without asking the device."""
        counters = (layer.num_batches_tracked for layer in self._layers)
        return [*((id(each), each._version) for each in counters), *self.others.version()]

    def snapshot(self, running: RunningRows | None = None) -> Snapshot | None:
        """None if nothing can have changed."""
        others = self.others.look()
        if not others and not self._layers:
            return None
        statistics, updates = self._read()
        rows = running.matrix if running else statistics[None]
        return Snapshot(self._before, download(widen(rows)), download(updates), others, self._spec.findings.merges)

    def undo(self, snapshot: Snapshot | None) -> None:
        """Return to the step's buffers. Not before the backward pass, which may need the pass's own."""
        if snapshot:
            self._write(self._statistics, self._updates)
            self.others.undo(snapshot.others)

    def take_changes(self) -> Snapshot | None:
        self.undo(snapshot := self.snapshot())
        return snapshot

    def adopt(self, committed: Buffers) -> None:
        statistics = torch.tensor(committed.statistics, dtype=self._statistics.dtype)
        self._write(*upload((statistics, torch.tensor(committed.updates)), self._statistics.device))
        self._rebase_statistics()  # rounded to the model's precision: a resumed run would start from that
        if committed.others is not None:
            self.others.adopt(unpack(committed.others))

    def _rebase_statistics(self) -> None:
        self._statistics, self._updates = self._read()
        self._before = Buffers(download(widen(self._statistics)).numpy(), download(self._updates).numpy(), None)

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
        self.in_conflict: set[str] = set()  # written differently by two micro-batches of a step

    def combine(self, changes: Sequence[Change]) -> Buffers:
        """Replay `changes`, given in micro-batch order."""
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
            combined = Buffers(statistics, updates, None)
        return replace(combined, others=self._merged([after.others for _, after in changes]))

    def _merged(self, others: Sequence[Packed | None]) -> Packed | None:
        by_name: dict[str, list[Write]] = {}
        for packed in others:
            for name, write in ({} if packed is None else unpack(packed)).items():
                by_name.setdefault(name, []).append(write)
        merged = {name: writes.merge(each) for name, each in by_name.items()}
        self.in_conflict.update(name for name, (_, agree) in merged.items() if not agree)
        return pack({name: write for name, (write, _) in merged.items()}) if merged else None

    def _totals(self, buffers: Buffers) -> NDArray[np.float64]:
        return np.asarray(buffers.statistics * self._spread(buffers.updates))

    def _spread(self, per_layer: Any) -> NDArray[Any]:
        return np.repeat(per_layer, self._widths)
