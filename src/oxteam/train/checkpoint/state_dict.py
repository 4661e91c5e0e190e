"""Versioned safetensors files, and nested Python values stored in them without pickle."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from oxteam import storage
from oxteam.errors import UserError

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"counter": Counter, "dict": dict}


def write(path: Path, tensors: Mapping[str, torch.Tensor], header: Mapping[str, Any]) -> None:
    """Write atomically. `header` is JSON, and holds the format's `version`."""
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        plain[name] = tensor.detach().cpu().contiguous()
        if (memory := plain[name].untyped_storage().data_ptr()) in seen:  # safetensors refuses tied weights
            plain[name] = plain[name].clone()
        seen.add(memory)
    with storage.replacing(path) as draft:
        try:
            save_file(plain, draft, metadata={"format": "pt", "oxteam": json.dumps(header)})
        except SafetensorError as error:
            if code := re.search(r"(?:os error|code:) (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise


def read(path: Path, newest_version: int) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads(file.metadata()["oxteam"])
            storage.check_version(path, header["version"], newest_version)
            # Copied, as a file that is still mapped cannot be replaced on Windows.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, header  # noqa: SIM118
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise storage.damaged(path, error) from error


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
