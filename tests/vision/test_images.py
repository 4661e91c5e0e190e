"""Pictures as cameras and programs save them."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from oxteam import UserError
from oxteam.vision.data import images
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.dataset import augmented
from oxteam.vision.recipe import Augment

_DOWN, _ACROSS = np.mgrid[0:1:48j, 0:1:64j]
PICTURE = (255 * np.dstack([_DOWN, _ACROSS, _DOWN * _ACROSS])).astype(np.uint8)
GREY = PICTURE[..., 1]


def saver(pixels, mode=None, **options):
    return lambda path: Image.fromarray(pixels).convert(mode).save(path, **options)


def oriented(tag, pixels, **options):
    exif = Image.Exif()
    exif[274] = tag
    return saver(pixels, exif=exif.tobytes(), **options)


def sixteen_bit_colour(path):
    cv2.imwrite(str(path), PICTURE[..., ::-1].astype(np.uint16) * 257)


# By file name: how to save the picture, and how many levels a lossy format may be off on average.
FORMATS = {
    "plain.JPG": (saver(PICTURE, quality=95), 2),
    "progressive.jpeg": (saver(PICTURE, quality=95, progressive=True), 2),
    "cmyk.jpg": (saver(PICTURE, "CMYK", quality=95), 2),
    "cmyk.tif": (saver(PICTURE, "CMYK"), 0),
    "packed.TIFF": (saver(PICTURE, compression="tiff_lzw"), 0),
    "lossless.webp": (saver(PICTURE, lossless=True), 0),
    "old.bmp": (saver(PICTURE), 0),
    "web.avif": (saver(PICTURE, quality=95), 3),
    "phone.HEIC": (saver(PICTURE, quality=95), 3),
    "a png in truth.jpg": (saver(PICTURE, format="PNG"), 0),
    "雑草 №1.png": (saver(PICTURE), 0),
    "alpha.png": (saver(PICTURE, "RGBA"), 0),
    "palette.png": (lambda path: Image.fromarray(PICTURE).quantize(256).save(path), 4),
    "deep.png": (sixteen_bit_colour, 0),
    "deep.tif": (sixteen_bit_colour, 0),
    "turned.jpg": (oriented(6, np.rot90(PICTURE), quality=95), 2),
    "turned.png": (oriented(8, np.rot90(PICTURE, -1)), 0),
    "turned.tif": (oriented(6, np.rot90(PICTURE)), 0),
    "turned.heic": (oriented(6, np.rot90(PICTURE), quality=95), 3),
    "mirrored.webp": (oriented(2, PICTURE[:, ::-1], lossless=True), 0),
    "grey.png": (saver(GREY), 0),
    "grey alpha.png": (saver(GREY, "LA"), 0),
    "grey deep.png": (saver(GREY.astype(np.uint16) * 257), 0),
    "grey big-endian.tif": (saver((GREY.astype(np.uint16) * 257).astype(">u2")), 0),
    "grey 32 bits.tif": (saver(GREY.astype(np.int32) * 257), 0),
    "grey float.tif": (saver(GREY.astype(np.float32) / 255), 0),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_picture_in_another_format_gives_the_same_pixels(tmp_path, name):
    save, tolerance = FORMATS[name]
    save(tmp_path / name)
    clean = Image.fromarray(GREY if name.startswith("grey") else PICTURE).convert("RGB")
    expected = np.asarray(clean.resize((32, 32), Image.Resampling.BILINEAR)).astype(int)
    images.check(tmp_path / name)
    assert np.abs(images.load(tmp_path / name, 32) - expected).mean() <= tolerance


def test_what_is_transparent_is_white(tmp_path):
    Image.fromarray(np.dstack([PICTURE, 0 * GREY])).save(tmp_path / "clear.png")
    assert (images.load(tmp_path / "clear.png", 8) == 255).all()


def test_twelve_megapixels_are_never_decoded_whole(tmp_path, monkeypatch):
    Image.fromarray(PICTURE).resize((4000, 3000)).save(tmp_path / "large.jpg")
    expected = np.asarray(Image.fromarray(PICTURE).resize((96, 96))).astype(int)
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda self, *a, **k: (sizes.append(self.size), resize(self, *a, **k))[1]
    )
    assert np.abs(images.load(tmp_path / "large.jpg", 96) - expected).mean() < 2
    assert sizes == [(500, 375)]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp", "heic", "avif"])
@pytest.mark.parametrize("share", [0, 0.02, 0.8])
def test_a_truncated_image_is_named(tmp_path, suffix, share):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    for read in (images.check, lambda path: images.load(path, 16)):
        with pytest.raises(UserError, match=rf"cut\.{suffix}: \w"):
            read(path)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "vast.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match="50,000 x 50,000 pixels are over the limit of 250,000,000"):
        images.load(path, 16)


def test_heic_without_its_extra_names_the_extra(tmp_path, monkeypatch):
    Image.fromarray(PICTURE).save(tmp_path / "phone.heic")
    monkeypatch.setattr(images, "_HEIF", [])
    monkeypatch.setattr(images, "FORMATS", ["JPEG"])
    with pytest.raises(UserError, match=r'pip install "\.\[heic\]"'):
        images.load(tmp_path / "phone.heic", 16)


@pytest.fixture
def decodes(monkeypatch):
    seen, load = [], images.load
    monkeypatch.setattr(images, "load", lambda path, *more: (seen.append(path), load(path, *more))[1])
    return seen


def test_the_cache_keeps_to_its_bound_and_gives_the_same_pixels(photos, decodes):
    paths = sorted(photos.rglob("*.jpg"))[:10]
    store = ImageCache(paths, 16, cache_bytes=4 * 16 * 16 * 3 + 5)
    first = [store[number].copy() for number in range(10)]
    np.testing.assert_array_equal([store[number] for number in range(10)], first)
    assert len(decodes) == 10 + 6


def test_a_prefetched_image_is_decoded_once(photos, decodes):
    paths = sorted(photos.rglob("*.jpg"))[:10]
    store = ImageCache(paths, 16, cache_bytes=0)
    store.prefetch(range(10))
    store.prefetch(range(5))
    got = [store[number] for number in range(10)]
    assert len(decodes) == 10
    np.testing.assert_array_equal(got, [images.load(path, 16) for path in paths])


@pytest.mark.parametrize("kind, views", [(Augment.overhead, 8), (Augment.upright, 2), (Augment.none, 1)])
def test_augmentation_gives_each_view(kind, views):
    torch.manual_seed(0)
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    assert len({augmented(pixels, kind).tobytes() for _ in range(100)}) == views
