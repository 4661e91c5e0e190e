"""The Mandelbrot set, as mandelbrot.png. Give an invite or a team's name, and its machines and browsers help."""

import math
import sys
from contextlib import nullcontext

import oxteam


@oxteam.kernel
def escape_time(at, step, limit):
    real, imaginary = -2.1 + step * at[1], -1.2 + step * at[0]
    x = y = 0.0
    turns = 0
    while x * x + y * y <= 4 and turns < limit:
        x, y = x * x - y * y + real, 2 * x * y + imaginary
        turns += 1
    return turns


@oxteam.kernel
def colour(at, step, limit):
    turns = escape_time(at, step, limit)
    if turns == limit:
        return 0, 0, 0
    shade = math.log(1 + turns) / math.log(limit)
    return 1.6 * shade**1.5, 1.2 * shade**2, 0.2 + 0.6 * math.sin(math.pi * shade)


if __name__ == "__main__":
    reports = []
    with oxteam.Team.connect(sys.argv[1]) if sys.argv[1:] else nullcontext() as team:
        picture = colour.over((1200, 1500), team, image=True, on_progress=reports.append)(2.4 / 1200, 1000)
    picture.save("mandelbrot.png")
    print("Wrote mandelbrot.png. Pixels by worker:", dict(reports[-1].cells))
