"""The kernels in a user's own loop."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from oxteam.errors import UserError
from oxteam.ops.cnn import support
from oxteam.ops.cnn.convolution import asks_for_channels_last, try_conv2d
from oxteam.ops.cnn.mode import CpuKernels

Model = TypeVar("Model", bound=nn.Module)


def conv2d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d`, faster on a CPU. As there, the result has channels last if `x` or `weight` has."""
    arguments: Any = x, weight, bias, stride, padding, dilation, groups
    if not support.are_usable() or (y := try_conv2d(*arguments)) is None:
        return F.conv2d(*arguments)
    return y if asks_for_channels_last(x, weight) else y.contiguous()


def accelerate(model: Model) -> Model:
    """Have `model` run its convolutions, BatchNorm and max pooling on oxteam's CPU kernels, and return it.

    Its class, layers, hooks and `state_dict` stay as they are. `del model.forward` undoes this.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(model, torch.jit.ScriptModule) and not isinstance(model.forward, _AcceleratedForward):
        model.forward = _AcceleratedForward(model)
    return model


class _AcceleratedForward:
    """An object and not a closure, so that a copied or pickled model runs its own weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._replaced = model, vars(model).get("forward")

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` follows this."""
        return self._replaced or type(self._model).forward.__get__(self._model)

    @property
    def __code__(self) -> Any:
        """`torch.export` reads this."""
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not support.are_usable():
            return self.__wrapped__(*args, **kwargs)
        with CpuKernels() as kernels:
            outputs = self.__wrapped__(*args, **kwargs)
        kernels.restore_order(outputs)
        return outputs
