"""A Monte Carlo integral, and a histogram of speeds in a gas. Neither keeps its samples."""

import math

import oxteam
from oxteam.random import normal, uniform


@oxteam.kernel
def under_the_circle(at, seed):
    """The quarter circle's height at a random point. Its mean is a quarter of pi."""
    x = uniform(seed, at[0])
    return math.sqrt(1 - x * x)


@oxteam.kernel
def speed_bin(at, seed, bins, fastest):
    (i,) = at
    x, y, z = normal(seed, i, 0), normal(seed, i, 1), normal(seed, i, 2)
    return min(int(math.sqrt(x * x + y * y + z * z) * (bins / fastest)), bins - 1)


if __name__ == "__main__":
    samples = 10**8
    print(f"pi is about {4 * under_the_circle.over(samples, reduce='sum')(1) / samples:.5f}")
    counts = speed_bin.over(samples, bins=100)(1, 100, 5.0)
    print(f"The commonest speed is about {(counts.argmax() + 0.5) * 5.0 / 100:.2f}; theory says {math.sqrt(2):.2f}")
