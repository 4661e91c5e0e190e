"""The one image loader."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from oxteam.errors import UserError, missing_extra

try:
    import pillow_heif
except ImportError:
    _HEIF = []
else:
    pillow_heif.register_heif_opener()
    _HEIF = ["HEIF"]

Pixels = NDArray[np.uint8]  # (height, width, 3)

MAX_PIXELS = 250_000_000
MOST_DECODERS = 8
_FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", *_HEIF]  # by content, whatever the name; never PostScript

Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit would refuse a phone's 200 megapixels
warnings.filterwarnings("ignore", module=r"PIL\.")  # of damaged metadata, which does not stop a picture being read


class UnreadableImage(UserError):
    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"Cannot read the image {self.path}: {self.cause}. Replace it, or remove it and its label."


def load(path: str | Path, size: int, content: bytes | None = None) -> Pixels:
    """The whole picture, upright, in RGB, squeezed into a square: a weed at the edge must not be cropped off."""
    with _decoded(path, content, 2 * size) as image:
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=3))


def load_within(path: Path, size: int) -> Pixels:
    """The same in its own proportions, to be looked at."""
    with _decoded(path, None, size) as image:
        image.thumbnail((size, size))
        return np.asarray(image)


def check(path: Path) -> None:
    """Raise what `load` would, for as little work as the format allows."""
    with _decoded(path, None, 1):
        pass


@contextmanager
def _decoded(path: str | Path, content: bytes | None, least_side: int) -> Iterator[Image.Image]:
    try:
        with Image.open(path if content is None else io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"its {image.width:,} x {image.height:,} pixels are over the limit of {MAX_PIXELS:,}")
            image.draft("RGB", (least_side, least_side))  # large JPEGs decode ten times as fast at a reduced size
            ImageOps.exif_transpose(image, in_place=True)
            yield _in_rgb(image)
    except MemoryError:
        raise
    except Exception as error:  # decoders raise many kinds
        raise UnreadableImage(path, _cause(error, path)) from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip
        image = Image.fromarray(_in_eight_bits(np.asarray(image)))
    if image.has_transparency_data:  # what lies under transparent pixels depends on the program that saved them
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(grey: NDArray[np.generic]) -> Pixels:
    """Scaled from the usual range of its type, so that pictures stay comparable; failing that, from its own."""
    if grey.itemsize == 2 and grey.dtype.kind == "u":
        return np.asarray(np.right_shift(grey, 8), dtype=np.uint8)
    values = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, float(values.min())), float(values.max())
    usual = (1, 255, 65535) if grey.dtype.kind == "f" else (65535,)
    top = next((top for top in usual if high <= top), high)
    return np.asarray(np.rint((values - low) * (255 / (top - low))), dtype=np.uint8)


def _cause(error: Exception, path: str | Path) -> str:
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if not _HEIF and str(path).lower().endswith((".heic", ".heif")):
        return f"HEIC {missing_extra('heic')}"
    return "it is empty, damaged, or not an image"
