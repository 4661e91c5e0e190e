import numpy as np
import pytest
import torch
from PIL import Image

from oxteam import UserError
from oxteam.vision import images
from oxteam.vision.dataset import augmented
from oxteam.vision.recipe import Augment


@pytest.fixture
def decodes(monkeypatch):
    seen, load = [], images.load
    monkeypatch.setattr(images, "load", lambda path, *more: (seen.append(path), load(path, *more))[1])
    return seen


def test_the_cache_keeps_to_its_bound_and_gives_the_same_pixels(photos, decodes):
    paths = sorted(photos.rglob("*.jpg"))[:10]
    store = images.ImageStore(paths, 16, cache_bytes=4 * 16 * 16 * 3 + 5)
    first = [store[number].copy() for number in range(10)]
    np.testing.assert_array_equal([store[number] for number in range(10)], first)
    assert len(decodes) == 10 + 6


def test_a_prefetched_image_is_decoded_once(photos, decodes):
    paths = sorted(photos.rglob("*.jpg"))[:10]
    store = images.ImageStore(paths, 16, cache_bytes=0)
    store.prefetch(range(10))
    store.prefetch(range(5))
    got = [store[number] for number in range(10)]
    assert len(decodes) == 10
    np.testing.assert_array_equal(got, [images.load(path, 16) for path in paths])


def test_exif_rotation_and_sixteen_bits(tmp_path):
    upright = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(upright.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for name in ("turned.png", "deep.png"):
        np.testing.assert_array_equal(images.load(tmp_path / name, 8), np.dstack([upright] * 3))


def test_a_truncated_image_is_named(photos, tmp_path):
    (tmp_path / "cut.jpg").write_bytes((photos / "soil" / "soil00.jpg").read_bytes()[:-400])
    with pytest.raises(UserError, match=r"cut\.jpg"):
        images.load(tmp_path / "cut.jpg", 16)


@pytest.mark.parametrize("kind, views", [(Augment.overhead, 8), (Augment.upright, 2), (Augment.none, 1)])
def test_augmentation_gives_each_view(kind, views):
    torch.manual_seed(0)
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    assert len({augmented(pixels, kind).tobytes() for _ in range(100)}) == views
