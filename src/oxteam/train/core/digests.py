"""Short summaries of weights, to compare in their stead."""

import hashlib
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oxteam.train.core.precision import widen

_CHUNK = 2**20


@torch.no_grad()
def approximate(parameters: Iterable[torch.Tensor]) -> NDArray[np.float64]:
    """A row for each: its sum and its norm, which rounding moves only a little."""
    rows = []
    for parameter in parameters:
        values = torch.view_as_real(parameter) if parameter.is_complex() else _stored(parameter)
        chunks = (widen(each) if each.is_floating_point() else each.float() for each in values.flatten().split(_CHUNK))
        rows.append(torch.stack([torch.stack([each.sum(), each.square().sum()]) for each in chunks]).sum(0))
    digest = np.array([row.tolist() for row in rows], dtype=np.float64).reshape(-1, 2)
    digest[:, 1] **= 0.5
    return digest


def exact(value: Any) -> Any:
    """Of a tensor. Anything else stands for itself."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return value.shape, zlib.crc32(_bytes(value))


def content_hash(tensor: torch.Tensor) -> str:
    """Slower than `exact`, and safe to name a tensor by."""
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(_bytes(tensor))
    return digest.hexdigest()


def _bytes(tensor: torch.Tensor) -> Any:
    flat = _stored(tensor.detach()).cpu().flatten().contiguous()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_quantized:
        return tensor.int_repr()
    return tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
