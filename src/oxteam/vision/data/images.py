"""The one image loader."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from oxteam.errors import UserError, missing_extra
from oxteam.vision.data import rasters
from oxteam.vision.data.levels import Levels, in_eight_bits, levels_of
from oxteam.vision.data.rasters import Raster

try:
    import pillow_heif
except ImportError:
    _HEIF = []
else:
    pillow_heif.register_heif_opener()
    _HEIF = ["HEIF"]

Pixels = NDArray[np.uint8]  # (height, width, 3)

MAX_PIXELS = rasters.MAX_PIXELS
MOST_DECODERS = 8
FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", *_HEIF]  # by content; never PostScript

Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit would refuse a phone's 200 megapixels
warnings.filterwarnings("ignore", module=r"PIL\.")  # of damaged metadata, which does not stop a picture being read


class UnreadableImage(UserError):
    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"Cannot read the image {self.path}: {self.cause}. Replace it, or remove it and its label."


def load(path: str | Path, size: int, content: bytes | None = None, scale: Sequence[float] | None = None) -> Pixels:
    """The whole picture, upright, in RGB, squeezed into a square: a weed at the edge must not be cropped off.

    `scale` has the values that become 0 and 255 in an image of over eight bits.
    """
    with decoded(path, content, 2 * size, scale) as image:
        return squeezed(image, size)


def load_within(path: Path, size: int, scale: Sequence[float] | None = None) -> Pixels:
    """The same in its own proportions, to be looked at."""
    with decoded(path, None, size, scale) as image:
        image.thumbnail((size, size))
        return np.asarray(image)


def from_memory(image: Any, size: int, scale: Sequence[float] | None = None) -> Pixels:
    """What `load` gives for the same picture in a file. `image` is a PIL image or an array, and is not changed."""
    if file := _unread_file(image):
        return load(file, size, None, scale)
    return squeezed(to_rgb(image, scale), size)


def to_rgb(image: Any, scale: Sequence[float] | None = None) -> Image.Image:
    """A PIL image, an array or a raster, upright and in 8-bit RGB, at its own size."""
    return _in_rgb(image if isinstance(image, Raster) else _in_memory(image), scale)


def squeezed(image: Image.Image, size: int) -> Pixels:
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=3))


def check(path: Path) -> Levels | None:
    """Raise what `load` would, for as little work as the format allows. Gives the levels of a scientific image."""
    with opened(path, None, 1) as image:
        if isinstance(image, Raster):
            return levels_of(image)
        _in_rgb(image, None)
        return None


def levels_in_memory(image: Any) -> Levels | None:
    if file := _unread_file(image):
        return check(file)
    return levels_of(raster) if isinstance(raster := _in_memory(image), Raster) else None


@contextmanager
def decoded(
    path: str | Path, content: bytes | None, least_side: int | None, scale: Sequence[float] | None = None
) -> Iterator[Image.Image]:
    """Upright and in 8-bit RGB. A JPEG may be reduced as far as `least_side`; with None it keeps its size."""
    with opened(path, content, least_side) as image:
        yield _in_rgb(image, scale)


@contextmanager
def opened(path: str | Path, content: bytes | None, least_side: int | None) -> Iterator[Image.Image | Raster]:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it has an orientation.
    with reading(path), Path(path).open("rb") if content is None else io.BytesIO(content) as file:
        if raster := rasters.read_tiff(file):
            yield raster
            return
        is_deep_png = rasters.is_deep_colour_png(file)
        with Image.open(file, formats=FORMATS) as image:
            rasters.require_within_limit(*image.size)
            if is_deep_png:
                yield rasters.read_png(file, image.getexif().get(ExifTags.Base.Orientation))
                return
            if least_side:
                image.draft("RGB", (least_side, least_side))  # large JPEGs then decode ten times as fast
            ImageOps.exif_transpose(image, in_place=True)
            yield _raster_if_deep(image)


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn a decoder's failure into an error that names the image."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # decoders raise many kinds
        raise UnreadableImage(path, _cause(error, path)) from error


def _unread_file(image: Any) -> Path | None:
    """The file of a PIL image that is only opened. Pillow would cut its 16-bit colour to eight bits."""
    if isinstance(image, ImageFile.ImageFile) and image.format in ("TIFF", "PNG", "JPEG") and image.tile:
        file = Path(os.fsdecode(image.filename or ""))
        return file if image.tell() == 0 and file.is_file() else None
    return None


def _in_memory(image: Any) -> Image.Image | Raster:
    if isinstance(image, Image.Image):
        return _raster_if_deep(ImageOps.exif_transpose(image) or image)
    values = np.asarray(image)
    if values.ndim == 3 and values.shape[0] in (1, 3) and values.shape[-1] > 4:
        values = np.moveaxis(values, 0, -1)  # bands first, as torch and rasterio have them
    is_picture = values.ndim == 2 or (values.ndim == 3 and values.shape[-1] in (1, 3, 4))
    if not (is_picture and values.size and values.dtype.kind in "buif"):
        raise UserError(
            f"An array of {values.dtype} with the shape {values.shape} is not an image. "
            "Give numbers as (height, width) for grey, or (height, width, 3) for RGB."
        )
    if values.dtype == bool:
        values = values * np.uint8(255)
    elif values.dtype == np.int64 and 0 <= values.min() <= values.max() <= 255:
        values = values.astype(np.uint8)  # NumPy's default type says nothing of the bit depth
    if np.ma.is_masked(image) and values.dtype != np.uint8 and values.shape == image.shape:
        values = np.where(image.mask, np.nan, values)
    return rasters.from_array(values)


def _raster_if_deep(image: Image.Image) -> Image.Image | Raster:
    return rasters.from_array(np.asarray(image)) if image.mode.startswith(("I", "F")) else image  # convert() would clip


def _in_rgb(image: Image.Image | Raster, scale: Sequence[float] | None) -> Image.Image:
    if isinstance(image, Raster):
        image = Image.fromarray(in_eight_bits(image, scale))
    if image.has_transparency_data:  # what lies under transparent pixels depends on the program that saved them
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _cause(error: Exception, path: str | Path) -> str:
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if not _HEIF and str(path).lower().endswith((".heic", ".heif")):
        return f"HEIC {missing_extra('heic')}"
    return "it is empty, damaged, or not an image"
