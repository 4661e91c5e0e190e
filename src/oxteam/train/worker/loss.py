"""From rows of a dataset to a loss and its weight."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from oxteam.errors import UserError, some
from oxteam.train.core.spec import TrainSpec

_TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_WEIGHTED_LOSSES = {loss: inspect.signature(loss) for loss in (F.cross_entropy, F.nll_loss)}
_PLAIN_LOSSES = {
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.kl_div,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
}


@dataclass(frozen=True)
class ForwardResult:
    loss: torch.Tensor | None  # a mean
    weight: float  # what that mean was divided by
    output: Any
    target: Any


class InexactLossWarning(UserWarning):
    pass


def evaluate(spec: TrainSpec, batch: Any, samples: int) -> ForwardResult:
    """Run the user's step function, or their model and loss, on `batch`."""
    watcher = _Denominators(samples)
    if spec.step is not None:
        output = target = None
        with watcher:
            answer = spec.step(spec.model, batch)
    elif spec.loss is not None:
        output, target = _forward(spec.model, batch)
        with watcher:
            answer = spec.loss(output, target)
    else:
        return ForwardResult(None, samples, spec.model(batch), None)

    if isinstance(answer, tuple) and len(answer) == 2:
        answer = {"loss": answer[0], "weight": answer[1]}
    elif not isinstance(answer, Mapping):
        answer = {"loss": answer}
    loss = answer.get("loss")
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UserError(f"The loss must be a tensor of one number, the mean over its samples; found {found}.")
    weight = float(answer["weight"]) if "weight" in answer else watcher.weight()
    return ForwardResult(loss, weight, answer.get("output", output), answer.get("target", target))


def _forward(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and (key := next((key for key in _TARGET_KEYS if key in batch), None)):
        inputs, target = {name: value for name, value in batch.items() if name != key}, batch[key]
    elif isinstance(batch, list | tuple) and len(batch) == 2:
        inputs, target = batch
    elif isinstance(batch, list | tuple) and len(batch) > 2:
        return model(*batch[:-1]), batch[-1]
    else:
        raise UserError(
            f"Cannot tell inputs from targets. Have the dataset give (input, target), or a dict with one of the keys "
            f"{some(_TARGET_KEYS)}; or pass step=function(model, batch) in place of loss."
        )
    if isinstance(inputs, Mapping):
        if _takes_by_name(model, inputs):
            return model(**inputs), target
        if len(inputs) == 1 and isinstance(batch, Mapping):
            return model(*inputs.values()), target
    return model(inputs), target


def _takes_by_name(model: nn.Module, inputs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**inputs)
    except (TypeError, ValueError):
        return False
    return True


class _Denominators(TorchFunctionMode):
    """Sees what a loss divides by, however it is wrapped. Class weights and ignored targets change that."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        self._denominators: list[float] = []
        self._has_plain_term = False

    def weight(self) -> float:
        weight = self._denominators[0] if self._denominators else self._samples
        # Terms can share one weight only if their denominators keep in proportion from micro-batch to micro-batch.
        uneven = {denominator for denominator in self._denominators if denominator % self._samples or not denominator}
        if uneven and (self._has_plain_term or len(set(self._denominators)) > 1):
            warnings.warn(
                "The loss adds means that have different denominators (class weights or ignored targets), so its "
                "gradient only approximates a whole batch's. Slices are weighted by the first cross-entropy term; "
                "return (loss, weight) to choose.",
                InexactLossWarning,
                stacklevel=1,
            )
        return weight

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _WEIGHTED_LOSSES:
            self._has_plain_term |= func in _PLAIN_LOSSES
            return func(*args, **(kwargs or {}))
        bound = _WEIGHTED_LOSSES[func].bind(*args, **(kwargs or {}))
        bound.apply_defaults()
        given = bound.arguments
        if given["weight"] is not None:  # a closure's tensor stays on the CPU when the model moves
            given["weight"] = given["weight"].to(given["input"].device)
        loss = func(**given)
        if given["reduction"] == "sum":
            warnings.warn(
                "The loss uses reduction='sum'. It must come out as a mean over its samples: if you divide it by "
                "anything but their number, return (loss, that divisor).",
                InexactLossWarning,
                stacklevel=1,
            )
        if given["reduction"] != "mean":
            return loss
        self._denominators.append(_denominator(given))
        return loss if self._denominators[-1] else given["input"].flatten()[:0].sum()  # 0, where torch gives 0/0


def _denominator(given: Mapping[str, Any]) -> float:
    scores, target, class_weights = given["input"], given["target"], given["weight"]
    if target.is_floating_point():  # class probabilities: a plain mean over positions
        return float(scores.numel() // scores.shape[min(1, scores.ndim - 1)])
    counted = target[target != given["ignore_index"]]
    return float(counted.numel() if class_weights is None else class_weights[counted.long()].sum())
