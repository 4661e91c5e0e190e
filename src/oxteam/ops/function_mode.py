"""Catching calls of torch's functions, with all their arguments."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class FunctionMode(TorchFunctionMode):
    """Under any mode, torch's `l1_loss` leaves its `weight` behind, and would silently compute another loss."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.l1_loss and "weight" not in kwargs and not torch.compiler.is_compiling():
            frame: Any = sys._getframe()
            while frame and frame.f_code is not func.__code__:
                frame = frame.f_back
            if frame and (weight := frame.f_locals.get("weight")) is not None:
                kwargs = kwargs | {"weight": weight}
        return self.call(func, args, kwargs)

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
