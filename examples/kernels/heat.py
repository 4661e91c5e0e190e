"""Heat spreading through a cube. With an invite or a team's name, the cube stays on that team's workers throughout."""

import sys
from contextlib import nullcontext

import numpy as np

import oxteam

RATE = 0.1


@oxteam.kernel
def diffuse(at, heat):
    i, j, k = at
    n = len(heat)
    if i == 0 or j == 0 or k == 0 or i == n - 1 or j == n - 1 or k == n - 1:
        return heat[at]  # the walls keep their temperature
    around = heat[i - 1, j, k] + heat[i + 1, j, k] + heat[i, j - 1, k] + heat[i, j + 1, k]
    return heat[at] + RATE * (around + heat[i, j, k - 1] + heat[i, j, k + 1] - 6 * heat[at])


if __name__ == "__main__":
    heat = np.zeros((128, 128, 128), np.float32)
    heat[60:68, 60:68, 60:68] = 100
    with oxteam.Team.connect(sys.argv[1]) if sys.argv[1:] else nullcontext() as team:
        step = diffuse.over(heat.shape, team, keep=True)
        for _ in range(200):
            heat = step(heat)
        heat = heat.numpy()
    print(f"The centre has cooled to {heat[64, 64, 64]:.2f}. The total is still {heat.sum():.0f}.")
