"""Computing several micro-batches in one forward pass, which a large GPU needs to be kept busy.

The model sees their inputs joined, and BatchNorm is given each micro-batch's own statistics. The loss still sees one
micro-batch at a time. Anything else that could change the result raises `CannotFuse`, and they are computed apart.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

from oxteam.ops.function_mode import FunctionMode
from oxteam.ops.ghost_norm import ghost_batch_norm
from oxteam.train.core.batchnorm_sync import BufferTracker, RunningRows
from oxteam.train.core.calling import Inputs
from oxteam.train.core.constant_draws import watch_draws
from oxteam.train.core.host_copy import fence
from oxteam.train.core.precision import without_tf32
from oxteam.train.worker.trials import without_zero_weights

CHANGES_BUFFERS = "it changes a parameter, or a buffer that is not BatchNorm's"
_BATCH_NORM = inspect.signature(F.batch_norm)
# Relative differences that rounding can explain. Deep networks amplify it in their gradients, whose bound need only
# catch a backward pass that treats the batch as a whole.
_OUTPUT_BOUND, _GRADIENT_BOUND = 1e-3, 0.1


class CannotFuse(BaseException):
    """Says why, of the model. Not an Exception, so that users' code does not swallow it."""


def require_alike(inputs: Sequence[Inputs], samples: int) -> None:
    trees = [pytree.tree_flatten(each) for each in inputs]
    if samples < 2 or not all(leaves and all(_has_rows(leaf, samples) for leaf in leaves) for leaves, _ in trees):
        raise CannotFuse("its inputs are not tensors with a row for each sample")
    shapes = [(structure, [(leaf.shape, leaf.dtype) for leaf in leaves]) for leaves, structure in trees]
    if any(shape != shapes[0] for shape in shapes):
        raise CannotFuse("its inputs differ in shape")


def forward(model: nn.Module, inputs: Sequence[Inputs], running: RunningRows) -> list[Any]:
    """Each micro-batch's output. Their running statistics are left in the rows of `running`."""
    args, kwargs = pytree.tree_map(lambda *parts: torch.cat(parts), *inputs)
    first = pytree.tree_leaves(inputs[0])[0]
    samples, device = len(first), first.device
    has_drawn = watch_draws(0, device)
    with _NormalizedApart(len(inputs), running):
        leaves, structure = pytree.tree_flatten(model(*args, **kwargs))
    if any(has_drawn()):
        raise CannotFuse("it draws random numbers")
    if not all(leaf is None or _has_rows(leaf, samples * len(inputs)) for leaf in leaves):
        raise CannotFuse("its output does not have a row for each sample")
    parts = [[None] * len(inputs) if leaf is None else leaf.split(samples) for leaf in leaves]
    # Cloned, as autograd would not let a loss change one of several views in place.
    return [structure.unflatten(_cloned([part[at] for part in parts])) for at in range(len(inputs))]


def check(
    model: nn.Module, inputs: Sequence[Inputs], buffers: BufferTracker, take_gradient: Callable[[], list[torch.Tensor]]
) -> None:
    """Try two micro-batches apart and fused, in full precision, and raise `CannotFuse` unless the two ways agree.

    The second is halved, so that a statistic over both, even a maximum, differs from either's own.
    """
    pair = [inputs[0], pytree.tree_map(_halved, inputs[1])]
    try:
        with without_zero_weights(model), without_tf32():
            buffers.others.note_update()
            apart = []
            for args, kwargs in _cloned(pair):
                apart += _backward([model(*args, **kwargs)])
                snapshot = buffers.take_changes()
                fence(apart[0].device)()
                if snapshot and snapshot.changes_others():
                    raise CannotFuse(CHANGES_BUFFERS)
            gradient, outputs = take_gradient(), forward(model, pair, buffers.running_rows(len(pair)))
            version, fused = buffers.version(), _backward(outputs)
        if buffers.version() != version:
            raise CannotFuse("it runs BatchNorm again in its backward pass")
        if not all(_close(*both, _OUTPUT_BOUND) for both in zip(fused, apart, strict=True)):
            raise CannotFuse("one sample's output depends on the others")
        noise = _OUTPUT_BOUND * max(float(each.norm()) for each in gradient)  # some are zero but for rounding
        if not all(_close(*both, _GRADIENT_BOUND, noise) for both in zip(take_gradient(), gradient, strict=True)):
            raise CannotFuse("one sample's gradient depends on the others")
    except Exception as error:  # a real fault shows again when the micro-batches are computed apart
        raise CannotFuse(f"it fails on a trial batch: {error}") from error
    finally:
        take_gradient()
        buffers.others.note_update()
        buffers.take_changes()


class _NormalizedApart(FunctionMode):
    """Catches the function and not the layers, as libraries' subclasses of BatchNorm have their own `forward`."""

    def __init__(self, groups: int, running: RunningRows) -> None:
        super().__init__()
        self._groups, self._running = groups, running

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is not F.batch_norm:
            return func(*args, **kwargs)
        bound = _BATCH_NORM.bind(*args, **kwargs)
        bound.apply_defaults()
        x, mean, _, weight, bias, training, momentum, eps = bound.args
        if not training:
            return func(*bound.args)
        running = None if mean is None else self._running.of_layer(mean)
        if len(x) % self._groups or x.numel() <= self._groups * x.shape[1] or (mean is not None and running is None):
            raise CannotFuse("its batch normalisation cannot be cut into micro-batches")
        return ghost_batch_norm(x, self._groups, running, weight, bias, momentum, eps)


def _has_rows(leaf: Any, rows: int) -> bool:
    plain = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested
    return plain and leaf.shape[:1] == (rows,)


def _cloned(values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, values)


def _halved(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bool:
        return tensor
    return tensor / 2 if tensor.is_floating_point() else tensor - tensor // 2  # a mask's ones stay ones


def _backward(outputs: Sequence[Any]) -> list[torch.Tensor]:
    """Send fixed noise back from each micro-batch's output. Returns the output's tensors."""
    tensors, total = [], torch.zeros(())
    for output in outputs:
        noise = torch.Generator().manual_seed(0)
        for leaf in (leaf for leaf in pytree.tree_leaves(output) if leaf is not None):
            tensors.append(leaf.detach())
            if leaf.requires_grad:
                total = total + (leaf * torch.randn(leaf.shape, generator=noise).to(leaf)).sum()
    total.backward()
    return tensors


def _close(actual: torch.Tensor, expected: torch.Tensor, bound: float, noise: float = 0.0) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point():
        return actual.equal(expected)
    return bool((actual - expected).norm() <= bound * expected.norm() + noise)
