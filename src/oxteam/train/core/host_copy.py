"""Copies between the host and a GPU that wait for neither, so that the host can keep the GPU's queue full."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def download(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` on the host. Its values may be read only after waiting on a `fence` that was made later."""
    return tensor.detach().to("cpu", non_blocking=tensor.is_cuda)


def fence(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work that is queued on `device` now, and for none that is queued later."""
    if device.type != "cuda":
        return lambda: None  # `download` has waited already
    event: Any = torch.cuda.current_stream(device).record_event()
    wait: Callable[[], None] = event.synchronize
    return wait


def pin(batch: Any) -> Any:
    """`batch` with its tensors in the page-locked memory from which a GPU can copy by itself."""
    return pytree.tree_map_only(torch.Tensor, lambda leaf: leaf.pin_memory() if _can_pin(leaf) else leaf, batch)


def upload(batch: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if device.type == "cuda" and isinstance(leaf, torch.Tensor) and _can_pin(leaf):
            return leaf.pin_memory().to(device, non_blocking=True)
        if device.type == "mps" and isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64:
            return leaf.to(device, torch.float32)  # it has no float64; a model that needs it runs on the CPU
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return batch if device.type == "cpu" else pytree.tree_map(move, batch)


def _can_pin(tensor: torch.Tensor) -> bool:
    # An expanded tensor has a stride of 0, and torch cannot copy into one like it.
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and all(tensor.stride())
