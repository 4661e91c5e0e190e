"""The operators, and the way by which each call reaches a kernel."""

from collections.abc import Sequence
from typing import Any

import torch

from oxteam.ops import affine, arguments
from oxteam.ops.arguments import Images, Numbers, PerChannel
from oxteam.ops.eligibility import is_being_transformed, owns_its_memory

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


def to_tensor(images: Images, out: torch.Tensor | None = None) -> torch.Tensor:
    """Convert uint8 (N)HWC `images` to float32 (N)CHW in [0, 1]."""
    return to_normalized(images, 0.0, 1.0, out)


def to_normalized(images: Images, mean: PerChannel, std: PerChannel, out: torch.Tensor | None = None) -> torch.Tensor:
    """Convert uint8 (N)HWC `images` to float32 (N)CHW, as `(images / 255 - mean) / std`, in one pass.

    The result is contiguous. For another layout, such as channels_last, pass a tensor that has it as `out`.
    """
    return _standardise(arguments.as_bytes(images).movedim(-1, -3), mean, std, out)


def normalize(x: torch.Tensor, mean: PerChannel, std: PerChannel, out: torch.Tensor | None = None) -> torch.Tensor:
    """`(x - mean) / std` for (N)CHW floats. The result has `x`'s type, and is channels_last if `x` is."""
    arguments.check_floats(x)
    return _standardise(x, mean, std, out)


def _standardise(x: torch.Tensor, mean: PerChannel, std: PerChannel, out: torch.Tensor | None) -> torch.Tensor:
    if out is not None:
        arguments.check_out(out, x, affine.result_type(x))
    if torch.compiler.is_compiling():
        in_plain_torch = _is_exporting() or isinstance(mean, torch.Tensor) or isinstance(std, torch.Tensor)
    else:
        learnt = getattr(mean, "requires_grad", False) or getattr(std, "requires_grad", False)
        if not (in_plain_torch := learnt or is_being_transformed()) and owns_its_memory(x):
            # The dispatcher is skipped: it costs as much as the kernel does on one image.
            mean, std = arguments.hashable("mean", mean), arguments.hashable("std", std)
            if x.requires_grad and torch.is_grad_enabled():
                return _Normalize.apply(x, mean, std)  # type: ignore[no-any-return]
            return affine.standardise(x, mean, std, out)
    if in_plain_torch:
        result = _in_plain_torch(x, mean, std)
    else:
        result = _operator(x, *arguments.statistics(mean, std, x.shape[-3]))
    return result if out is None else out.copy_(result)


def _in_plain_torch(x: torch.Tensor, mean: PerChannel, std: PerChannel) -> torch.Tensor:
    if not isinstance(mean, torch.Tensor) and not isinstance(std, torch.Tensor):
        mean, std = arguments.statistics(mean, std, x.shape[-3])
    dtype = affine.result_type(x)
    means, stds = (torch.as_tensor(values, dtype=dtype, device=x.device).reshape(-1, 1, 1) for values in (mean, std))
    arguments.check_count("mean", len(means), x.shape[-3])
    arguments.check_count("std", len(stds), x.shape[-3])
    return ((x if x.dtype == dtype else x.contiguous().to(dtype) / 255) - means) / stds


# torch 2.6 cannot infer the schema from these annotations.
@torch.library.custom_op(
    "oxteam::standardise", mutates_args=(), schema="(Tensor x, float[] mean, float[] std) -> Tensor"
)
def _operator(x: torch.Tensor, mean: Sequence[float], std: Sequence[float]) -> torch.Tensor:
    return affine.standardise(x, tuple(mean), tuple(std), None)


def _remember_std(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.std = tuple(inputs[2])


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return _standardise(gradient, 0.0, ctx.std, None), None, None


_operator.register_fake(lambda x, mean, std: affine.empty_result(x))
_operator.register_autograd(_backward, setup_context=_remember_std)


class _Normalize(torch.autograd.Function):
    """The operator's autograd, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, mean: Numbers, std: Numbers) -> torch.Tensor:
        out = affine.standardise(x, mean, std, None)
        ctx.std, ctx.strides = std, out.stride()
        ctx.fill = affine.prepared(x.shape, ctx.strides, ctx.strides, x.dtype, x.device, 0.0, std)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled() or not owns_its_memory(gradient) or gradient.stride() != ctx.strides:
            return _backward(ctx, gradient)
        ctx.fill(gradient.resolve_neg(), result := torch.empty_like(gradient))
        return result, None, None
