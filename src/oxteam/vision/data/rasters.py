"""Scientific images, which Pillow cannot read or would cut to eight bits: their values as they were stored."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from oxteam.errors import size_in_words

MAX_PIXELS = 250_000_000
MAX_BYTES = 2_000_000_000  # of one image's values

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG = b"\x89PNG\r\n\x1a\n"
_ORIENTATION, _GDAL_NODATA = 274, 42113
_GREY, _RGB = (0, 1), 2  # TIFF's photometric interpretations
_ALPHA = (1, 2)  # and its kinds of extra sample
_SIGNED = 2  # and a sample format, which Pillow reads as unsigned

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # of damaged metadata, which does not stop a picture


@dataclass(frozen=True)
class Raster:
    values: NDArray[Any]  # (height, width, 1 or 3), upright
    alpha: NDArray[Any] | None = None
    no_data: float | None = None  # the value that the file declares
    paged: bool = False  # whether each band was a page of its own
    inverted: bool = False  # whether the file says that zero is white


def require_within_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        hint = " (`oxteam predict --tile` reads a larger TIFF piece by piece)"
        raise ValueError(f"its {width:,} x {height:,} pixels are over the limit of {MAX_PIXELS:,}{hint}")


def read_tiff(file: BinaryIO) -> Raster | None:
    """None for any other format, and for the ordinary TIFFs that Pillow reads well."""
    if not _head(file).startswith(_TIFF):
        return None
    import tifffile

    try:
        tiff = tifffile.TiffFile(file, name="image.tif", is_ome=False)  # OME metadata may name other files
        page = tiff.pages.first
    except Exception:
        return None  # Pillow says what is wrong
    is_grey = page.photometric in _GREY
    is_ordinary = page.bitspersample <= 8 and page.sampleformat != _SIGNED and not _has_grey_bands(page)
    if not (is_grey or page.photometric == _RGB) or is_ordinary:
        return None
    require_within_limit(page.imagewidth, page.imagelength)
    if page.dtype is None or page.dtype.kind not in "uif" or page.imagedepth > 1:
        raise ValueError("complex numbers and volumes are not supported")
    if any(map(lambda start, size: start + size > tiff.filehandle.size, page.dataoffsets, page.databytecounts)):
        raise ValueError("image file is truncated")
    pages = (tiff.imagej_metadata or {}).get("images", 1)
    if page.is_contiguous and pages * page.nbytes > tiff.filehandle.size:  # only the first band would be read
        raise ValueError("image file is truncated")

    stack = tiff.series[0] if page.samplesperpixel == 1 and (tiff.is_shaped or tiff.is_imagej) else None
    if stack is not None and stack.axes in ("CYX", "QYX", "YXS", "YXC") and 3 in (stack.shape[0], stack.shape[-1]):
        values = _values(stack)
        paged = values.shape[-1] != 3
        values, has_alpha = np.moveaxis(values, 0, -1) if paged else values, False
    else:
        values, paged = _values(page), False
        values = np.moveaxis(values, 0, -1) if page.axes.startswith("S") else np.atleast_3d(values)
        has_alpha = page.extrasamples[-1] in _ALPHA if page.extrasamples else values.shape[-1] == 4 and not is_grey
    values = upright(values, page.tags.valueof(_ORIENTATION))
    colours = values[..., : values.shape[-1] - has_alpha]
    if is_grey and colours.shape[-1] not in (1, 3):
        raise ValueError(f"{colours.shape[-1]} bands are not supported; save one of them, or three")
    no_data = None
    with suppress(TypeError, ValueError):
        no_data = float(page.tags.valueof(_GDAL_NODATA))
    return Raster(colours[..., :3], values[..., -1] if has_alpha else None, no_data, paged, page.photometric == 0)


def is_deep_colour_png(file: BinaryIO) -> bool:
    head = _head(file)
    return head.startswith(_PNG) and head[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # bits, and colour type


def read_png(file: BinaryIO, orientation: object) -> Raster:
    import imagecodecs

    file.seek(0)
    return from_array(upright(imagecodecs.png_decode(file.read()), orientation))


def from_array(values: NDArray[Any]) -> Raster:
    """From grey or RGB, with or without alpha, as (height, width, bands)."""
    values = np.atleast_3d(values)
    return Raster(values) if values.shape[-1] % 2 else Raster(values[..., :-1], values[..., -1])


def upright(values: NDArray[Any], orientation: object) -> NDArray[Any]:
    """`orientation` is EXIF's, from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values


def _has_grey_bands(page: Any) -> bool:
    """As GDAL saves bands that it was not told are red, green and blue."""
    return bool(page.photometric in _GREY and page.samplesperpixel > 2)


def _values(source: Any) -> NDArray[Any]:
    if math.prod(source.shape) * source.dtype.itemsize > MAX_BYTES:
        raise ValueError(f"its values are over the limit of {size_in_words(MAX_BYTES)}")
    values: NDArray[Any] = source.asarray(maxworkers=1)
    return values


def _head(file: BinaryIO) -> bytes:
    file.seek(0)
    head = file.read(26)
    file.seek(0)
    return head
