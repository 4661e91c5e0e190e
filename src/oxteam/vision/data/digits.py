"""The demo's data: scikit-learn's bundled handwritten digits (Alpaydin and Kaynak, UCI), written out as pictures."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from oxteam import storage
from oxteam.vision.data.sources import Sources
from oxteam.vision.recipe import Augment

# Digits are not photographs from above: a turned 6 is a 9.
CHOICES = {"model": "test_resnet", "pretrained": False, "image_size": 32, "augment": Augment.none, "epochs": 8}
_ONE_TO_TEST_IN = 6


def write_digits(folder: Path) -> Sources:
    digits = load_digits()
    with storage.writing(folder):
        for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
            path = folder / ("train" if number % _ONE_TO_TEST_IN else "test") / str(digit) / f"{number:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 - ink * 255 / 16).astype(np.uint8)).save(path)
    return Sources(folder / "train", test=folder / "test")
