"""The range of values in a scientific image, and their conversion to eight bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.vision.data.rasters import Raster

_NO_DATA = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31))  # in wide use, and often not declared
_FILLS = (9999, 32767, 65535, 99999, 2**31 - 1, 2**32 - 1)  # these may be real values too
_HUGE = 1e30  # as the ends of float32's range, and NetCDF's fill value
_OUTLIERS_ONE_IN = 1000
_FILL_GAP = 4  # a value that stands this many times the others' range away from them marks missing data
_SAMPLE = 250_000
_BLOCK = 4_000_000  # values converted at once, which bounds the memory


@dataclass(frozen=True)
class Levels:
    """The lowest and highest values of an image, without its no-data pixels and outliers."""

    low: float
    high: float
    integer: bool


def levels_of(raster: Raster) -> Levels | None:
    """None for eight bits, which need no scale. An image with no data at all has NaN."""
    if raster.values.dtype == np.uint8:
        return None
    step = max(1, int((raster.values.size / _SAMPLE) ** 0.5))
    sample = raster.values[::step, ::step]
    valid = has_data(sample, raster.no_data)
    if raster.alpha is not None:
        valid &= raster.alpha[::step, ::step, None] > 0
    ordered = _without_fill(np.sort(sample[valid].astype(np.float64)))
    is_integer = raster.values.dtype.kind != "f"
    if not len(ordered):
        return Levels(np.nan, np.nan, is_integer)
    outliers = min(max(sample.shape[-1], len(ordered) // _OUTLIERS_ONE_IN), len(ordered) // 16)
    low, high = ordered[outliers], ordered[-1 - outliers]
    if low == high:  # a few spots on an even ground are the picture, not outliers
        low, high = ordered[0], ordered[-1]
    return Levels(float(low), float(high), is_integer)


def in_eight_bits(raster: Raster, scale: Sequence[float] | None) -> NDArray[np.uint8]:
    """Grey or RGB, with alpha if it had any. `scale` has the values that become 0 and 255."""
    values = raster.values[..., :1] if raster.paged and scale is None else raster.values
    if values.dtype == np.uint8:
        pixels = values
    elif scale is None and _is_uint16(values):
        pixels = np.right_shift(values, 8).astype(np.uint8)
    else:
        low, high = scale or _own_scale(raster, values)
        precision = np.float32 if scale is None or values.itemsize <= 2 else np.float64
        pixels = np.empty(values.shape, np.uint8)
        rows = max(1, _BLOCK // values[0].size)
        for at in range(0, len(values), rows):
            block = values[at : at + rows]
            missing = precision(0 if scale is None else low)
            valid = has_data(block, raster.no_data)
            if raster.inverted and scale is not None:
                block = np.subtract(low + high, block, dtype=precision)
            block = np.where(valid, block, missing).astype(precision)
            pixels[at : at + rows] = np.rint((block - low) * (255 / (high - low))).clip(0, 255)
    if raster.alpha is not None:
        pixels = np.dstack([pixels, _opacity(raster.alpha, scale)])
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _own_scale(raster: Raster, values: NDArray[Any]) -> tuple[float, float]:
    """For a model that has no scale: the usual range of the type, so that pictures stay comparable; or else its own."""
    valid = has_data(values, raster.no_data)
    low, high = (float(np.float32(end(values, where=valid, initial=0))) for end in (np.min, np.max))
    usual = (1, 255, 65535) if values.dtype.kind == "f" else (65535,)
    if (low < 0 or high > usual[0]) and (levels := levels_of(raster)):
        span = levels.high - levels.low
        if span and low < min(0, levels.low) - span / 2:  # a no-data value that the file does not declare
            low = min(0, levels.low)
        if span and (high == 9999 or high > usual[-1]) and high - levels.high > _FILL_GAP * span:
            high = levels.high
        for top in usual[:-1]:
            if top / 4 < levels.high <= 1.25 * top:  # the next range would leave it black
                return low, top
    return low, next((top for top in usual if high <= top), high)


def _opacity(alpha: NDArray[Any], scale: Sequence[float] | None) -> NDArray[np.uint8]:
    if alpha.dtype == np.uint8:
        return alpha
    if scale is None and _is_uint16(alpha):
        return np.asarray(np.right_shift(alpha, 8), dtype=np.uint8)
    alpha = np.nan_to_num(alpha.astype(np.float32), posinf=0, neginf=0).clip(0)
    return np.asarray(np.rint(alpha * (255 / max(1.0, alpha.max()))), dtype=np.uint8)  # opaque may be 1, 255 or 4,095


def _is_uint16(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "u" and values.itemsize == 2


def has_data(values: NDArray[Any], declared: float | None) -> NDArray[np.bool_]:
    with np.errstate(over="ignore", invalid="ignore"):  # float16 cannot hold the marks
        valid: NDArray[np.bool_] = abs(values) < _HUGE if values.dtype.kind == "f" else np.ones(values.shape, bool)
        for mark in (*(_NO_DATA if values.dtype.kind != "u" else ()), *(() if declared is None else (declared,))):
            valid &= values != mark
    return valid


def _without_fill(ordered: NDArray[np.float64]) -> NDArray[np.float64]:
    """Drop an undeclared no-data value at either end, such as a border of 65,535 around 12-bit values."""
    if not len(ordered):
        return ordered
    inner = ordered[np.searchsorted(ordered, ordered[0], "right") : np.searchsorted(ordered, ordered[-1], "left")]
    if not len(inner) or inner[0] == inner[-1]:
        return ordered
    low, high = inner[0], inner[-1]
    gap = _FILL_GAP * (high - low)
    # A picture may well have a bright spot on a dim ground. A fill is also a round number, such as 9,999 or 65,535.
    top = ordered[-1]
    is_fill = top - high > gap and (top in _FILLS or top >= 1e6)
    kept: NDArray[np.bool_] = (ordered >= low - gap) & ((ordered < top) | (not is_fill))
    return ordered[kept]
