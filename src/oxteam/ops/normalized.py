"""uint8 pixels to a network's input, in one pass over memory."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from oxteam.errors import UserError
from oxteam.ops import cpu_kernels

PerChannel = float | Sequence[float] | torch.Tensor


def to_normalized(
    images: torch.Tensor | NDArray[np.uint8], mean: PerChannel, std: PerChannel, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Convert uint8 (N)HWC `images` to float32 (N)CHW, as `(images / 255 - mean) / std`.

    The result is contiguous. For another layout, such as channels_last, pass a tensor that has it as `out`.
    """
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(np.require(images, requirements=["C", "W"]))
    if not isinstance(images, torch.Tensor):
        raise UserError(f"Expected images as a tensor or a NumPy array, found {type(images).__name__}.")
    if images.dtype != torch.uint8 or images.ndim not in (3, 4):
        raise UserError(f"Expected uint8 images of shape HWC or NHWC, found {images.dtype} {tuple(images.shape)}.")
    channels = images.shape[-1]
    means, stds = _per_channel("mean", mean, channels), _per_channel("std", std, channels)
    if not stds.all():
        raise UserError(f"Expected a std that is not zero, found {stds.tolist()}.")
    scale, shift = (1 / (255 * stds)).astype(np.float32), (-means / stds).astype(np.float32)

    shape = images.movedim(-1, -3).shape
    if out is None:
        out = torch.empty(shape, dtype=torch.float32, device=images.device)
    elif (out.shape, out.dtype, out.device, out.requires_grad) != (shape, torch.float32, images.device, False):
        raise UserError(
            f"Expected out to be float32 {tuple(shape)} on {images.device} and to need no gradient, "
            f"found {out.dtype} {tuple(out.shape)} on {out.device}."
        )
    if images.numel():
        _fill(*((images, out) if images.ndim == 4 else (images[None], out[None])), scale, shift)
    return out


def _per_channel(name: str, values: PerChannel, channels: int) -> NDArray[np.float64]:
    numbers = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, dtype=np.float64).ravel()
    if len(numbers) not in (1, channels):
        raise UserError(f"Expected one {name}, or one for each of {channels} channels, found {len(numbers)}.")
    return np.resize(numbers, channels)


def _fill(images: torch.Tensor, out: torch.Tensor, scale: NDArray[np.float32], shift: NDArray[np.float32]) -> None:
    count, height, width, channels = images.shape
    interleaved = out.permute(0, 2, 3, 1)
    if images.is_cpu and interleaved.is_contiguous():
        rows = images.contiguous().view(count * height, -1).numpy()
        cpu_kernels.scale_interleaved(
            rows, np.tile(scale, width), np.tile(shift, width), interleaved.view(rows.shape).numpy()
        )
    elif images.is_cpu and out.is_contiguous():
        flat = images.contiguous().view(count, -1).numpy()
        cpu_kernels.scale_to_planes(flat, scale, shift, out.view(count, channels, -1).numpy())
    else:
        interleaved.copy_(images)
        interleaved.mul_(torch.from_numpy(scale).to(out.device)).add_(torch.from_numpy(shift).to(out.device))
