"""Reading part of a large picture. A TIFF is read piece by piece; other formats can only be decoded whole."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from oxteam.errors import size_in_words
from oxteam.vision.data import images, rasters
from oxteam.vision.data.rasters import Raster

Samples = NDArray[Any]  # (height, width, bands): grey or RGB, and then perhaps alpha

MAX_SEGMENT_BYTES = 1_000_000_000  # of one compressed strip or tile of a TIFF, once decoded
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_CURE = "Save it as a tiled TIFF, which may be of any size: gdal_translate -co TILED=YES IN OUT.tif"
_GDAL_NODATA, _PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _GEO_KEYS = 42113, 33550, 33922, 34264, 34735
_GREY, _RGB, _YCBCR, _JPEG = 1, 2, 6, 7


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def relative_to(self, other: "Box") -> "Box":
        return self._replace(x=self.x - other.x, y=self.y - other.y)


class Picture(ABC):
    """Boxes are in pixels of the upright picture, from its top left corner."""

    def __init__(self, path: Path, stored_size: tuple[int, int], pixel_bytes: int) -> None:
        self.path, self.pixel_bytes = path, pixel_bytes
        self.stored_size = stored_size  # width and height before it is turned upright, which cost no decoding

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]: ...

    @abstractmethod
    def read(self, box: Box) -> Samples: ...

    @abstractmethod
    def raster(self, samples: Samples) -> Raster:
        """Some of what `read` gave, with what the file says of its values."""

    def coordinates(self, box: Box) -> tuple[float, float] | None:
        """Of the middle of `box`, in the picture's own coordinate system if it has one."""
        return None


@contextmanager
def open_picture(path: Path) -> Iterator[Picture]:
    """Reads only the header."""
    with ExitStack() as stack:
        with images.reading(path):
            if not path.is_file():  # opening a pipe would wait for ever
                raise ValueError("it is not a file")
            file = stack.enter_context(path.open("rb"))
            is_tiff = file.read(4) in _TIFF_STARTS
            file.seek(0)
            if is_tiff:
                page = stack.enter_context(tifffile.TiffFile(file, is_ome=False)).pages.first
                size = page.imagewidth, page.imagelength
                picture = _Tiff(path, page) if _Tiff.can_read(page) else _Whole(path, size, "this kind of TIFF")
            else:
                with Image.open(file, formats=images.FORMATS) as image:
                    picture = _Whole(path, image.size, f"a {image.format} file")
        yield picture


class _Whole(Picture):
    def __init__(self, path: Path, size: tuple[int, int], kind: str) -> None:
        super().__init__(path, size, pixel_bytes=16)  # with the copies that Pillow makes
        if size[0] * size[1] > images.MAX_PIXELS:
            raise ValueError(
                f"{kind} can only be read whole, and its {size[0]:,} x {size[1]:,} pixels "
                f"are over the limit of {images.MAX_PIXELS:,}. {_CURE}"
            )

    @cached_property
    def _image(self) -> Image.Image | Raster:
        with images.opened(self.path, None, None) as image:
            return image

    @property
    def size(self) -> tuple[int, int]:
        image = self._image
        return (image.values.shape[1], image.values.shape[0]) if isinstance(image, Raster) else image.size

    def read(self, box: Box) -> Samples:
        if isinstance(image := self._image, Raster):
            return np.dstack([bands[box.slices] for bands in (image.values, image.alpha) if bands is not None])
        part = image.crop((box.x, box.y, box.x + box.width, box.y + box.height))
        return np.asarray(part.convert("RGBA" if image.has_transparency_data else "RGB"))

    def raster(self, samples: Samples) -> Raster:
        part, whole = rasters.from_array(samples), self._image
        return replace(whole, values=part.values, alpha=part.alpha) if isinstance(whole, Raster) else part


