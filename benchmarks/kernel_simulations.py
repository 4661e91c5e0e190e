"""A Monte Carlo sum, a histogram and an N-body step, beside Numba and Taichi. Contenders take turns. Run nothing else.

Each contender draws from its own generator. Taichi is included if it is installed (pip install taichi).
"""

import math
import os
import sys
import time
import tracemalloc
from importlib.util import find_spec
from pathlib import Path
from statistics import median

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # or it reports to its makers
sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "kernels"))

import numba
import numpy as np
from monte_carlo import speed_bin, under_the_circle
from nbody import SOFTENING, acceleration

SAMPLES, BINS, FASTEST, BODIES, TURNS = 10**8, 100, 5.0, 8192, 3
POSITIONS = np.random.default_rng(0).standard_normal((BODIES, 3))
MASSES = np.full(BODIES, 1 / BODIES)
SYSTEMS = {f"N-body, {dtype}": (POSITIONS.astype(dtype), MASSES.astype(dtype)) for dtype in ("float32", "float64")}


def with_oxteam(samples=SAMPLES):
    return {
        "sum": lambda: under_the_circle.over(samples, backend="cpu", reduce="sum")(1),
        "histogram": lambda: speed_bin.over(samples, backend="cpu", bins=BINS)(1, BINS, FASTEST),
        **{name: lambda s=system: acceleration.over(BODIES, backend="cpu")(*s) for name, system in SYSTEMS.items()},
    }


