"""The operators' arguments, in one form and checked."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from oxteam.errors import UserError, count

Images = torch.Tensor | NDArray[np.uint8] | Image.Image
PerChannel = float | Sequence[float] | NDArray[Any] | torch.Tensor
Numbers = tuple[float, ...]  # one, or one a channel


def as_bytes(images: Images) -> torch.Tensor:
    """As a uint8 (N)HWC tensor."""
    if type(images) is torch.Tensor and images.dtype == torch.uint8 and 3 <= images.ndim <= 4:
        return images
    if isinstance(images, Image.Image):
        if images.mode in ("P", "1"):  # whose bytes are not brightnesses
            images = images.convert("RGB" if images.mode == "P" else "L")
        images = np.atleast_3d(np.array(images))
    if isinstance(images, np.ndarray) and images.dtype == np.uint8:
        shareable = images.flags.writeable and min(images.strides, default=0) >= 0
        images = torch.from_numpy(images if shareable else images.copy())
    if not isinstance(images, torch.Tensor) or images.dtype != torch.uint8 or images.ndim not in (3, 4):
        raise UserError(f"Expected uint8 images of shape HWC or NHWC, found {_describe(images)}.")
    if type(images).__module__.startswith("torchvision.tv_tensors"):  # which are always (N)CHW
        return images.movedim(-3, -1)
    return images


def check_floats(x: object) -> None:
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        raise UserError(f"Expected a floating-point tensor, found {_describe(x)}. For uint8 images, use to_normalized.")
    if x.ndim not in (3, 4):
        raise UserError(f"Expected 3 dimensions (CHW) or 4 (NCHW), found {x.ndim}: {tuple(x.shape)}.")


def statistics(mean: PerChannel, std: PerChannel, channels: int | None) -> tuple[Numbers, Numbers]:
    means, stds = _numbers("mean", mean, channels), _numbers("std", std, channels)
    if 0.0 in stds:
        raise UserError(f"Expected a std that is not zero, found {list(stds)}.")
    return means, stds


def hashable(name: str, values: Any) -> Any:
    """The usual forms are not yet checked."""
    if (kind := type(values)) is float:
        return values
    if (kind is tuple or kind is list) and values and type(values[0]) is float:
        return tuple(values)
    return _numbers(name, values, None)


def check_count(name: str, found: int, channels: int | None) -> None:
    if found != 1 and channels is not None and found != channels:
        raise UserError(
            f"Expected one {name}, or one a channel, found {found} for an image of {count(channels, 'channel')}."
        )


def check_out(out: object, x: torch.Tensor, dtype: torch.dtype) -> None:
    if not isinstance(out, torch.Tensor) or (out.shape, out.dtype, out.device) != (x.shape, dtype, x.device):
        raise UserError(f"Expected out to be {dtype} {tuple(x.shape)} on {x.device}, found {_describe(out)}.")
    if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
        raise UserError("Expected no gradient with out, found a tensor that requires one. Leave out out, or detach.")


def _numbers(name: str, values: Any, channels: int | None) -> Numbers:
    if not isinstance(values, (list, tuple)):  # torch 2.6 cannot compile a union here
        values = values.reshape(-1).tolist() if isinstance(values, (torch.Tensor, np.ndarray)) else (values,)
    try:
        numbers = tuple([float(value) for value in values])
    except (TypeError, ValueError):
        raise UserError(f"Expected {name} to be a number, or one a channel, found {values!r}.") from None
    check_count(name, len(numbers), channels)
    if not -math.inf < sum(numbers) < math.inf:
        raise UserError(f"Expected a finite {name}, found {list(numbers)}.")
    return numbers


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {tuple(value.shape)} on {value.device}"
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
