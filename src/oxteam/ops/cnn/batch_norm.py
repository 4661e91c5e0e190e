"""`batch_norm` with its gradients. An activation that follows it in place shares its backward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from oxteam.ops.cnn import batch_norm_kernels as kernels
from oxteam.ops.cnn import support
from oxteam.ops.cnn.batch_norm_kernels import Activation, Layer, Sums, Table
from oxteam.ops.cnn.operands import Images, ceil_div, empty, empty_images

FEWEST_VALUES = 2**15  # below this, calling kernels from Python costs more than they save
_FEWEST_CHANNELS = 8
_GROUP_VALUES, _MOST_GROUPS = 2**16, 32
_IN_PLACE: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    Activation.NONE: lambda y: y,
    Activation.RELU: torch.relu_,
    Activation.RELU6: lambda y: F.relu6(y, inplace=True),
    Activation.SILU: lambda y: F.silu(y, inplace=True),
}


class Normalized(NamedTuple):
    """A result, and what it was made from."""

    y: torch.Tensor
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    table: torch.Tensor
    training: bool
    eps: float

    def activate(self, activation: Activation) -> torch.Tensor:
        """In place. The gradient then goes straight to `x`, and `y` need not be kept for it."""
        return _BatchNorm.apply(self.x, self.weight, self.bias, self.y, self, activation)  # type: ignore[no-any-return]


def try_batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Normalized | None:
    """`F.batch_norm`. None where torch's own should run, as it should to report any mistake."""
    vectors = weight, bias, running_mean, running_var
    if not support.accepts(input, *vectors) or not input.is_contiguous(memory_format=torch.channels_last):
        return None
    x = Images.of(input)
    if input.numel() < FEWEST_VALUES or x.channels < _FEWEST_CHANNELS or x.pixels < 2:
        return None
    if not all(each is not None and each.shape == (x.channels,) and each.is_contiguous() for each in vectors):
        return None
    if running_mean.requires_grad or running_var.requires_grad or not isinstance(momentum, float) or not eps > 0:
        return None
    table, y, sums = empty(4, x.channels), empty_images(*input.shape), _new_sums(x)
    if training:
        kernels.add_moments.run(_threads(sums), x=x, sums=sums)
    coefficients, layer = Table(table, x.channels), Layer(*vectors, momentum, eps)
    kernels.set_coefficients.run(1, bool(training), sums=sums, pixels=x.pixels, layer=layer, table=coefficients)
    kernels.normalize.run(_threads(sums), x=x, groups=sums.groups, table=coefficients, y=y)
    result = Normalized(y, input, weight, bias, table, training, eps)
    result.activate(Activation.NONE)
    return result


def channel_sums(x: Images) -> torch.Tensor:
    sums = _new_sums(x)
    kernels.add_moments.run(_threads(sums), x=x, sums=sums)
    return sums.data[:, 0].sum(0).float()  # type: ignore[no-any-return]


class _BatchNorm(torch.autograd.Function):
    """Takes over `y`, which is already normalised. What used `y` before keeps its own path to `x`."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, y: Any, source: Normalized, activation: Activation) -> Any:
        ctx.save_for_backward(x, weight, bias, source.table)
        ctx.training, ctx.eps, ctx.activation = source.training, source.eps, activation
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(y)
        return _IN_PLACE[activation](y)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if dy is None:
            return (None,) * 6
        gradients = _gradients(ctx, dy) if support.accepts_gradient(dy) else _torch_gradients(ctx, dy)
        return *gradients, None, None, None


def _gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    source, _, _, table = ctx.saved_tensors
    x = Images.of(source)
    sums, out, dx = _new_sums(x), Table(empty(4, x.channels), x.channels), None
    shared = {"x": x, "dy": Images.of(dy).data, "table": Table(table, x.channels)}
    kernels.add_gradients.run(_threads(sums), ctx.activation, sums=sums, **shared)
    kernels.set_gradients.run(1, sums=sums, share=ctx.training / x.pixels, table=shared["table"], out=out)
    if ctx.needs_input_grad[0]:
        dx = empty_images(*source.shape)
        kernels.input_gradient.run(_threads(sums), ctx.activation, groups=sums.groups, line=out, dx=dx, **shared)
    return dx, out.data[2].clone(), out.data[3].clone()


def _torch_gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    *inputs, table = ctx.saved_tensors
    needed, differentiable = ctx.needs_input_grad[:3], torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a weight that an earlier layer shares gets only this layer's part.
        x, weight, bias = inputs = [each.view_as(each) for each in inputs]
        mean, variance = (None, None) if ctx.training else (table[0], table[3] ** -2 - ctx.eps)
        y = _IN_PLACE[ctx.activation](F.batch_norm(x, mean, variance, weight, bias, ctx.training, 0.0, ctx.eps))
    wanted = [each for each, is_needed in zip(inputs, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=differentiable))
    return tuple(next(found) if is_needed else None for is_needed in needed)


def _new_sums(x: Images) -> Sums:
    groups = min(_MOST_GROUPS, x.pixels, ceil_div(x.pixels * x.channels, _GROUP_VALUES))
    return Sums(empty(groups, 2, x.channels, dtype=torch.float64).zero_(), groups, x.channels)


def _threads(sums: Sums) -> int:
    return min(torch.get_num_threads(), int(sums.groups))
