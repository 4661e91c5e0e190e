"""Mixed precision: which 16-bit type a run computes in, if any. Weights and the sum of gradients keep their own."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from oxteam.errors import UserError

AUTO, FULL = "auto", "32"
_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # the better first: bf16 cannot overflow
_CPU_FEATURES = {"bf16": ("avx512bf16", "amx-bf16", "bf16"), "fp16": ("amx-fp16",)}
_CUDA_CAPABILITY = {"bf16": 8, "fp16": 7}  # the first generations whose tensor cores take them


def parse_precision(precision: object) -> str:
    if str(precision) not in (AUTO, FULL, *_TYPES):
        raise UserError(f"precision must be 'auto', 32, 'bf16' or 'fp16', not {precision!r}.")
    return str(precision)


def native(device: torch.device) -> frozenset[str]:
    """The 16-bit types in which `device` multiplies faster than in float32."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return frozenset(name for name in _TYPES if generation >= _CUDA_CAPABILITY[name])
    if device.type == "cpu":
        from llvmlite.binding import get_host_cpu_features

        features = get_host_cpu_features()
        return frozenset(name for name in _TYPES if any(features.get(each) for each in _CPU_FEATURES[name]))
    return frozenset()


def choose(devices: Collection[tuple[str, Collection[str]]], allow_fp16: bool) -> str:
    """What "auto" means, given each device and its native types. Any GPUs decide, as they do nearly all the work."""
    deciding = [types for device, types in devices if device != "cpu"] or [types for _, types in devices]
    allowed = (name for name in _TYPES if allow_fp16 or name != "fp16")
    return next((name for name in allowed if all(name in types for types in deciding)), FULL)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _TYPES[precision]) if precision in _TYPES else nullcontext()


@contextmanager
def without_tf32() -> Iterator[None]:
    matmul = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, benchmark=False, allow_tf32=False):
            yield
    finally:
        torch.set_float32_matmul_precision(matmul)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """float32 in place of a 16-bit type, which NumPy and scikit-learn take badly or not at all."""
    return tensor.float() if tensor.dtype in _TYPES.values() else tensor