class _Tiff(Picture):
    @staticmethod
    def can_read(page: Any) -> bool:
        tiff, bands = page.parent, _bands_of(page)
        if page.samplesperpixel == 1 and (tiff.is_shaped or tiff.is_imagej) and tiff.series[0].ndim > 2:
            return False  # its bands may be pages of their own
        is_colour = page.photometric == _RGB or (page.photometric, page.compression) == (_YCBCR, _JPEG)
        is_numbers = page.dtype is not None and page.dtype.kind in "uif" and page.bitspersample >= 8
        return bool((is_colour or page.photometric == _GREY) and bands and is_numbers and page.imagedepth == 1)

    def __init__(self, path: Path, page: Any) -> None:
        super().__init__(path, (page.imagewidth, page.imagelength), page.samplesperpixel * page.dtype.itemsize)
        if not all(self.stored_size):
            raise ValueError("it has no pixels")
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
            raise ValueError("image file is truncated")
        self._page = page
        self._planes, *_, self._bands = page.shaped  # bands are either in planes of their own or side by side
        strip = min(page.rowsperstrip, page.imagelength), page.imagewidth
        self._segment = (page.tilelength, page.tilewidth) if page.is_tiled else strip
        self._last: tuple[int, Samples] | None = None
        stored_as_is = (page.compression, page.predictor, page.fillorder) == (1, 1, 1)
        self._raw = stored_as_is and not page.is_tiled and page.bitspersample == 8 * page.dtype.itemsize
        if not self._raw and self._segment[0] * self._segment[1] * self.pixel_bytes > MAX_SEGMENT_BYTES:
            raise ValueError(f"it is compressed in pieces of over {size_in_words(MAX_SEGMENT_BYTES)}. {_CURE}")
        self._no_data = None
        with suppress(TypeError, ValueError):
            self._no_data = float(page.tags.valueof(_GDAL_NODATA))
        self._orientation = page.tags.valueof(ExifTags.Base.Orientation.value)
        self._transposed = self._orientation in (5, 6, 7, 8)

    @property
    def size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if self._transposed else self.stored_size

    def read(self, box: Box) -> Samples:
        with images.reading(self.path):
            samples, bands = self._read(self._stored(box)), _bands_of(self._page)
        return rasters.upright(samples if len(bands) == samples.shape[2] else samples[..., bands], self._orientation)

    def raster(self, samples: Samples) -> Raster:
        return replace(rasters.from_array(samples), no_data=self._no_data)

    def coordinates(self, box: Box) -> tuple[float, float] | None:
        tags, stored = self._page.tags, self._stored(box)
        keys = tags.valueof(_GEO_KEYS, ())
        # Key 1025 is 2 if whole numbers are the middles of pixels, and not their corners.
        shift = 0.5 if (1025, 2) in zip(keys[4::4], keys[7::4], strict=False) else 0.0
        x, y = stored.x + stored.width / 2 - shift, stored.y + stored.height / 2 - shift
        if (matrix := tags.valueof(_TRANSFORMATION)) is not None:
            east, north = np.reshape(matrix, (4, 4))[:2] @ (x, y, 0, 1)
            return float(east), float(north)
        tie, step = tags.valueof(_TIE_POINTS), tags.valueof(_PIXEL_SCALE)
        if tie is None or step is None:
            return None
        return tie[3] + (x - tie[0]) * step[0], tie[4] - (y - tie[1]) * step[1]

    def _stored(self, box: Box) -> Box:
        x, y, width, height = (box.y, box.x, box.height, box.width) if self._transposed else box
        if self._orientation in (2, 3, 7, 8):
            x = self.stored_size[0] - x - width
        if self._orientation in (3, 4, 6, 7):
            y = self.stored_size[1] - y - height
        return Box(x, y, width, height)

    def _read(self, box: Box) -> Samples:
        page, (high, wide) = self._page, self._segment
        samples = np.zeros((box.height, box.width, page.samplesperpixel), page.dtype)
        if self._no_data:  # for the segments that a sparse file leaves out
            with np.errstate(all="ignore"):
                samples[:] = np.array(self._no_data).astype(page.dtype)
        down, across = -(-page.imagelength // high), -(-page.imagewidth // wide)
        rows = range(box.y // high, (box.y + box.height - 1) // high + 1)
        columns = range(box.x // wide, (box.x + box.width - 1) // wide + 1)
        for plane, row, column in itertools.product(range(self._planes), rows, columns):
            if page.databytecounts[index := (plane * down + row) * across + column]:
                segment = Box(column * wide, row * high, wide, high)
                x, y = max(box.x, segment.x), max(box.y, segment.y)
                right, bottom = min(box.x + box.width, segment.x + wide), min(box.y + box.height, segment.y + high)
                shared = Box(x, y, right - x, bottom - y)
                target = samples[shared.relative_to(box).slices][..., plane : plane + self._bands]
                (self._copy_raw if self._raw else self._copy_decoded)(index, shared.relative_to(segment), target)
        return samples

    def _copy_raw(self, index: int, part: Box, target: Samples) -> None:
        """Row by row, since an uncompressed picture is often one strip."""
        page = self._page
        kind = page.dtype.newbyteorder(page.parent.byteorder)
        pixel = self._bands * kind.itemsize
        for row in range(part.height):
            start = page.dataoffsets[index] + ((part.y + row) * page.imagewidth + part.x) * pixel
            target[row] = np.frombuffer(self._bytes(start, part.width * pixel), kind).reshape(part.width, self._bands)

    def _copy_decoded(self, index: int, part: Box, target: Samples) -> None:
        page = self._page
        if self._last is None or self._last[0] != index:  # a picture of one strip is decoded once
            self._last = None
            content = self._bytes(page.dataoffsets[index], page.databytecounts[index])
            self._last = index, page.decode(content, index, jpegtables=page.jpegtables)[0][0]
        target[:] = self._last[1][part.slices]

    def _bytes(self, start: int, length: int) -> bytes:
        file = self._page.parent.filehandle
        file.seek(start)
        return bytes(file.read(length))


def _bands_of(page: Any) -> list[int]:
    """Those of grey or RGB, and then of alpha if there is any. Empty if it is not known which are the colours."""
    bands, is_grey = page.samplesperpixel, page.photometric == _GREY
    has_alpha = page.extrasamples[-1] in (1, 2) if page.extrasamples else bands == 4 and not is_grey
    colours = bands - has_alpha
    if (is_grey and colours not in (1, 3)) or (not is_grey and colours < 3):
        return []
    return [*range(min(colours, 3)), *([bands - 1] if has_alpha else [])]
