"""A user's own model, from `--workload FILE.py:FUNCTION`. It is built once, here, and a copy goes to each device."""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from oxteam.bench.config import OwnModel
from oxteam.errors import UserError
from oxteam.train.core import calling
from oxteam.train.core.serialization import pack

_WANTED = (
    "It must return (model, batch, loss): a torch.nn.Module, one batch, and a function of (output, target) or None."
)


def load(spec: str) -> OwnModel:
    """Errors in the user's own code keep their tracebacks."""
    place, _, name = spec.rpartition(":")
    if not (file := Path(place)).is_file():
        raise UserError(f"--workload {spec}: there is no file {file}.")
    sys.path.insert(0, str(file.resolve().parent))  # as Python would for a script
    if not callable(function := runpy.run_path(place).get(name)):
        raise UserError(f"--workload {spec}: {file} has no function called {name}.")
    match function():
        case (nn.Module() as model, batch, loss) if loss is None or callable(loss):
            pass
        case returned:
            kinds = [type(part).__name__ for part in (returned if isinstance(returned, tuple) else [returned])]
            raise UserError(f"{spec} returned ({', '.join(kinds)}). {_WANTED}")
    step = partial(_step, loss) if loss else calling.own_loss
    if not (sizes := [len(tensor) for tensor in _tensors(calling.target_of(batch)) + _tensors(batch) if tensor.ndim]):
        raise UserError(f"The batch of {spec} holds no tensor. {_WANTED}")
    if not calling.is_one_number(value := step(model.train(), batch)["loss"]) or not value.requires_grad:
        raise UserError(f"The loss of {spec} must be one number that depends on the model's trainable parameters.")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return OwnModel(f"{file.name}:{name}", sizes[0], parameters, pack((model, batch, step)).tobytes())


def _step(loss: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> dict[str, Any]:
    (args, kwargs), target = calling.split(model, batch)
    return {"loss": calling.with_logits_if_need_be(loss, model(*args, **kwargs), target)}


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
