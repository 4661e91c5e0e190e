"""Nested Python values as JSON plus tensors, so that a checkpoint needs no pickle."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from oxteam.errors import UserError

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"counter": Counter, "dict": dict}


def flatten(value: Any, tensors: dict[str, torch.Tensor], where: str = "") -> Any:
    """Turn `value` into JSON, moving its arrays into `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        name = f"{where}#{len(tensors)}" if where in tensors else where
        if isinstance(value, np.ndarray):
            tensors[name] = torch.tensor(value)
            return {"array": name}
        tensors[name] = value.to_dense()
        return {"sparse" if value.is_sparse else "tensor": name}
    for kind, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            pairs = value.items()
            return {kind: [[flatten(key, tensors), flatten(item, tensors, f"{where}/{key}")] for key, item in pairs]}
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {kind: [flatten(item, tensors, f"{where}/{at}") for at, item in enumerate(value)]}  # type: ignore[arg-type]
    raise UserError(
        f"A checkpoint cannot hold the {type(value).__name__} at {where}, as it uses no pickle. "
        "Have state_dict() return only numbers, text, tensors, and lists and dicts of them."
    )


def unflatten(stored: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({unflatten(key, tensors): unflatten(item, tensors) for key, item in content})
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](unflatten(item, tensors) for item in content)
    tensor = tensors[content]
    return tensor.numpy() if kind == "array" else tensor.to_sparse(1) if kind == "sparse" else tensor
