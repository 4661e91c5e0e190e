"""Kernels beside the same loops in Numba and Taichi, and beside NumPy. Contenders take turns. Run nothing else.

Only oxteam checks its indices here. Taichi is included if it is installed (pip install taichi).
"""

import math
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # or it reports to its makers
sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "kernels"))

import numba
import numpy as np
from heat import diffuse
from mandelbrot import escape_time
from matmul import matmul

import oxteam

N, LIMIT, CUBE, TURNS = 1000, 256, 128, 7
STEP = 2.6 / N
A, B = np.random.default_rng(0).random((2, N, N), np.float32)
HEAT = np.random.default_rng(0).random((CUBE,) * 3, np.float32)


@oxteam.kernel
def ripple(at, a):
    return math.exp(-a[at]) * math.sin(20 * a[at]) + math.log(1 + a[at])


def with_oxteam():
    def launch(kernel, shape, *arguments, **options):
        return lambda run=kernel.over(shape, backend="cpu", **options): run(*arguments)  # noqa: B008

    return {
        "product": launch(matmul, (N, N), A, B),
        "Mandelbrot": launch(escape_time, (N, N), STEP, LIMIT),
        "heat": launch(diffuse, HEAT.shape, HEAT),
        "exp, sin, log": launch(ripple, (N, N), A),
    }


def with_numba():
    @numba.njit(parallel=True)
    def product(a, b):
        out = np.empty((len(a), b.shape[1]), np.float32)
        for i in numba.prange(len(a)):
            for j in range(b.shape[1]):
                total = np.float32(0)
                for k in range(a.shape[1]):
                    total += a[i, k] * b[k, j]
                out[i, j] = total
        return out

    @numba.njit(parallel=True)
    def mandelbrot(n, step, limit):
        out = np.empty((n, n), np.int64)
        for i in numba.prange(n):
            for j in range(n):
                real, imaginary, x, y, turns = -2.1 + step * j, -1.2 + step * i, 0.0, 0.0, 0
                while x * x + y * y <= 4 and turns < limit:
                    x, y, turns = x * x - y * y + real, 2 * x * y + imaginary, turns + 1
                out[i, j] = turns
        return out

    @numba.njit(parallel=True)
    def heat(u):
        out, n = np.empty_like(u), len(u)
        for i in numba.prange(n):
            for j in range(n):
                for k in range(n):
                    if i == 0 or j == 0 or k == 0 or i == n - 1 or j == n - 1 or k == n - 1:
                        out[i, j, k] = u[i, j, k]
                    else:
                        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                        around = around + u[i, j, k - 1] + u[i, j, k + 1] - np.float32(6) * u[i, j, k]
                        out[i, j, k] = u[i, j, k] + np.float32(0.1) * around
        return out

    @numba.njit(parallel=True)
    def ripple(a):
        out = np.empty_like(a)
        for i in numba.prange(len(a)):
            for j in range(a.shape[1]):
                x = a[i, j]
                out[i, j] = math.exp(-x) * math.sin(np.float32(20) * x) + math.log(np.float32(1) + x)
        return out

    return {
        "product": lambda: product(A, B),
        "Mandelbrot": lambda: mandelbrot(N, STEP, LIMIT),
        "heat": lambda: heat(HEAT),
        "exp, sin, log": lambda: ripple(A),
    }


def with_taichi():
    import taichi as ti

    ti.init(ti.cpu, offline_cache=False, cpu_max_num_threads=numba.get_num_threads())
    array = ti.types.ndarray()

    @ti.kernel
    def product(out: array, a: array, b: array):
        for i, j in out:
            total = 0.0
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            out[i, j] = total

    @ti.kernel
    def mandelbrot(out: array, step: ti.f64, limit: int):
        for i, j in out:
            real, imaginary = ti.f64(-2.1) + step * j, ti.f64(-1.2) + step * i
            x, y, turns = ti.f64(0.0), ti.f64(0.0), 0
            while x * x + y * y <= 4 and turns < limit:
                x, y, turns = x * x - y * y + real, 2 * x * y + imaginary, turns + 1
            out[i, j] = turns

    @ti.kernel
    def heat(out: array, u: array):
        for i, j, k in out:
            n = u.shape[0]
            if i == 0 or j == 0 or k == 0 or i == n - 1 or j == n - 1 or k == n - 1:
                out[i, j, k] = u[i, j, k]
            else:
                around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                out[i, j, k] = u[i, j, k] + 0.1 * (around + u[i, j, k - 1] + u[i, j, k + 1] - 6 * u[i, j, k])

    @ti.kernel
    def ripple(out: array, a: array):
        for i, j in out:
            out[i, j] = ti.exp(-a[i, j]) * ti.sin(20 * a[i, j]) + ti.log(1 + a[i, j])

    def filled(kernel, out, *arguments):
        kernel(out, *arguments)
        return out

    return {
        "product": lambda: filled(product, np.empty_like(A), A, B),
        "Mandelbrot": lambda: filled(mandelbrot, np.empty((N, N), np.int64), STEP, LIMIT),
        "heat": lambda: filled(heat, np.empty_like(HEAT), HEAT),
        "exp, sin, log": lambda: filled(ripple, np.empty_like(A), A),
    }


def with_numpy():
    def mandelbrot():
        c = ((-2.1 + STEP * np.arange(N)) + 1j * (-1.2 + STEP * np.arange(N))[:, None]).ravel()
        z, left, out = np.zeros_like(c), np.arange(c.size), np.full(c.size, LIMIT)
        for turn in range(LIMIT):
            stays = z.real**2 + z.imag**2 <= 4
            out[left[~stays]] = turn
            z, c, left = z[stays], c[stays], left[stays]
            z = z * z + c
        return out.reshape(N, N)

    def heat(u=HEAT):
        out, m = u.copy(), slice(1, -1)
        around = u[:-2, m, m] + u[2:, m, m] + u[m, :-2, m] + u[m, 2:, m] + u[m, m, :-2] + u[m, m, 2:]
        out[m, m, m] += 0.1 * (around - 6 * u[m, m, m])
        return out

    return {
        "product": lambda: A @ B,
        "Mandelbrot": mandelbrot,
        "heat": heat,
        "exp, sin, log": lambda: np.exp(-A) * np.sin(20 * A) + np.log(1 + A),
    }


def timed(work):
    time.sleep(0.15)  # the last contender's threads spin for a while
    started, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < 0.1:
        work()
        calls += 1
    return seconds / calls


def main():
    contenders = {"oxteam": with_oxteam(), "Numba": with_numba(), "NumPy": with_numpy()}
    contenders |= {"Taichi": with_taichi()} if find_spec("taichi") else {}
    print(f"| ms | {' | '.join(contenders)} | Numba / oxteam | first call: oxteam | Numba |")
    for name in contenders["oxteam"]:
        first, results = {}, {}
        for who, kernels in contenders.items():
            started, results[who] = time.perf_counter(), kernels[name]()
            first[who] = time.perf_counter() - started
            assert np.isclose(results[who], results["oxteam"], rtol=1e-4, atol=1e-5).mean() > 0.999, (name, who)
        turns = [{who: timed(kernels[name]) for who, kernels in contenders.items()} for _ in range(TURNS)]
        times = " | ".join(f"{1e3 * median(turn[who] for turn in turns):,.1f}" for who in contenders)
        ratio = median(turn["Numba"] / turn["oxteam"] for turn in turns)
        print(f"| {name} | {times} | {ratio:.1f} | {1e3 * first['oxteam']:,.0f} | {1e3 * first['Numba']:,.0f} |")


if __name__ == "__main__":
    main()
