"""Cutting a picture into square tiles, a bounded part of it at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from oxteam.errors import UserError
from oxteam.vision.data.levels import has_data
from oxteam.vision.data.rasters import Raster
from oxteam.vision.maps.pictures import Box, Picture

MAX_TILES = 1_000_000  # of one picture
_BLOCK_BYTES = 128_000_000


@dataclass(frozen=True)
class Tile:
    row: int
    column: int
    box: Box  # what the model sees
    cell: Box  # the part of it that no earlier tile covers


def count_tiles(picture: Picture, side: int) -> int:
    width, height = picture.stored_size
    tiles = -(-width // side) * -(-height // side)
    if tiles > MAX_TILES:
        raise UserError(
            f"{picture.path} would make {tiles:,} tiles of {side:,} pixels, and the limit is {MAX_TILES:,}. "
            "Use a larger --tile."
        )
    return tiles


def cut(picture: Picture, side: int) -> Iterator[tuple[Tile, Raster]]:
    """The tiles, row by row. The last of a row or column is moved back to fit, so that all have the same scale."""
    width, height = picture.size
    lefts, tops = range(0, width, side), range(0, height, side)

    def tile_at(x: int, y: int) -> Tile:
        box = Box(max(0, min(x, width - side)), max(0, min(y, height - side)), min(side, width), min(side, height))
        return Tile(y // side, x // side, box, Box(x, y, min(side, width - x), min(side, height - y)))

    # Many tiles are read at once, because they share the strips of a TIFF.
    at_once = max(1, _BLOCK_BYTES // (side * side * picture.pixel_bytes))
    rows = max(1, at_once // len(lefts))
    for row in range(0, len(tops), rows):
        for column in range(0, len(lefts), at_once):
            tiles = [tile_at(x, y) for y in tops[row : row + rows] for x in lefts[column : column + at_once]]
            first, last = tiles[0].box, tiles[-1].box
            block = Box(first.x, first.y, last.x + last.width - first.x, last.y + last.height - first.y)
            samples = picture.read(block)
            for tile in tiles:
                yield tile, picture.raster(samples[tile.box.relative_to(block).slices].copy())
            del samples


def holds_data(raster: Raster) -> bool:
    """Not if most of it is transparent or marked as no data, nor if it is all black or all white, as borders are."""
    values = raster.values
    present = has_data(values, raster.no_data).any(2)
    if (present if raster.alpha is None else present & (raster.alpha > 0)).mean() < 0.5:
        return False
    white = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
    return bool(values.any() and (values != white).any())
