"""Leaving out of a transfer the untrained tensors that its receiver has already.

They are compared by their hashes, and not taken on trust, as a forward pass or a callback may write to any of them.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from oxteam.train.core import optimizers
from oxteam.train.core.digests import content_hash
from oxteam.train.core.spec import TrainSpec

Hashes = dict[str, str]  # by name in the model's `state_dict`

_WORTH_HASHING = 1024  # bytes
_LEFT_OUT = "left out"


def tensors(spec: TrainSpec) -> dict[str, torch.Tensor]:
    """The model's parameters and buffers that the optimizer does not move."""
    trained = {p.data_ptr() for p in optimizers.parameters(spec.optimizer) if p.requires_grad and _is_plain(p)}
    plain = ((name, each) for name, each in spec.model.state_dict().items() if _is_plain(each))
    return {name: each for name, each in plain if each.nbytes >= _WORTH_HASHING and each.data_ptr() not in trained}


def hashes(spec: TrainSpec) -> Hashes:
    return {name: content_hash(tensor) for name, tensor in tensors(spec).items()}


def leave_out(state: dict[str, Any], known: Hashes) -> dict[str, Any]:
    """Changes `state`, which is from `TrainSpec.state`."""
    state[_LEFT_OUT] = {name: known[name] for name, each in state["model"].items() if _is_known(each, name, known)}
    for name in state[_LEFT_OUT]:
        del state["model"][name]
    return state


def left_out(state: dict[str, Any]) -> Hashes:
    return dict(state.get(_LEFT_OUT, {}))


def put_back(state: dict[str, Any], receiver: TrainSpec) -> dict[str, Any]:
    if names := left_out(state):
        own = receiver.model.state_dict()
        state["model"].update({name: own[name] for name in names})
    return state


@contextmanager
def emptied(spec: TrainSpec, known: Hashes) -> Iterator[tuple[str, ...]]:
    """For packing the model itself. Yields the names of the parameters that have no values meanwhile."""
    chosen = {name: each for name, each in spec.model.named_parameters() if _is_known(each, name, known)}
    values = {name: parameter.data for name, parameter in chosen.items()}
    try:
        for parameter in chosen.values():
            parameter.data = parameter.new_empty(0)
        yield tuple(chosen)
    finally:
        for name, parameter in chosen.items():
            parameter.data = values[name]


def refill(spec: TrainSpec, names: Iterable[str], earlier: TrainSpec) -> None:
    """On the arrival of one that was `emptied`."""
    values = earlier.model.state_dict()
    for name in names:
        spec.model.get_parameter(name).data = values[name].cpu()


def _is_known(value: Any, name: str, known: Hashes) -> bool:
    return name in known and _is_plain(value) and content_hash(value) == known[name]


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, nn.Parameter)
    return is_tensor and value.layout == torch.strided and not (value.is_quantized or value.is_meta or value.is_nested)
