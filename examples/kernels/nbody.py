"""Bodies that attract each other, stepped through time by the leapfrog method."""

import math

import numpy as np

import oxteam

SOFTENING = 0.01  # keeps the pull finite when two bodies meet


@oxteam.kernel
def acceleration(at, positions, masses):
    (i,) = at
    here, total = positions[i].copy(), np.zeros(3)
    for j in range(len(masses)):
        d = positions[j] - here
        square = d @ d + SOFTENING
        total += d * (masses[j] / (square * math.sqrt(square)))
    return total


if __name__ == "__main__":
    bodies, dt = 8192, 0.01
    positions = np.random.default_rng(0).standard_normal((bodies, 3), np.float32)
    velocities, masses = np.zeros_like(positions), np.full(bodies, 1 / bodies, np.float32)
    pull = acceleration.over(bodies)
    for _ in range(20):
        positions += dt / 2 * velocities
        velocities += dt * pull(positions, masses)
        positions += dt / 2 * velocities
    print(
        f"Mean speed {np.linalg.norm(velocities, axis=1).mean():.4f}; momentum "
        f"{np.linalg.norm(masses @ velocities):.0e}"
    )
