"""A matrix product."""

import numpy as np

import oxteam


@oxteam.kernel
def matmul(at, a, b):
    i, j = at
    total = 0.0
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    return total


if __name__ == "__main__":
    a, b = np.random.default_rng(0).random((2, 1000, 1000), dtype=np.float32)
    c = matmul.over((1000, 1000))(a, b)
    print(f"Largest relative difference from NumPy: {np.abs(c / (a @ b) - 1).max():.1e}")
