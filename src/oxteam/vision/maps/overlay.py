"""A reduced copy of a picture with each tile tinted by its class, beside a legend."""

import colorsys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from oxteam import storage
from oxteam.vision.maps.pictures import Box
from oxteam.vision.maps.tiles import Tile
from oxteam.vision.prediction import Prediction

Colour = tuple[int, int, int]

MAX_SIDE = 4000
UNFAMILIAR, NO_LABEL = "(unfamiliar)", "(no label)"
_GREY, _WHITE = (90, 90, 90), (255, 255, 255)
_OPACITY = 0.5
_LEGEND_CLASSES, _LEGEND_LETTERS = 30, 40
# Far apart from each other, and with the greens and browns of a field last.
_COLOURS = [
    *[(230, 25, 75), (0, 110, 230), (255, 225, 25), (240, 50, 230), (70, 240, 240), (255, 130, 30), (110, 20, 170)],
    *[(250, 190, 212), (60, 200, 75), (0, 0, 110), (128, 0, 0), (170, 255, 195), (0, 128, 128), (128, 128, 0)],
]


def colour_of(number: int) -> Colour:
    """By a class's number, so that it is the same in every map."""
    if number < len(_COLOURS):
        return _COLOURS[number]
    red, green, blue = colorsys.hsv_to_rgb(number * 0.618 % 1, 0.5 + number % 3 / 4, 1 - number % 2 / 4)
    return round(255 * red), round(255 * green), round(255 * blue)


def shown_labels(prediction: Prediction) -> list[str]:
    """An unfamiliar tile, such as a road, does not count towards the class that it happens to be nearest to."""
    return [UNFAMILIAR] if prediction.unfamiliar else prediction.labels or [NO_LABEL]


class Overlay:
    def __init__(self, size: tuple[int, int], names: Sequence[str]) -> None:
        self._zoom = min(1.0, MAX_SIDE / max(size))
        self._image = Image.new(
            "RGB", (max(1, round(size[0] * self._zoom)), max(1, round(size[1] * self._zoom))), _WHITE
        )
        self._colours = {name: colour_of(at) for at, name in enumerate(names)} | {UNFAMILIAR: _GREY, NO_LABEL: _WHITE}
        self._any_unsure = False

    def draw(self, tile: Tile, image: Image.Image) -> None:
        """`image` is of the tile's box."""
        left, top, right, bottom = self._corners(tile.cell)
        if right > left and bottom > top:
            part = *tile.cell.relative_to(tile.box)[:2], *image.size
            self._image.paste(image.resize((right - left, bottom - top), Image.Resampling.BOX, part), (left, top))

    def tint(self, tile: Tile, prediction: Prediction) -> None:
        """Several labels share the tile in stripes."""
        corners, labels = self._corners(tile.cell), shown_labels(prediction)
        part = self._image.crop(corners)
        if not (part.width and part.height):
            return
        colours = Image.new("RGB", (len(labels), 1))
        colours.putdata([self._colours[label] for label in labels])
        part = Image.blend(part, colours.resize(part.size, Image.Resampling.NEAREST), _OPACITY)
        if prediction.unsure and not prediction.unfamiliar:
            self._any_unsure = True
            ImageDraw.Draw(part).line((0, part.height, part.width, 0), "black", max(1, part.width // 40))
        self._image.paste(part, corners)

    def save(self, path: Path, shares: Counter[str]) -> None:
        """The picture starts at the top left corner, so that positions in it are easy to scale."""
        unit = max(14, max(self._image.size) // 70)
        font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), unit)
        lines: list[tuple[Colour | None, str]] = [
            (self._colours[name], f"{share:.1%}  {' '.join(name.split())[:_LEGEND_LETTERS]}")
            for name, share in shares.most_common(_LEGEND_CLASSES)
        ]
        if len(shares) > _LEGEND_CLASSES:
            lines.append((None, f"and {len(shares) - _LEGEND_CLASSES:,} more: see the table"))
        lines = [*(lines or [(None, "no data")]), *([(_WHITE, "unsure")] if self._any_unsure else [])]
        width = self._image.width + 4 * unit + round(max(font.getlength(text) for _, text in lines))
        page = Image.new("RGB", (width, max(self._image.height, (2 * len(lines) + 1) * unit)), _WHITE)
        page.paste(self._image)
        pen, x = ImageDraw.Draw(page), self._image.width + unit
        for at, (colour, text) in enumerate(lines):
            y = (2 * at + 1) * unit
            if colour:
                pen.rectangle((x, y, x + unit, y + unit), colour, "black")
            pen.text((x + 2 * unit, y + unit // 2), text, "black", font, "lm")
        if self._any_unsure:
            pen.line((x, y + unit, x + unit, y), "black", max(1, unit // 10))
        with storage.replacing(path) as draft:
            page.save(draft, "PNG", compress_level=3)

    def _corners(self, box: Box) -> tuple[int, int, int, int]:
        left, top, right, bottom = (round(self._zoom * v) for v in (*box[:2], box.x + box.width, box.y + box.height))
        return left, top, right, bottom
