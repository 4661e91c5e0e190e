"""`conv2d` with its gradients, and the rule that picks a kernel for each of the three.

The rule looks at shapes alone, and never at a clock, so that a run repeats bit for bit.
"""

from functools import lru_cache
from typing import Any

import torch

from oxteam.ops.cnn import batch_norm, direct, support, winograd
from oxteam.ops.cnn.cook_toom import Axis
from oxteam.ops.cnn.operands import MOST_CHANNELS, Filters, Images, Window, channels_last, empty_images, zeros
from oxteam.ops.cnn.winograd import Tiling

FEWEST_MULTIPLICATIONS = 4_000_000  # below this, calling a kernel from Python costs more than it saves
_FEWEST_CHANNELS = 12  # along a vector; torch has kernels that suit fewer
_FEWEST_PIXELS = 24  # or packing the filters costs more than using them
# A linear layer beats BLAS with many rows of input, or with few rows and weights that do not fit in the cache.
_MANY_ROWS, _FEW_ROWS, _LARGE_WEIGHT = 512, 64, 2**23

# What Winograd's transforms cost for one point of one channel, and of one filter, in multiplications.
_TILE_TRANSFORM, _FILTER_TRANSFORM = 10, 16
_TILINGS = {
    (3, 3): [Tiling(Axis(outputs, 3), Axis(outputs, 3)) for outputs in (2, 3, 4)],
    (5, 5): [Tiling(Axis(2, 5), Axis(2, 5))],
    (1, 3): [Tiling(Axis(1, 1), Axis(4, 3))],
    (3, 1): [Tiling(Axis(4, 3), Axis(1, 1))],
    (1, 7): [Tiling(Axis(1, 1), Axis(2, 7))],
    (7, 1): [Tiling(Axis(2, 7), Axis(1, 1))],
}


