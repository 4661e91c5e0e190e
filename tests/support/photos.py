"""Small pictures whose class is their colour."""

import numpy as np
from PIL import Image

COLOURS = {"grass": (40, 170, 60), "soil": (150, 90, 40), "water": (40, 80, 190)}


def make_photos(folder, colours=COLOURS, each=20, seed=0):
    noise = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = np.clip(noise.normal(colour, 30, (40, 48, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{name}{number:02}.jpg")
    return folder