def with_numba(fastmath):
    compiled = numba.njit(parallel=True, fastmath=fastmath)

    @compiled
    def integral(samples):
        total = 0.0
        for _ in numba.prange(samples):
            x = np.random.random()
            total += math.sqrt(1 - x * x)
        return total

    @compiled
    def histogram(samples, bins, fastest, threads):
        counts = np.zeros((threads, bins + 16), np.int64)  # apart, so that no cache line is shared
        for thread in numba.prange(threads):
            for _ in range(samples * thread // threads, samples * (thread + 1) // threads):
                x, y, z = np.random.standard_normal(), np.random.standard_normal(), np.random.standard_normal()
                counts[thread, min(int(math.sqrt(x * x + y * y + z * z) * (bins / fastest)), bins - 1)] += 1
        return counts.sum(axis=0)[:bins]

    @compiled
    def pull(p, masses, softening):
        out = np.empty_like(p)
        for i in numba.prange(len(p)):
            ax = ay = az = softening - softening
            for j in range(len(p)):
                x, y, z = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
                square = x * x + y * y + z * z + softening
                scale = masses[j] / (square * np.sqrt(square))
                ax, ay, az = ax + x * scale, ay + y * scale, az + z * scale
            out[i, 0], out[i, 1], out[i, 2] = ax, ay, az
        return out

    return {
        "sum": lambda: integral(SAMPLES),
        "histogram": lambda: histogram(SAMPLES, BINS, FASTEST, numba.get_num_threads()),
        **{name: lambda s=system: pull(*s, s[0].dtype.type(SOFTENING)) for name, system in SYSTEMS.items()},
    }


def with_numba_and_generators():
    """NumPy's newer generator, one for each thread, has a much faster normal distribution than Numba's own."""
    compiled = numba.njit(parallel=True, fastmath=True)
    generators = numba.typed.List(np.random.default_rng(0).spawn(numba.get_num_threads()))

    @compiled
    def integral(samples, generators):
        totals = np.zeros(len(generators))
        for thread in numba.prange(len(generators)):
            generator, total = generators[np.int64(thread)], 0.0
            for _ in range(samples // len(generators)):
                x = generator.random()
                total += math.sqrt(1 - x * x)
            totals[thread] = total
        return totals.sum()

    @compiled
    def histogram(samples, bins, fastest, generators):
        counts = np.zeros((len(generators), bins + 16), np.int64)
        for thread in numba.prange(len(generators)):
            generator = generators[np.int64(thread)]
            for _ in range(samples // len(generators)):
                x, y, z = generator.standard_normal(), generator.standard_normal(), generator.standard_normal()
                counts[thread, min(int(math.sqrt(x * x + y * y + z * z) * (bins / fastest)), bins - 1)] += 1
        return counts.sum(axis=0)[:bins]

    return {
        "sum": lambda: integral(SAMPLES, generators),
        "histogram": lambda: histogram(SAMPLES, BINS, FASTEST, generators),
    }


def with_taichi():
    import taichi as ti

    ti.init(ti.cpu, default_fp=ti.f64, offline_cache=False, cpu_max_num_threads=numba.get_num_threads())
    array, threads = ti.types.ndarray(), numba.get_num_threads()

    @ti.kernel
    def integral() -> ti.f64:
        total = 0.0
        for _ in range(SAMPLES):
            x = ti.random()
            total += ti.sqrt(1 - x * x)
        return total

    @ti.kernel
    def histogram(counts: array):
        ti.loop_config(block_dim=1)
        for thread in range(threads):
            for _ in range(SAMPLES // threads):
                x, y, z = ti.randn(), ti.randn(), ti.randn()
                at = ti.min(int(ti.sqrt(x * x + y * y + z * z) * (BINS / FASTEST)), BINS - 1)
                counts[thread, at] = counts[thread, at] + 1

    @ti.kernel
    def pull(out: array, p: array, masses: array, real: ti.template()):
        for i in range(p.shape[0]):
            total = ti.Vector([0, 0, 0], real)
            for j in range(p.shape[0]):
                d = ti.Vector([p[j, k] - p[i, k] for k in ti.static(range(3))])
                square = d.dot(d) + ti.cast(SOFTENING, real)
                total += d * (masses[j] / (square * ti.sqrt(square)))
            for k in ti.static(range(3)):
                out[i, k] = total[k]

    def counted():
        histogram(counts := np.zeros((threads, BINS + 16), np.int64))
        return counts.sum(axis=0)[:BINS]

    def pulled(p, masses):
        pull(out := np.empty_like(p), p, masses, ti.f32 if p.dtype == np.float32 else ti.f64)
        return out

    return {"sum": integral, "histogram": counted, **{name: lambda s=s: pulled(*s) for name, s in SYSTEMS.items()}}


def timed(work):
    time.sleep(0.15)  # the last contender's threads spin for a while
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_megabytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main():
    contenders = {
        "oxteam": with_oxteam(),
        "Numba": with_numba(False),
        "Numba, tuned": with_numba(True) | with_numba_and_generators(),
    }
    contenders |= {"Taichi": with_taichi()} if find_spec("taichi") else {}
    print(f"| ms | {' | '.join(contenders)} | Numba / oxteam | fastest other / oxteam |")
    for name, ours in contenders["oxteam"].items():
        expected = ours()
        for who, kernels in contenders.items():
            assert np.abs(kernels[name]() - expected).max() < 5e-3 * np.abs(expected).max(), (name, who)
        turns = [{who: timed(kernels[name]) for who, kernels in contenders.items()} for _ in range(TURNS)]
        times = " | ".join(f"{1e3 * median(turn[who] for turn in turns):,.0f}" for who in contenders)
        numbas = median(turn["Numba"] / turn["oxteam"] for turn in turns)
        best = median(min(list(turn.values())[1:]) / turn["oxteam"] for turn in turns)
        print(f"| {name} | {times} | {numbas:.1f} | {best:.1f} |")
    for samples in SAMPLES, 10 * SAMPLES:
        peaks = [f"{name} {peak_megabytes(with_oxteam(samples)[name]):.1f} MB" for name in ("sum", "histogram")]
        print(f"Peak of oxteam's arrays at {samples:.0e} samples: {', '.join(peaks)}")


if __name__ == "__main__":
    main()
