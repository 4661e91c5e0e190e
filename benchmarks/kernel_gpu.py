"""The cases of kernel_speed.py in 32-bit floats, and two longer ones, on this machine's CPUs and GPU. Run nothing else.

Times include moving the arrays to the GPU and the result back.
"""

from functools import partial
from statistics import median

import numpy as np
from kernel_speed import HEAT, LIMIT, STEP, A, B, N, diffuse, escape_time, matmul, ripple, timed

BACKENDS, ROUNDS = ("cpu", "webgpu", "auto"), 3
LARGE = np.random.default_rng(0).random((2, 4000, 4000), np.float32)
CASES = {
    "product": (matmul, (N, N), A, B),
    "Mandelbrot": (escape_time, (N, N), STEP, LIMIT),
    "heat": (diffuse, HEAT.shape, HEAT),
    "exp, sin, log": (ripple, (N, N), A),
    "product, 4000 x 4000": (matmul, (4000, 4000), *LARGE),
    "Mandelbrot, 2000 x 2000 to 20,000": (escape_time, (2000, 2000), 2.6 / 2000, 20_000),
}


def main():
    print(f"| ms | {' | '.join(BACKENDS)} |")
    for name, (kernel, shape, *arguments) in CASES.items():
        calls = [partial(kernel.over(shape, backend=backend, precision=32), *arguments) for backend in BACKENDS]
        first, *others = (call() for call in calls)
        assert all(np.isclose(other, first, rtol=2e-4, atol=2e-4).mean() > 0.98 for other in others), name
        rounds = [[timed(call) for call in calls] for _ in range(ROUNDS)]
        print(f"| {name} | {' | '.join(f'{1e3 * median(times):,.1f}' for times in zip(*rounds, strict=True))} |")


if __name__ == "__main__":
    main()