def try_conv2d(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> torch.Tensor | None:
    """`F.conv2d`, with channels last. None where torch's own should run, as it should to report any mistake."""
    if groups != 1 or support.pair(dilation) != (1, 1) or not support.accepts(input, weight, bias):
        return None
    if input.ndim != 4 or weight.ndim != 4 or input.shape[1] != weight.shape[1]:
        return None
    outputs, _, height, width = weight.shape
    steps = support.pair(stride)
    if padding == "same" and steps == (1, 1) and height % 2 and width % 2:
        padding = height // 2, width // 2
    padding = support.pair(0 if padding == "valid" else padding)
    if steps is None or padding is None or min(steps) < 1 or min(padding) < 0:
        return None
    window, depth = Window(height, width, *steps, *padding), weight[:1].numel()
    rows, columns = window.slid_over(*input.shape[2:])
    pixels = len(input) * max(0, rows) * max(0, columns)
    if (bias is not None and bias.shape != (outputs,)) or max(outputs, depth) > MOST_CHANNELS:
        return None
    if outputs < _FEWEST_CHANNELS or pixels < _FEWEST_PIXELS or pixels * weight.numel() < FEWEST_MULTIPLICATIONS:
        return None
    # Converted out here, so that the backward pass need not do so again.
    return _Convolution.apply(channels_last(input), weight, bias, window)  # type: ignore[no-any-return]


def try_linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    """`F.linear`, as a 1 x 1 convolution. None where torch's own should run."""
    if not support.blas_is_slower() or not support.accepts(input, weight, bias) or weight.ndim != 2:
        return None
    if (
        input.shape[-1:] != weight.shape[1:]
        or not weight.numel()
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        return None
    rows = input.shape[:-1].numel()
    if rows >= _MANY_ROWS:
        y = _try_product(input.reshape(rows, -1), weight, bias)
    elif 0 < rows <= _FEW_ROWS and weight.numel() >= _LARGE_WEIGHT and weight.is_contiguous():
        # The right factor is copied before use, so that had better be the small one.
        if (y := _try_product(weight, input.reshape(rows, -1), None)) is not None:
            y = (y.T if bias is None else y.T + bias).contiguous()
    else:
        return None
    return None if y is None else y.view(*input.shape[:-1], len(weight))


def _try_product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
    """`left @ right.T + bias`"""
    y = try_conv2d(left[None, :, None].permute(0, 3, 1, 2), right[:, :, None, None], bias)
    return None if y is None else y.permute(0, 2, 3, 1).view(len(left), len(right))


def asks_for_channels_last(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether torch's own result would have that layout."""
    return x.stride(1) < x.stride(3) or weight.stride(1) < weight.stride(3)


@lru_cache(maxsize=4096)
def tiling_for(window: Window, inputs: int, outputs: int, batch: int, height: int, width: int) -> Tiling | None:
    """The cheapest for an output of this size, or None if the direct method is cheaper."""
    if (window.row_step, window.column_step) != (1, 1) or inputs < _FEWEST_CHANNELS:
        return None
    costs: dict[Tiling | None, int] = {None: batch * height * width * window.height * window.width * inputs * outputs}
    for tiling in _TILINGS.get((window.height, window.width), []):
        tiles = tiling.tiles_in(Images(None, batch, height, width, outputs))
        products = (tiles + _FILTER_TRANSFORM) * inputs * outputs
        costs[tiling] = tiling.points * (products + tiles * _TILE_TRANSFORM * (inputs + outputs))
    return min(costs, key=costs.__getitem__)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, window: Window) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.window = window
        y = empty_images(len(x), len(weight), *window.slid_over(*x.shape[2:]))
        source, target, shift = Images.of(x), Images.of(y), zeros() if bias is None else bias.contiguous()
        if tiling := tiling_for(window, source.channels, target.channels, *target[1:4]):
            winograd.convolve(tiling, source, Filters.of(weight), shift, window, target)
        else:
            direct.convolve(source, Filters.of(weight), shift, window, target, direct.Lattice(*y.shape[2:]))
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), window, needed = ctx.saved_tensors, ctx.window, ctx.needs_input_grad[:3]
        if not support.accepts_gradient(dy):
            return *_torch_gradients(dy, x, weight, window, needed), None
        gradient = Images.of(dy)
        dw = _filter_gradient(Images.of(x), gradient, window) if needed[1] else None
        dx = _input_gradient(gradient, x, weight, window) if needed[0] else None
        return dx, dw, batch_norm.channel_sums(gradient) if needed[2] else None, None


def _input_gradient(dy: Images, x: torch.Tensor, weight: torch.Tensor, window: Window) -> Any:
    if x.shape[1] < _FEWEST_CHANNELS or weight[:, 0].numel() > MOST_CHANNELS:
        return _torch_gradients(dy.data, x, weight, window, (True, False, False))[0]
    dx = Images.of(empty_images(*x.shape))
    if tiling := tiling_for(window, dy.channels, dx.channels, *dx[1:4]):
        turned = window._replace(top=window.height - 1 - window.top, left=window.width - 1 - window.left)
        winograd.convolve(tiling, dy, Filters.reversed(weight), zeros(), turned, dx)
    else:
        direct.input_gradient(dy, weight, window, dx)
    return dx.data


def _filter_gradient(x: Images, dy: Images, window: Window) -> torch.Tensor:
    if tiling := tiling_for(window, x.channels, dy.channels, *dy[1:4]):
        parts = winograd.filter_gradient(tiling, x, dy, window)
    else:
        parts = direct.filter_gradient(x, dy, window)
    return (parts.sum(0) if len(parts) > 1 else parts[0]).permute(0, 3, 1, 2)


def _torch_gradients(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, window: Window, needed: Any) -> Any:
    geometry = window[2:4], window[4:], (1, 1), False, (0, 0), 1
    return torch.ops.aten.convolution_backward(dy, x, weight, [len(weight)], *geometry, needed)
