"""Whether compiled code may work on a tensor's memory directly, out of torch's sight."""

import torch
from torch.autograd import forward_ad


def is_being_transformed() -> bool:
    """By vmap, forward-mode differentiation or tracing, none of which can follow a kernel."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch._C._is_tracing()


def owns_its_memory(x: torch.Tensor) -> bool:
    ordinary = type(x) is torch.Tensor or type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return ordinary and torch._C._has_storage(x) and not torch._C._len_torch_dispatch_stack()
