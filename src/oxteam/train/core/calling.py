"""How a model is called on a batch, and how its answer is read."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from oxteam.errors import UserError, is_out_of_memory, some

T = TypeVar("T")
Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # the model's positional and named arguments

_TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_CACHES = ("past_key_values", "cache_params", "cache")  # of a language model: large, and of no use to a metric
_NO_OWN_LOSS = "Pass either loss=function(output, target) or step=function(model, batch)"


class BySample(list[Any]):
    """Outputs or targets with an entry for each sample, as a detection model's have."""


class NoLoss:
    """In place of the loss of a model that gives none in evaluation mode."""


def split(model: nn.Module, batch: Any) -> tuple[Inputs, Any]:
    """The model's arguments, and the target."""
    if isinstance(batch, Mapping) and (key := _target_key(batch)):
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
        if _takes(model, (), inputs):
            return ((), dict(inputs)), target
        if len(inputs) == 1 and isinstance(batch, Mapping):
            return (tuple(inputs.values()), {}), target
    return ((inputs,), {}), target


def target_of(batch: Any) -> Any:
    """None if it cannot be told."""
    if isinstance(batch, Mapping):
        return batch[key] if (key := _target_key(batch)) else None
    return batch[-1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def with_logits_if_need_be(function: Callable[[Any, Any], T], output: Any, target: Any) -> T:
    """Call a loss or a metric, which may be written for a Hugging Face model's whole output, or for its logits."""
    if isinstance(output, torch.Tensor) or getattr(output, "logits", None) is None:
        return function(output, target)
    try:
        return function(output, target)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return function(output.logits, target)


def sum_of_losses(answer: Any) -> torch.Tensor | None:
    """Of a dict of them, as a detection model gives. None for anything else."""
    terms = list(answer.values()) if isinstance(answer, Mapping) else []
    return sum(terms[1:], terms[0]) if terms and all(map(is_one_number, terms)) else None


def is_one_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


def own_loss(model: nn.Module, batch: Any) -> dict[str, Any]:
    """The step function of a model that is given the targets, and computes its loss itself."""
    args, kwargs = _with_targets(model, batch)
    if not _takes(model, args, kwargs):
        raise UserError(f"{_NO_OWN_LOSS}. With neither, the model is given the whole batch, which it does not take.")
    output, target = model(*args, **kwargs), target_of(batch)
    if isinstance(output, Mapping):
        loss = output["loss"] if "loss" in output else sum_of_losses(output)
        if any(key in output for key in _CACHES):
            output = type(output)(**{key: each for key, each in output.items() if key not in _CACHES})
    else:
        loss = output[0] if isinstance(output, tuple) and output else getattr(output, "loss", output)
    if not is_one_number(loss):
        if model.training:
            raise UserError(f"The model returned no loss. Is there a label in its batch? {_NO_OWN_LOSS} otherwise.")
        loss = NoLoss
    if isinstance(target, list | tuple) and all(isinstance(each, Mapping) for each in target):
        output, target = BySample(output) if isinstance(output, list) else output, BySample(target)
    return {"loss": loss, "output": output, "target": target}


def _with_targets(model: nn.Module, batch: Any) -> Inputs:
    parameters = _parameters(model)
    if isinstance(batch, Mapping):
        key = _target_key(batch)
        named = {"labels" if name == key and name not in parameters else name: each for name, each in batch.items()}
        named = named if "labels" in parameters else dict(batch)
        # Columns such as the raw text are left out.
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        kept = {n: each for n, each in named.items() if n in parameters or (takes_any and torch.is_tensor(each))}
        return ((), kept) if kept else ((batch,), {})
    if isinstance(batch, list | tuple) and len(batch) > 1 and "labels" in parameters:
        if isinstance(batch[0], Mapping):
            return (), {**batch[0], "labels": batch[-1]}
        return tuple(batch[:-1]), {"labels": batch[-1]}
    return tuple(batch) if isinstance(batch, list | tuple) else (batch,), {}


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Those of `forward`; or, in a wrapper that passes any arguments on, those of the first module that names some."""
    for module in model.modules():
        parameters = inspect.signature(module.forward).parameters
        if any(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values()):
            break
    return parameters


def _target_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in _TARGET_KEYS if key in batch), None)


def _takes(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True
