"""Cutting large pictures: each tile is compared with the same part of the picture read whole."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from oxteam import UserError
from oxteam.vision.data import images
from oxteam.vision.maps import pictures, tiles
from oxteam.vision.maps.files import for_mapping
from oxteam.vision.maps.pictures import Box, open_picture

RGB = np.random.default_rng(0).integers(1, 255, (70, 105, 3), dtype=np.uint8)
RGBA = np.dstack([RGB, RGB[..., 0]])
SCALE = [0, 4095]


def tiff(values=RGB, photometric="rgb", **options):
    return lambda path: tifffile.imwrite(path, values, photometric=photometric, **options)


def pillow(kind, mode="RGB", orientation=1, **options):
    exif = Image.Exif()
    exif[274] = orientation
    return lambda path: Image.fromarray(RGB).convert(mode).save(path, kind, exif=exif, **options)


WRITERS = {
    "one strip": tiff(),
    "strips": tiff(rowsperstrip=9),
    "compressed strips": tiff(rowsperstrip=9, compression="lzw", predictor=True),
    "one compressed strip": tiff(rowsperstrip=70, compression="zlib"),
    "tiles": tiff(tile=(16, 48), bigtiff=True),
    "jpeg tiles": tiff(np.dstack([RGB[..., 0]] * 3), tile=(32, 32), compression="jpeg"),
    "planes": tiff(RGB.transpose(2, 0, 1), planarconfig="separate", rowsperstrip=8),
    "tiled planes": tiff(RGB.transpose(2, 0, 1), planarconfig="separate", tile=(16, 16), compression="zlib"),
    "pages": tiff(RGB.transpose(2, 0, 1) * np.uint16(16), "minisblack"),
    "alpha": tiff(RGBA, extrasamples=["unassalpha"], tile=(16, 16)),
    "a fourth band": tiff(RGBA * np.uint16(16), extrasamples=["unspecified"]),
    "big-endian 12 bits": tiff(RGB * np.uint16(16), byteorder=">"),
    "float grey": tiff(RGB[..., 0] * np.float32(16), "minisblack", tile=(16, 16)),
    "palette": pillow("TIFF", "P"),
    "cmyk, turned": pillow("TIFF", "CMYK", 6),
    "jpeg, turned": pillow("JPEG", orientation=8),
    "png with a transparent colour": pillow("PNG", "P", transparency=3),
    **{f"orientation {n}": tiff(tile=(16, 16), extratags=[(274, "H", 1, n)]) for n in range(2, 9)},
}


@pytest.mark.parametrize("kind", WRITERS)
def test_tiles_are_the_parts_of_the_whole_picture(kind, tmp_path, monkeypatch):
    WRITERS[kind](path := tmp_path / "picture")
    with images.decoded(path, None, None, SCALE) as image:
        whole = np.asarray(image)
    for block_bytes in (7000, 10**8):
        monkeypatch.setattr(tiles, "_BLOCK_BYTES", block_bytes)
        with open_picture(path) as picture:
            found, covered = list(tiles.cut(picture, 32)), np.zeros(whole.shape[:2])
            assert len(found) == tiles.count_tiles(picture, 32) == 12
        assert (places := [(tile.row, tile.column) for tile, _ in found]) == sorted(places)
        for tile, raster in found:
            assert tile.box[2:] == (32, 32)
            np.testing.assert_array_equal(images.to_rgb(raster, SCALE), whole[tile.box.slices])
            covered[tile.cell.slices] += 1
        assert (covered == 1).all()


def test_a_tile_larger_than_the_picture_is_cut_to_it(tmp_path):
    tiff()(tmp_path / "a.tif")
    with open_picture(tmp_path / "a.tif") as picture:
        assert [tile.box for tile, _ in tiles.cut(picture, 80)] == [(0, 0, 80, 70), (25, 0, 80, 70)]


@pytest.mark.parametrize("mark", ["alpha", "declared", "nan", "black", "white"])
def test_tiles_without_data(mark, tmp_path):
    values = {"alpha": RGBA, "nan": RGB / np.float32(255)}.get(mark, RGB).copy()
    values[:, :52] = {"alpha": (9, 9, 9, 0), "declared": 7, "nan": np.nan, "black": 0, "white": 255}[mark]
    tiff(values, extratags=[(42113, "s", 0, "7")] if mark == "declared" else [])(tmp_path / "a.tif")
    with open_picture(tmp_path / "a.tif") as picture:
        kept = {tile.column for tile, raster in tiles.cut(picture, 32) if tiles.holds_data(raster)}
    assert kept == ({1, 2, 3} if mark in ("black", "white") else {2, 3})


@pytest.mark.parametrize("options", [{}, {"tile": (64, 64)}, {"rowsperstrip": 4, "compression": "zlib"}], ids=str)
def test_memory_is_bounded_and_a_tiff_may_pass_the_limit_of_other_formats(options, tmp_path, monkeypatch):
    tiff(np.full((1500, 3000, 3), 99, np.uint8), **options)(tmp_path / "a.tif")
    monkeypatch.setattr(tiles, "_BLOCK_BYTES", 500_000)
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    tracemalloc.start()
    try:
        with open_picture(tmp_path / "a.tif") as picture:
            assert sum(bool((raster.values == 99).all()) for _, raster in tiles.cut(picture, 100)) == 450
        assert tracemalloc.get_traced_memory()[1] < 1_500_000  # of the picture's 13,500,000
    finally:
        tracemalloc.stop()


def test_what_cannot_be_mapped_is_refused_from_its_header(tmp_path, monkeypatch):
    def refusal(name, side=32):
        with pytest.raises(UserError) as caught:
            for_mapping([tmp_path / name], side, None, False)
        return str(caught.value)

    pillow("PNG")(tmp_path / "a.png")
    WRITERS["one compressed strip"](tmp_path / "a.tif")
    (tmp_path / "cut.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-100])
    (tmp_path / "empty.jpg").touch()
    assert "truncated" in refusal("cut.tif").splitlines()[-1]
    assert "it is empty" in refusal("empty.jpg")
    assert "from 8 to 8192" in refusal("a.png", 0)
    monkeypatch.setattr(tiles, "MAX_TILES", 11)
    assert "would make 12 tiles" in refusal("a.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    monkeypatch.setattr(pictures, "MAX_SEGMENT_BYTES", 1000)
    assert all("Save it as a tiled TIFF" in refusal(name) for name in ("a.png", "a.tif"))


@pytest.mark.parametrize("raster_type, middle", [(1, (500_010, 6_999_993)), (2, (500_009.75, 6_999_993.125))])
@pytest.mark.parametrize("as_matrix", [False, True])
def test_the_coordinates_of_a_geotiff(as_matrix, raster_type, middle, tmp_path):
    matrix = [(34264, "d", 16, (0.5, 0, 0, 5e5, 0, -0.25, 0, 7e6, 0, 0, 0, 0, 0, 0, 0, 1))]
    tied = [(33550, "d", 3, (0.5, 0.25, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 7e6, 0))]
    keys = 34735, "H", 8, (1, 1, 0, 1, 1025, 0, 1, raster_type)
    tiff(extratags=[*(matrix if as_matrix else tied), keys])(tmp_path / "a.tif")
    with open_picture(tmp_path / "a.tif") as picture:
        assert picture.coordinates(Box(10, 18, 20, 20)) == middle
