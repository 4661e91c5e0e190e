"""Sending a model's calls to the kernels, without changing the model.

It catches torch's functions and not its layers, as libraries' layers have their own `forward`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

from oxteam.ops.cnn import support
from oxteam.ops.cnn.batch_norm import Normalized, try_batch_norm
from oxteam.ops.cnn.batch_norm_kernels import Activation
from oxteam.ops.cnn.convolution import asks_for_channels_last, try_conv2d, try_linear
from oxteam.ops.cnn.pooling import try_max_pool2d
from oxteam.ops.function_mode import FunctionMode

_WIDEST_FILTER = 11  # a wider one is a transformer's patch embedding
_LARGE_MATRIX = 2**15
_VIEWS: dict[Any, Any] = {torch.Tensor.view: torch.Tensor.reshape, torch.Tensor.view_as: torch.Tensor.reshape_as}
_COPIES = {*_VIEWS.values(), torch.reshape, torch.flatten, torch.Tensor.flatten, torch.Tensor.contiguous}  # if need be
# What these share with their input, or which random number goes where, depends on its order in memory.
_LAYOUT_DEPENDENT = {
    *_VIEWS,
    *_COPIES,
    torch.as_strided,
    torch.Tensor.as_strided,
    torch.rand_like,
    torch.randn_like,
    F.dropout,
}


def may_gain(model: nn.Module) -> bool:
    """Others are spared the mode, which slows every call a little, and switches off torch's own fused attention."""
    weights = [each for each in model.parameters() if each.is_cpu and not nn.parameter.is_lazy(each)]
    if any(each.ndim == 4 and max(each.shape[2:]) <= _WIDEST_FILTER for each in weights):
        return True
    has_attention = any(isinstance(module, nn.MultiheadAttention) for module in model.modules())
    is_large = any(each.ndim == 2 and each.numel() >= _LARGE_MATRIX for each in weights)
    return is_large and not has_attention and support.blas_is_slower()


def _is_channels_last(x: Any) -> bool:
    """As opposed to torch's default order. A tensor with one channel or one pixel is in both."""
    plain = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested
    return plain and x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


class CpuKernels(FunctionMode):
    """The kernels' results have channels last. A model that did not ask for that gets its own order where it shows."""

    def __init__(self) -> None:
        super().__init__()
        self._reordered = False
        self._normalized: Normalized | None = None  # by the call before this one

    def __exit__(self, *exception: Any) -> None:
        self._normalized = None
        super().__exit__(*exception)

    def restore_order(self, outputs: Any) -> None:
        if self._reordered:
            for leaf in pytree.tree_leaves(outputs):
                _restore_order(leaf)

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        normalized, self._normalized = self._normalized, None
        if func is torch.conv2d and len(args) >= 2:
            if (y := try_conv2d(*args, **kwargs)) is not None:
                self._reordered |= not y.is_contiguous() and not asks_for_channels_last(*args[:2])
                return y
        elif func is F.linear:
            if (y := try_linear(*args, **kwargs)) is not None:
                return y
        elif func is F.batch_norm:
            if result := try_batch_norm(*args, **kwargs):
                self._normalized = result if result.y.requires_grad else None
                return result.y
        elif func is F.max_pool2d:
            if (y := try_max_pool2d(*args, **kwargs)) is not None:
                return y
        elif normalized and args and args[0] is normalized.y and (activation := _in_place_activation(func, kwargs)):
            return normalized.activate(activation)
        if self._reordered and func in _LAYOUT_DEPENDENT and args:
            return _in_default_order(func, args, kwargs)
        return func(*args, **kwargs)


def _in_place_activation(func: Callable[..., Any], kwargs: dict[str, Any]) -> Activation | None:
    """One that is not in place is left alone, as the gradient at its input may yet be asked for."""
    if not torch.is_grad_enabled():
        return None
    if func in (torch.relu_, torch.Tensor.relu_):
        return Activation.RELU
    if not kwargs.get("inplace"):
        return None
    if func is F.hardtanh and (kwargs.get("min_val"), kwargs.get("max_val")) == (0, 6):
        return Activation.RELU6
    known: dict[Any, Activation] = {F.relu: Activation.RELU, F.relu6: Activation.RELU6, F.silu: Activation.SILU}
    return known.get(func)


def _in_default_order(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if func is F.dropout and not (kwargs.get("training") and kwargs.get("p")):
        return func(*args, **kwargs)
    if func in _COPIES and _is_channels_last(x._base) and x.is_contiguous():
        return func(x.clone(), *args[1:], **kwargs)  # permuted, so that in the default order it would be copied
    if "memory_format" not in kwargs:
        _restore_order(x)
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        if func not in _VIEWS or x.is_contiguous():
            raise
        return _VIEWS[func](*args, **kwargs)  # a part of a reordered tensor


def _restore_order(x: Any) -> None:
    """In the tensor itself, so that a view that is then taken shares its memory, as the model expects."""
    if _is_channels_last(x) and not x._is_view():
        x.data = x.detach().contiguous()
