"""Blur a photograph, then find its edges, as edges.png: edges.py PHOTOGRAPH [TEAM]."""

import math
import sys
from contextlib import nullcontext

from PIL import Image

import oxteam

WEIGHTS = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)


def pixel(picture, i, j):
    height, width = picture.shape
    return picture[min(max(i, 0), height - 1), min(max(j, 0), width - 1)]


@oxteam.kernel
def blur(at, picture):
    total = 0.0
    for di, row_weight in enumerate(WEIGHTS, -2):
        for dj, weight in enumerate(WEIGHTS, -2):
            total += row_weight * weight * pixel(picture, at[0] + di, at[1] + dj)
    return total / 255


@oxteam.kernel
def edges(at, picture):
    i, j = at
    down = across = 0.0
    for d, weight in (-1, 1), (0, 2), (1, 1):
        down += weight * (pixel(picture, i + 1, j + d) - pixel(picture, i - 1, j + d))
        across += weight * (pixel(picture, i + d, j + 1) - pixel(picture, i + d, j - 1))
    return math.sqrt(down**2 + across**2)


if __name__ == "__main__":
    grey = Image.open(sys.argv[1]).convert("L")
    shape = grey.height, grey.width
    with oxteam.Team.connect(sys.argv[2]) if sys.argv[2:] else nullcontext() as team:
        blurred = blur.over(shape, team, precision=32, keep=True)(grey)
        edges.over(shape, team, image=True)(blurred).save("edges.png")
    print("Wrote edges.png.")
