"""Images of over eight bits: their formats, their no-data pixels, and the one scale of a set."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from oxteam import UserError
from oxteam.vision.data import images
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.scale import warnings_for
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import read_splits
from oxteam.vision.recipe import ClassifierRecipe, SavedRun

_DOWN, _ACROSS = np.mgrid[0:1:32j, 0:1:32j]
UNIT = np.dstack([_DOWN, _ACROSS, _DOWN * _ACROSS]).astype(np.float32)
RAMP = UNIT[..., 1]


def twelve(unit):
    return np.rint(unit * 4095).astype(np.uint16)


def assert_shows(pixels, unit):
    assert np.abs(pixels - 255 * np.atleast_3d(unit)).max() <= 1


def tiff(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


def opencv(values, *options):
    return lambda path: cv2.imwrite(str(path), values[..., ::-1], options)


BANDS_FIRST = np.moveaxis(UNIT, -1, 0)
OPAQUE = np.dstack([UNIT, np.ones((32, 32), np.float32)])
COLOUR = {
    "float.tif": (opencv(UNIT, cv2.IMWRITE_TIFF_COMPRESSION, 1), 1),  # older ones would take LogLuv
    "double.tif": (tiff(UNIT.astype(">f8"), photometric="rgb", bigtiff=True), 1),
    "half.tif": (tiff(UNIT.astype(np.float16), photometric="rgb"), 1),
    "planar.tif": (tiff(BANDS_FIRST, photometric="rgb", planarconfig="separate"), 1),
    "gdal.tif": (tiff(UNIT, photometric="minisblack", planarconfig="contig", compression="lzw", predictor=True), 1),
    "imagej.tif": (tiff(BANDS_FIRST, imagej=True, metadata={"axes": "CYX"}), 1),
    "alpha.tif": (tiff(twelve(OPAQUE), photometric="rgb", extrasamples=["unassalpha"]), 4095),
    "infrared.tif": (tiff(twelve(np.dstack([UNIT, RAMP])), photometric="rgb", extrasamples=["unspecified"]), 4095),
    "tiled.tif": (tiff(twelve(UNIT), photometric="rgb", tile=(16, 16), compression="zlib"), 4095),
    "twelve.tif": (opencv(twelve(UNIT)), 4095),
    "twelve.png": (opencv(twelve(UNIT)), 4095),
    "bytes.tif": (tiff(np.rint(UNIT * 255).astype(np.uint8), photometric="minisblack", planarconfig="contig"), 4095),
}


@pytest.mark.parametrize("name", COLOUR)
def test_three_bands_are_read_at_their_full_depth(tmp_path, name):
    save, white = COLOUR[name]
    save(path := tmp_path / name)
    assert_shows(images.load(path, 32, scale=[0, white]), UNIT)
    assert_shows(images.load("elsewhere", 32, path.read_bytes(), [0, white]), UNIT)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=name):
        images.check(path)


def test_five_bands_are_not_called_damaged(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((8, 8, 5), "f4"), photometric="minisblack", planarconfig="contig")
    with pytest.raises(UserError, match="5 bands are not supported"):
        images.check(tmp_path / "a.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind, white", [(np.uint8, 255), (np.uint16, 4095), (np.float32, 1)])
def test_an_uncompressed_tiff_is_turned_upright(tmp_path, orientation, kind, white):
    stored = np.random.default_rng(0).integers(0, 2, (16, 48))
    tifffile.imwrite(tmp_path / "a.tif", (stored * white).astype(kind), extratags=[(274, "H", 1, orientation)])
    reference = Image.fromarray((stored * 255).astype(np.uint8))
    reference.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(reference).convert("RGB"))
    np.testing.assert_array_equal(images.load_within(tmp_path / "a.tif", 48, [0, white]), expected)


@pytest.mark.parametrize("scale", [None, [0, 1]])
@pytest.mark.parametrize(
    "mark, declared", [(np.nan, None), (np.inf, None), (-9999, None), (-3.4e38, None), (9.97e36, None), (-7.1, "-7.1")]
)
def test_no_data_is_black_and_leaves_the_rest_alone(tmp_path, mark, declared, scale):
    holed = RAMP.copy()
    holed[:5] = mark
    tifffile.imwrite(tmp_path / "a.tif", holed, extratags=[(42113, "s", 0, declared)] if declared else [])
    pixels = images.load(tmp_path / "a.tif", 32, scale=scale)
    assert_shows(pixels[5:], RAMP[5:])
    assert not pixels[:5].any()


@pytest.mark.parametrize(
    "top, stray", [(1, 1.01), (1, 300), (1, -1), (1, -99), (1, -1e20), (1, 1e20), (0.2, 9999), (0.2, 1e9)]
)
def test_a_stray_pixel_does_not_flatten_a_picture(top, stray):
    spotted = RAMP * top
    spotted[0, 0] = stray
    assert_shows(images.from_memory(spotted, 32)[1:], top * RAMP[1:])


def test_a_tiff_in_which_zero_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", 4095 - twelve(RAMP), photometric="miniswhite")
    assert_shows(images.load(tmp_path / "a.tif", 32, scale=[0, 4095]), RAMP)


def make_set(folder, convert):
    """The classes differ only in brightness, which a scale for each image would lose."""
    for name, brightness in {"bright": 1, "dim": 0.3}.items():
        (folder / name).mkdir(parents=True)
        for number in range(4):
            tifffile.imwrite(folder / name / f"{number}.tif", convert(np.roll(RAMP, number, 1) * brightness))
    return Sources(folder)


def marked(values, mark, where):
    values[where] = mark
    return values


SETS = {
    **{
        f"{bits} bits": (lambda unit, top=2**bits - 1: np.rint(unit * top).astype(np.uint16), [0, 2**bits - 1])
        for bits in (8, 10, 12, 14, 16)
    },
    "a hot pixel": (lambda unit: marked(twelve(unit), 50_000, (0, 0)), [0, 4095]),
    "a white border": (lambda unit: marked(twelve(unit), 65535, slice(5)), [0, 4095]),
    "signed": (lambda unit: marked(twelve(unit).astype(np.int16), -9999, slice(5)), [0, 4095]),
    "reflectance": (lambda unit: marked(unit, -5000, slice(5)), [0, 1]),
    "counts": (lambda unit: unit * 3000, [0, 3000]),
    "an index": (lambda unit: 2 * unit - 1, [-1, 1]),
    "kelvin": (lambda unit: 280 + 40 * unit, [280, 320]),
}


@pytest.mark.parametrize("kind", SETS)
def test_a_set_gets_one_scale(tmp_path, kind):
    convert, expected = SETS[kind]
    splits = read_splits(sources := make_set(tmp_path, convert), 0)
    assert splits.scale == expected and len(splits.notes) == 1
    assert read_splits(sources, 0) == splits  # now from the cache
    cache = ImageCache([tmp_path / "bright/0.tif", tmp_path / "dim/0.tif"], 32, 0, splits.scale)
    assert_shows(cache[0][5:], RAMP[5:])
    assert_shows(cache[1][5:], 0.3 * RAMP[5:])


def test_only_training_images_choose_the_scale_and_others_get_a_warning(tmp_path):
    make_set(tmp_path / "train", twelve)
    make_set(tmp_path / "test", lambda unit: twelve(unit) * 16)
    Image.fromarray((RAMP * 255).astype(np.uint8)).save(tmp_path / "train/dim/byte.png")
    splits = read_splits(Sources(tmp_path), 0)
    assert splits.scale == [0, 4095]
    assert "1 image (byte.png) has 8 bits" in splits.notes[1]
    assert "8 images" in splits.notes[2] and "over the scale of 0 to 4,095" in splits.notes[2]


def test_images_to_predict_that_do_not_suit_the_model(tmp_path, photos):
    tifffile.imwrite(path := tmp_path / "twelve.tif", twelve(RAMP))
    assert warnings_for([path, twelve(UNIT)], [0, 4095]) == warnings_for([*photos.rglob("*.jpg"), UNIT], None) == []
    assert "(twelve.tif) has values so low" in warnings_for([path], None)[0]
    assert "(image 2) has values so low" in warnings_for([path, UNIT], [0, 4095])[0]
    assert "come out white" in warnings_for([path], [0, 255])[0]
    assert "no-data pixels only" in warnings_for([np.full((8, 8), np.nan)], [0, 1])[0]


def test_a_run_from_before_there_were_scales_keeps_its_pixels(tmp_path):
    sources = make_set(tmp_path / "set", twelve)
    for scale in (None, [0, 1023]):
        SavedRun(ClassifierRecipe(), "", None, scale).write(tmp_path)
        assert read_splits(sources, 0, resumed=SavedRun.read(tmp_path)).scale == scale
    np.testing.assert_array_equal(images.load(tmp_path / "set/bright/0.tif", 32)[..., 0], twelve(RAMP) >> 8)


def test_a_picture_in_memory_gives_the_pixels_of_its_file(tmp_path):
    cv2.imwrite(str(path := tmp_path / "a.png"), twelve(UNIT)[..., ::-1])
    expected = images.load(path, 20, scale=[0, 4095])
    eight = np.rint(twelve(UNIT) / 4095 * 255).astype(np.uint8)
    with Image.open(path) as opened:
        for same in (opened, twelve(UNIT), twelve(BANDS_FIRST), eight, eight.astype(int), Image.fromarray(eight)):
            np.testing.assert_array_equal(images.from_memory(same, 20, [0, 4095]), expected)
    with pytest.raises(UserError, match=r"shape \(2, 32, 32, 3\) is not an image"):
        images.from_memory(np.stack([eight, eight]), 20)


def test_signed_bytes_do_not_wrap_around(tmp_path):
    tifffile.imwrite(path := tmp_path / "signed.tif", np.rint(200 * RAMP - 100).astype(np.int8))
    assert_shows(images.load(path, 32, scale=[-100, 100]), np.rint(200 * RAMP) / 200)
