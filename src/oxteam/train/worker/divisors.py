"""Seeing what a loss divides by, however it is wrapped. A slice's weight in its batch is that divisor."""

import inspect
import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from oxteam.ops.function_mode import FunctionMode
from oxteam.train.core.findings import Site

Number = float | torch.Tensor  # a tensor of one number stays on its device until the end of the step

# Each of torch's losses, with its arguments' defaults.
_LOSSES = {
    function: {name: each.default for name, each in parameters.items()}
    for title, function in vars(F).items()
    if title[0] != "_"
    and inspect.isfunction(function)
    and "reduction" in (parameters := inspect.signature(function).parameters)
}
_BY_CLASS = {loss for loss, arguments in _LOSSES.items() if "ignore_index" in arguments}
_BY_ROW = {
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    F.multilabel_soft_margin_loss,
    F.cosine_embedding_loss,
    F.triplet_margin_loss,
    F.triplet_margin_with_distance_loss,
}
_GARBAGE_WHEN_EMPTY = {F.multi_margin_loss, F.multilabel_margin_loss}  # torch returns memory that it never wrote
_MEANS = {torch.mean, torch.Tensor.mean}
_DIVISIONS = {torch.div, torch.Tensor.div, torch.Tensor.div_, torch.Tensor.__truediv__, torch.Tensor.__itruediv__}
_WATCHED = {*_LOSSES, *_MEANS, *_DIVISIONS}
_LIBRARIES = "torch.", __name__, FunctionMode.__module__  # whose frames lie between the user's code and this


class Divisor(NamedTuple):
    value: Number
    is_torch_loss: bool
    has_gradient: bool
    may_be_void: bool = False  # if it is 0, the result and its gradient are NaN


class Divisors(FunctionMode):
    """Of torch's losses, of means, and of divisions that give one number. A mean over nothing becomes 0."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Site, Divisor] = {}
        self._calls: Counter[tuple[str, int]] = Counter()

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func not in _WATCHED or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func in _LOSSES:
            return self._loss(func, _LOSSES[func] | dict(zip(_LOSSES[func], args, strict=False)) | kwargs)
        result = func(*args, **kwargs)
        if not (args and torch.is_tensor(args[0]) and torch.is_tensor(result) and result.numel() == 1):
            return result
        if func in _MEANS:
            self._note(Divisor(float(args[0].numel()), False, result.requires_grad))
            return result if args[0].numel() else args[0].sum().reshape(result.shape)
        if len(args) == 2 and not result.is_complex():
            is_count = result.requires_grad and not getattr(args[1], "requires_grad", False)
            self._note(Divisor(_count(args[1], result), False, is_count, may_be_void=True))
        return result

    def _loss(self, func: Callable[..., Any], given: dict[str, Any]) -> Any:
        scores = next(iter(given.values()))
        if (weights := given.get("weight")) is not None:  # a closure's tensor stays on the CPU when the model moves
            given["weight"] = weights.to(scores.device, non_blocking=scores.is_cuda)
        is_legacy_sum = False in (given.get("size_average"), given.get("reduce"))
        if func in _GARBAGE_WHEN_EMPTY and not scores.numel() and given["reduction"] == "sum":
            return scores.sum()
        if given["reduction"] not in ("mean", "batchmean") or is_legacy_sum:
            return func(**given)
        divisor = _divisor(func, scores, given)
        if not torch.is_tensor(divisor):
            result = func(**given) if divisor else scores.flatten()[:0].sum()
        else:
            # With nothing to average, torch's loss is 0/0, and with weights so is its gradient. Both become 0.
            counts = divisor != 0
            if weights is not None:
                given["input"] = scores.where(counts, 0)
            result = func(**given).where(counts, 0)
        self._note(Divisor(divisor, True, result.requires_grad))
        return result

    def _note(self, divisor: Divisor) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            frame = frame.f_back
        line = frame.f_code.co_name, frame.f_lineno
        self._calls[line] += 1
        self.found[(*line, self._calls[line])] = divisor


def _count(divisor: Any, quotient: torch.Tensor) -> Number:
    """Where there is nothing to count, users divide by 1 or by a tiny number, so as not to divide by 0."""
    if not torch.is_tensor(divisor) and not 0 < divisor <= 1:
        return float(divisor)
    count = torch.as_tensor(divisor, device=quotient.device).detach().reshape(())
    return count.where((count > 1) | (quotient.detach().reshape(()) != 0), 0)


def _divisor(func: Callable[..., Any], scores: torch.Tensor, given: Mapping[str, Any]) -> Number:
    if func in _BY_CLASS:
        return _weight_of_targets(given)
    if func is F.ctc_loss:
        return float(scores.shape[1] if scores.ndim == 3 else 1)
    if given["reduction"] == "batchmean":
        return float(scores.shape[0] if scores.ndim else 1)
    if func in (F.mse_loss, F.l1_loss) and given.get("weight") is not None:
        return given["weight"].detach().sum()  # type: ignore[no-any-return]
    if func in _BY_ROW:
        return float(scores.shape[:-1].numel())
    return float(math.prod(np.broadcast_shapes(scores.shape, list(given.values())[1].shape)))


def _weight_of_targets(given: Mapping[str, Any]) -> Number:
    target, class_weights = given["target"], given["weight"]
    if target.is_floating_point():  # class probabilities: a plain mean over positions
        return float(target.numel() // max(1, target.shape[min(1, target.ndim - 1)]))
    counted = target != (-100 if given["ignore_index"] is None else given["ignore_index"])
    if class_weights is None and counted.is_cpu:  # nothing is waited for, and a number is cheaper than a tensor
        return float(counted.sum())
    if class_weights is not None:
        # Clamped, so that a target out of range gets the loss's own message.
        counted = class_weights[target.long().clamp(0, len(class_weights) - 1)].where(counted, 0)
    total: torch.Tensor = counted.sum()
    return total
