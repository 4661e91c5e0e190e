"""Telling plants from their background by colour. In whole numbers, so that every device and ONNX agree."""

import torch

from oxteam.errors import UserError
from oxteam.ops import arguments
from oxteam.ops.arguments import Images

_HUE_REACH = 50  # degrees to either side of pure green
_LEAST_SATURATION = _LEAST_VALUE = 40  # of 255
_LEVELS = 256


def vegetation_mask(images: Images, method: str) -> torch.Tensor:
    """Which pixels of uint8 (N)HWC RGB `images` are plants, as bool (N)HW.

    "hsv" keeps a fixed range of greens. "exg" keeps the greener side of each image's Otsu threshold of excess green.
    """
    pixels = arguments.as_bytes(images)
    if pixels.shape[-1] != 3:
        raise UserError(f"Expected RGB images of shape HW3 or NHW3, found {tuple(pixels.shape)}.")
    if method not in ("hsv", "exg"):
        raise UserError(f"Expected the method 'hsv' or 'exg', found {method!r}.")
    return (_in_green_range if method == "hsv" else _in_excess_green)(*pixels.int().unbind(-1))


def _in_green_range(red: torch.Tensor, green: torch.Tensor, blue: torch.Tensor) -> torch.Tensor:
    # Where green is the largest, it is the value, and the hue is 120 + 60 * (blue - red) / chroma.
    chroma = green - torch.minimum(red, blue)
    hue_fits = 60 * (blue - red).abs() <= _HUE_REACH * chroma
    return hue_fits & (255 * chroma >= _LEAST_SATURATION * green) & (green >= _LEAST_VALUE)


def _in_excess_green(red: torch.Tensor, green: torch.Tensor, blue: torch.Tensor) -> torch.Tensor:
    # Excess green, 2g - r - b of the colours' shares, is 3g - 1: it orders pixels as green's share does.
    total = red + green + blue
    share = torch.div((_LEVELS - 1) * green, total.clamp(min=1), rounding_mode="floor")
    levels = torch.where(total > 0, share, (_LEVELS - 1) // 3).long()  # black is as grey
    return levels > _otsu_threshold(levels.flatten(-2))[..., None, None]


def _otsu_threshold(levels: torch.Tensor) -> torch.Tensor:
    """Along the last axis: the level that parts those up to it from the rest with the most variance between them."""
    counts = levels.new_zeros((*levels.shape[:-1], _LEVELS)).scatter_add(-1, levels, torch.ones_like(levels))
    below = counts.cumsum(-1)
    sum_below = (counts * torch.arange(_LEVELS, device=levels.device)).cumsum(-1)
    everything, whole_sum = below[..., -1:], sum_below[..., -1:]
    gap = (whole_sum * below - sum_below * everything).float()
    return (gap * gap / (below * (everything - below)).float().clamp(min=1)).argmax(-1)
