"""From rows of a dataset to a loss and its weight."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from oxteam.errors import UserError, some
from oxteam.train.core.host_copy import download
from oxteam.train.core.spec import TrainSpec

_TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_WEIGHTED_LOSSES = {
    loss: {name: each.default for name, each in inspect.signature(loss).parameters.items()}
    for loss in (F.cross_entropy, F.nll_loss)
}
_PLAIN_LOSSES = {
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.kl_div,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
}


Number = float | torch.Tensor  # a tensor of one number stays on its device until the end of the step


class InexactLossWarning(UserWarning):
    pass


@dataclass(frozen=True)
class Figures:
    """A micro-batch's loss and what its means were divided by, on their way to the host. Read them after a fence."""

    loss: Number
    weight: Number
    denominators: list[Number]
    samples: int
    has_plain_term: bool

    def read(self) -> tuple[float, float]:
        """The loss times its weight, and the weight."""
        weight, denominators = float(self.weight), {float(each) for each in self.denominators}
        # Terms can share one weight only if their denominators keep in proportion from micro-batch to micro-batch.
        uneven = any(denominator % self.samples or not denominator for denominator in denominators)
        if uneven and (self.has_plain_term or len(denominators) > 1):
            warnings.warn(
                "The loss adds means that have different denominators (class weights or ignored targets), so its "
                "gradient only approximates a whole batch's. Slices are weighted by the first cross-entropy term; "
                "return (loss, weight) to choose.",
                InexactLossWarning,
                stacklevel=1,
            )
        return (float(self.loss) * weight if weight else 0.0), weight

    def is_void(self) -> bool:
        """Whether the loss was a mean over nothing, which has no gradient."""
        return not float(self.weight) and not math.isfinite(self.loss)


@dataclass(frozen=True)
class ForwardResult:
    loss: torch.Tensor | None  # a mean
    weight: Number  # what that mean was divided by
    figures: Figures
    output: Any
    target: Any
    may_be_void: bool = False  # the user's own weight may be 0, and their loss then 0/0


def evaluate(spec: TrainSpec, batch: Any, samples: int) -> ForwardResult:
    """Run the user's step function, or their model and loss, on `batch`."""
    if spec.step is not None:
        return _watch(partial(spec.step, spec.model, batch), samples, None, None)
    if spec.loss is None:
        return ForwardResult(None, samples, Figures(0.0, samples, [], samples, False), spec.model(batch), None)
    (args, kwargs), target = split(spec.model, batch)
    return score(spec, spec.model(*args, **kwargs), target, samples)


def score(spec: TrainSpec, output: Any, target: Any, samples: int) -> ForwardResult:
    assert spec.loss is not None
    return _watch(partial(spec.loss, output, target), samples, output, target)


def _watch(compute: Callable[[], Any], samples: int, output: Any, target: Any) -> ForwardResult:
    with _Denominators() as watcher:
        answer = compute()
    if isinstance(answer, tuple) and len(answer) == 2:
        answer = {"loss": answer[0], "weight": answer[1]}
    elif not isinstance(answer, Mapping):
        answer = {"loss": answer}
    loss = answer.get("loss")
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UserError(f"The loss must be a tensor of one number, the mean over its samples; found {found}.")
    stated = "weight" in answer
    weights = [answer["weight"]] if stated else watcher.denominators or [samples]
    on_host = [download(each) if torch.is_tensor(each) else float(each) for each in weights]
    figures = Figures(download(loss), on_host[0], [] if stated else on_host, samples, watcher.has_plain_term)
    weight = weights[0].detach() if torch.is_tensor(weights[0]) else float(weights[0])
    return ForwardResult(loss, weight, figures, answer.get("output", output), answer.get("target", target), stated)


def split(model: nn.Module, batch: Any) -> tuple[tuple[tuple[Any, ...], dict[str, Any]], Any]:
    """The model's positional and named arguments, and the target."""
    if isinstance(batch, Mapping) and (key := next((key for key in _TARGET_KEYS if key in batch), None)):
        inputs, target = {name: value for name, value in batch.items() if name != key}, batch[key]
    elif isinstance(batch, list | tuple) and len(batch) == 2:
        inputs, target = batch
    elif isinstance(batch, list | tuple) and len(batch) > 2:
        return (tuple(batch[:-1]), {}), batch[-1]
    else:
        raise UserError(
            f"Cannot tell inputs from targets. Have the dataset give (input, target), or a dict with one of the keys "
            f"{some(_TARGET_KEYS)}; or pass step=function(model, batch) in place of loss."
        )
    if isinstance(inputs, Mapping):
        if _takes_by_name(model, inputs):
            return ((), dict(inputs)), target
        if len(inputs) == 1 and isinstance(batch, Mapping):
            return (tuple(inputs.values()), {}), target
    return ((inputs,), {}), target


def _takes_by_name(model: nn.Module, inputs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**inputs)
    except (TypeError, ValueError):
        return False
    return True


class _Denominators(TorchFunctionMode):
    """Sees what a loss divides by, however it is wrapped. Class weights and ignored targets change that."""

    def __init__(self) -> None:
        super().__init__()
        self.denominators: list[Number] = []
        self.has_plain_term = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _WEIGHTED_LOSSES:
            self.has_plain_term |= func in _PLAIN_LOSSES
            return func(*args, **(kwargs or {}))
        defaults = _WEIGHTED_LOSSES[func]
        given = defaults | dict(zip(defaults, args, strict=False)) | (kwargs or {})
        if given["weight"] is not None:  # a closure's tensor stays on the CPU when the model moves
            given["weight"] = given["weight"].to(given["input"].device, non_blocking=given["input"].is_cuda)
        if given["reduction"] == "sum":
            warnings.warn(
                "The loss uses reduction='sum'. It must come out as a mean over its samples: if you divide it by "
                "anything but their number, return (loss, that divisor).",
                InexactLossWarning,
                stacklevel=1,
            )
        if given["reduction"] != "mean":
            return func(**given)
        self.denominators.append(denominator := _denominator(given))
        if not torch.is_tensor(denominator):
            return func(**given) if denominator else given["input"].flatten()[:0].sum()
        # With nothing to average, torch's loss is 0/0, and with class weights so is its gradient. Both become 0.
        counts = denominator != 0
        if given["weight"] is not None:
            given["input"] = given["input"].where(counts, 0)
        return func(**given).where(counts, 0)


def _denominator(given: Mapping[str, Any]) -> Number:
    scores, target, class_weights = given["input"], given["target"], given["weight"]
    if target.is_floating_point():  # class probabilities: a plain mean over positions
        return float(scores.numel() // scores.shape[min(1, scores.ndim - 1)])
    counted = target != given["ignore_index"]
    if class_weights is not None:
        # Clamped, so that a target out of range gets the loss's own message.
        counted = class_weights[target.long().clamp(0, len(class_weights) - 1)].where(counted, 0)
    total: torch.Tensor = counted.sum()
    return total
