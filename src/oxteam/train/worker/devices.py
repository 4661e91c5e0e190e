"""The device that a worker computes on."""

import warnings
from contextlib import suppress

import torch

from oxteam.errors import UserError
from oxteam.team.system import resources


def choose(wish: str | None, slot: int, needs_float64: bool) -> torch.device:
    """The device wished for, or else the best that works. A machine's workers take its GPUs in turn."""
    name = wish or "cpu"
    if wish in (None, "cuda") and torch.cuda.is_available():
        name = f"cuda:{slot % torch.cuda.device_count()}"
    elif wish is None and torch.backends.mps.is_available() and not needs_float64:
        name = "mps"
    elif wish == "mps" and needs_float64:
        warnings.warn("An Apple GPU has no float64, which this model uses. Using the CPU.", stacklevel=1)
        name = "cpu"
    try:
        device = torch.device(name)
        torch.ones(1, device=device).add(1).item()  # an old card is listed, but fails on its first kernel
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = f"The device {name!r} cannot be used: {str(error).splitlines()[0]}"
        if wish is not None:
            raise UserError(f"{problem}. Choose another, such as cpu.") from error
        warnings.warn(f"{problem}. Using the CPU.", stacklevel=1)
        return torch.device("cpu")
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    return device


def seed(device: torch.device, number: int) -> None:
    if device.type != "cpu":
        with suppress(AttributeError):
            torch.get_device_module(device).manual_seed(number)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    if device.type == "mps":
        return min(resources.free_memory(), torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return resources.free_memory()
