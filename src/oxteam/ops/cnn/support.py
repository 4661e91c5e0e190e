"""When the kernels may stand in for torch's own."""

import os
import platform
import sys
from functools import cache
from typing import Any

import torch

from oxteam import jit
from oxteam.errors import UserError
from oxteam.ops import threads
from oxteam.ops.eligibility import is_being_transformed, owns_its_memory

SWITCH = "OXTEAM_CPU_KERNELS"


def are_switched_on() -> bool:
    if (setting := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise UserError(f"{SWITCH} must be 1 (oxteam's kernels) or 0 (torch's own), not {setting!r}.")
    return setting == "1"


def are_usable() -> bool:
    """On this machine, and at this point of the program."""
    return not torch.compiler.is_compiling() and are_switched_on() and _suit_processor() and threads.are_available()


def accepts(*tensors: Any) -> bool:
    """Whether a forward pass on these, of which any but the first may be None, can be ours."""
    if is_being_transformed() or torch.is_autocast_enabled("cpu") or not _is_plain(tensors[0]):
        return False
    # Activation checkpointing repeats the pass later with torch's kernels, and expects the same tensors to be saved.
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        return False
    return all(tensor is None or _is_plain(tensor) for tensor in tensors[1:])


def accepts_gradient(gradient: torch.Tensor) -> bool:
    """Not if it is itself to be differentiated."""
    return not torch.is_grad_enabled() and not is_being_transformed() and _is_plain(gradient)


@cache
def blas_is_slower() -> bool:
    """Intel's MKL, which torch has on x86, runs well below the peak of AMD's processors with AVX-512."""
    return jit.processor()[0].startswith("znver") and jit.vector_bytes() == 64 and torch.backends.mkl.is_available()


def pair(size: Any) -> tuple[int, int] | None:
    """A size as torch takes it, for rows and for columns."""
    sizes = size if isinstance(size, tuple | list) else (size,)
    return (sizes[0], sizes[-1]) if len(sizes) in (1, 2) and all(type(each) is int for each in sizes) else None


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.dtype != torch.float32 or not tensor.is_cpu:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_neg() and owns_its_memory(tensor)


@cache
def _suit_processor() -> bool:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return sys.platform != "darwin"  # there torch has Apple's matrix unit, which NEON cannot match
    return {"+avx2", "+fma"} <= set(jit.processor()[1].split(","))
