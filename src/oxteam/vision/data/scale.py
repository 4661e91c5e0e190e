"""One scale for a set of scientific images, and warnings of the images that do not suit it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oxteam.errors import count, some
from oxteam.vision.data import images
from oxteam.vision.data.levels import Levels
from oxteam.vision.data.verify import scan

_FEW = 0.02  # so few images cannot stretch the scale far beyond the others' range
_FAR = 4
_NARROW = 0.25  # values that vary by less than this share of their size, as temperatures in kelvin do, are stretched
_DARK = 1 / 15  # of the scale; four bits too few fall under it


def choose(levels: Iterable[Levels | None]) -> list[float] | None:
    """The values that become black and white. None if every image has eight bits."""
    deep = [each for each in levels if each is not None and not math.isnan(each.low)]
    if not deep:
        return None
    lows, highs = np.array([(each.low, each.high) for each in deep]).T
    usual_low, usual_high = np.quantile(lows, _FEW, method="higher"), np.quantile(highs, 1 - _FEW, method="lower")
    reach = (_FAR - 1) * (usual_high - usual_low) or math.inf
    low, high = float(lows[lows >= usual_low - reach].min()), float(highs[highs <= usual_high + reach].max())
    if low < high and (low < -0.05 * high or high - low < _NARROW * high):
        return [low, high]
    if high <= 0:
        return [low, low + 1]
    if all(each.integer for each in deep):
        return [0.0, 2.0 ** max(8, int(high).bit_length()) - 1]
    return [0.0, next((top for top in (1.0, 255.0, 65535.0) if top / 2 < high <= 1.05 * top), high)]


def describe(scale: Sequence[float]) -> str:
    return f"The images have over 8 bits. For all of them, {_number(scale[0])} is black and {_number(scale[1])} white."


def warnings_for(sources: Sequence[Any], scale: Sequence[float] | None) -> list[str]:
    """What to tell a user who gives a model with `scale` these paths, PIL images or arrays."""
    on_disk = {Path(source) for source in sources if isinstance(source, str | Path)}
    levels: dict[Any, Levels | None] = dict(scan(sorted(on_disk)).levels.items())
    for number, source in enumerate(sources, 1):
        if not isinstance(source, str | Path):
            levels[f"image {number}"] = images.levels_in_memory(source)
    return misfits(levels, scale)


def misfits(levels: Mapping[Any, Levels | None], scale: Sequence[float] | None) -> list[str]:
    """`levels` are by each image's path or name."""
    low, high = scale or (0, 65535)
    span = high - low
    found: dict[str, list[str]] = {}
    for image, each in levels.items():
        if each is None:
            problem = "8 bits, unlike the model's scientific images, and no scale is applied to them" if scale else ""
        elif math.isnan(each.low):
            problem = "no-data pixels only"
        elif scale is None and not each.integer:
            is_dark = any(1.25 * top < each.high < _DARK * above for top, above in ((0, 1), (1, 255), (255, 65535)))
            problem = "values that come out almost black, because the model has no scale for them" if is_dark else ""
        elif each.high < low + _DARK * span or each.low < low - span:
            problem = f"values so low on the scale of {_number(low)} to {_number(high)} that they come out dark"
        elif each.high > high + span or each.low > high:
            problem = f"values so far over the scale of {_number(low)} to {_number(high)} that they come out white"
        else:
            continue
        if problem:
            found.setdefault(problem, []).append(getattr(image, "name", image))
    return [
        f"{count(len(names), 'image')} ({some(names, 3)}) {'has' if len(names) == 1 else 'have'} {problem}. "
        "Check that all the images were saved with the same bit depth and units as the training images."
        for problem, names in found.items()
    ]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) and abs(value) < 1e12 else f"{value:,.5g}"
