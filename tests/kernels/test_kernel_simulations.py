"""Random numbers, reductions, histograms, short vectors and casts, on every back end."""

import math
import tracemalloc
import warnings
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from kernel_tools import example
from scipy import stats

import oxteam
from oxteam import UserError, kernel
from oxteam.kernels.language import generator
from oxteam.random import integers, normal, uniform

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.standard_normal((37, 3))
MIXER = np.uint32(0x9E3779B9)


@contextmanager
def promotion_of_numpy_2():
    """Kernels follow it under any NumPy, so their reference must too."""
    with ExitStack() as stack:
        if np.__version__.startswith("1."):
            stack.callback(np._set_promotion_state, np._get_promotion_state())
            np._set_promotion_state("weak")
        yield


def by_python(function, shape, *arguments):
    with np.errstate(over="ignore"), promotion_of_numpy_2():
        cells = np.array([function(at, *arguments) for at in np.ndindex(shape)])
    return cells.reshape(*np.atleast_1d(shape), *cells.shape[1:])


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known answers of Random123, the library of the generator's authors
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_generator_gives_its_known_answers(backend, key, counter, expected):
    def words(at):
        return generator.threefry((np.uint32(key[0]), np.uint32(key[1])), (first, second))

    first, second = map(np.uint32, counter)
    assert tuple(kernel(words).over(9, backend=backend)()[8]) == expected
    assert tuple(np.ravel(generator.threefry(*np.array([key, counter], np.uint32)[..., None]))) == expected


def test_random_numbers_are_those_of_plain_python(backend):
    def draws(at, seed):
        dice, wide = integers(seed, *at, -3, low=1, high=7), integers(seed, at[1])
        return uniform(seed, *at), uniform(seed), dice, wide % 4096, wide >> 12, normal(seed, *at, 5)

    expected, found = by_python(draws, (3, 37), -11), kernel(draws).over((3, 37), backend=backend)(-11)
    np.testing.assert_array_equal(found[..., :5], expected[..., :5])
    np.testing.assert_allclose(found[..., 5], expected[..., 5], rtol=0, atol=5e-6 * (backend == "webgpu"))


def test_all_64_bits_of_seeds_and_counters_count():
    def draw(at, seed):
        return uniform(seed, at[0] << 32)

    found = np.array([kernel(draw).over(40, backend="cpu")(seed) for seed in (1, 1 + 2**40)])
    np.testing.assert_array_equal(found, uniform(np.array([[1], [1 + 2**40]]), np.arange(40) << 32))
    assert len(np.unique(found)) == 80


def test_random_numbers_have_their_distributions_and_are_independent():
    cells = np.arange(400_000)
    flat, bell, dice = uniform(1, cells), normal(1, cells), integers(1, cells, low=-3, high=4)
    assert 0 < flat.min() < 1e-4 and 1 - 1e-4 < flat.max() < 1
    assert stats.kstest(flat, "uniform").pvalue > 0.01
    assert stats.kstest(bell, "norm").pvalue > 0.01
    assert stats.chisquare(np.bincount(dice + 3, minlength=7)).pvalue > 0.01
    thirds = integers(1, cells, high=3 * 2**30)  # where one word alone would favour every third number
    assert stats.chisquare(np.bincount(thirds % 3)).pvalue > 0.01
    streams = [
        flat,
        abs(bell),
        dice,
        uniform(2, cells),
        uniform(1, cells + 1),
        uniform(1, cells, 0),
        uniform(1, 0, cells),
    ]
    assert np.abs(np.corrcoef(streams) - np.eye(len(streams))).max() < 4 / math.sqrt(len(cells))


def test_the_normals_tails_are_full():
    limits = np.array([3.5, 4.5, 5.0])
    counts = kernel(lambda at: abs(normal(1, *at)) > limits).over(10**8, backend="cpu", reduce="sum")()
    for count, limit in zip(counts, limits, strict=True):
        assert stats.binomtest(count, 10**8, 2 * stats.norm.sf(limit)).pvalue > 0.01


def test_the_normals_series_are_accurate():
    words = (
        RANDOM.integers(0, 2**32, (2, 20_000), np.uint32) >> np.uint32([[1], [0]]) * np.arange(20_000, dtype="u4") % 32
    )
    radius = np.sqrt(-2 * np.log(generator.uniform(words)))
    np.testing.assert_allclose(generator.normal(words), -radius * np.cos(np.pi * (words[1] % 2**24) / 2**24), atol=1e-9)


def test_mistakes_with_random_numbers_are_named():
    mistakes = {
        "whole number": lambda at: uniform(0.5, 1),
        "low < high": lambda at: integers(1, low=4, high=4),
    }
    for words, mistake in mistakes.items():
        for call in lambda f=mistake: f((0,)), kernel(mistake).over(3):
            with pytest.raises(UserError, match=words):
                call()


@pytest.mark.parametrize("shape", [(1,), (4999,), (7, 3), (2, 3, 701)])
def test_reductions_are_numpys(backend, shape):
    @kernel
    def values(at, a):
        return a[at], -abs(a[at]) - 1, at[-1]

    a = RANDOM.standard_normal(shape).astype("f4")
    cells = values.over(shape, backend="cpu")(a).reshape(-1, 3).astype(float)
    for how in "sum", "min", "max":
        found = values.over(shape, backend=backend, reduce=how)(a)
        np.testing.assert_allclose(found, getattr(np, how)(cells, axis=0), rtol=0, atol=1e-4 * (how == "sum"))


def test_sums_count_exactly_keep_their_digits_and_never_wrap():
    def total(function, n, *arguments, **options):
        return kernel(function).over(n, backend="cpu", **{"reduce": "sum"} | options)(*arguments)

    assert total(lambda at: at[0] % 3 == 0, 10**6) == 333_334
    assert total(lambda at: at[0] * at[0], 10**6) == sum(i * i for i in range(10**6))
    assert total(lambda at: 0.1, 10**8, precision=32) == pytest.approx(1e8 * float(np.float32(0.1)), rel=1e-7)
    assert total(lambda at: math.inf if at[0] == 5 else 1.0, 10**5) == math.inf
    assert np.isnan(total(lambda at: math.nan if at[0] == 5000 else 1.0, 10**5, reduce="max"))
    assert total(lambda at: 1.5, (0, 4)) == 0
    with pytest.raises(UserError, match="no cells"):
        total(lambda at: 1.5, 0, reduce="min")
    with pytest.raises(OverflowError):
        total(lambda at: 2**55, 1000)
    with pytest.raises(OverflowError, match="uint8"):
        total(lambda at: 1, 1000, dtype="u1")


@pytest.mark.parametrize("shape", [(3001,), (5, 7, 41)])
def test_histograms_are_numpys(backend, shape):
    chosen, weights = RANDOM.integers(0, 6, shape), RANDOM.random(shape, "f4")

    def binned(function):
        return kernel(function).over(shape, backend=backend, bins=7)()

    counts = binned(lambda at: chosen[at])
    assert counts.dtype == np.int64
    np.testing.assert_array_equal(counts, np.bincount(chosen.ravel(), minlength=7))
    np.testing.assert_array_equal(binned(lambda at: (chosen[at], -3)), -3 * counts)
    weighted = binned(lambda at: (chosen[at], weights[at]))
    np.testing.assert_allclose(weighted, np.bincount(chosen.ravel(), weights.ravel(), 7), rtol=1e-13)


@pytest.mark.parametrize("options", [{"reduce": "sum"}, {"bins": 2}])
def test_an_error_in_a_summary_names_the_users_cell(backend, options):
    @kernel
    def fragile(at):
        return 1 // (at != (70, 33))

    with pytest.raises(ZeroDivisionError, match=r"at the cell \(70, 33\)"):
        fragile.over((90, 101), backend=backend, **options)()


def test_mistakes_with_summaries_are_named():
    for bad in -1, 4:
        with pytest.raises(IndexError, match=f"The bin {bad} is not one of 0 to 3"):
            kernel(lambda at, last: last if at[0] == 999 else 0).over(1000, bins=4)(bad)
    with pytest.raises(UserError, match="whole number"):
        kernel(lambda at: 0.5).over(9, bins=4)()
    with pytest.raises(OverflowError):
        kernel(lambda at: (0, 2**62)).over(9, bins=4)()
    for options in (
        {"reduce": "mean"},
        {"bins": 0},
        {"bins": [0, 1]},
        {"bins": 2, "reduce": "sum"},
        {"bins": 2, "keep": True},
    ):
        with pytest.raises(UserError, match=next(iter(options))):
            kernel(lambda at: 0).over(9, **options)


def test_the_monte_carlo_example_holds_no_grid_and_counts_its_cells():
    found, samples, reports = example("monte_carlo"), 2 * 10**7, []
    total = found.under_the_circle.over(samples, backend="cpu", reduce="sum", on_progress=reports.append)
    histogram = found.speed_bin.over(samples, backend="cpu", bins=20)
    assert 4 * total(1) / samples == pytest.approx(math.pi, abs=1e-3)
    assert (reports[-1].done, reports[-1].total, sum(reports[-1].cells.values())) == (samples,) * 3
    expected = np.diff(stats.maxwell.cdf([*np.arange(20) / 4, np.inf])) * samples
    assert stats.chisquare(histogram(1, 20, 5.0), expected).pvalue > 0.01
    tracemalloc.start()
    total(2), histogram(2, 20, 5.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < samples / 2


def test_the_n_body_example_is_numpys(backend):
    found, masses = example("nbody"), RANDOM.random(37, "f4")
    d = POINTS - POINTS[:, None]
    expected = (d * (masses / ((d * d).sum(2) + found.SOFTENING) ** 1.5)[..., None]).sum(1)
    np.testing.assert_allclose(
        found.acceleration.over(37, backend=backend)(POINTS.astype("f4"), masses), expected, atol=1e-4
    )


def test_short_vectors_are_numpys(backend):
    def geometry(at, p, turn):
        (i,) = at
        d = p[i] - p[i - 1]
        walker, unit = p[i], d / np.linalg.norm(d)
        for step in range(i % 4):
            walker = walker + np.sin(unit) * step if step else p[0]
        table, counts = np.eye(3), np.zeros(4, int)
        table[i % 3, 1] += 2.5
        table[2] = np.cross(d, p[0])
        table[:2, 0] *= -d[1:]
        for x in p[i]:
            counts[int(abs(x) * 3) % 4] += 1.9
        x, y, z = turn @ d @ table.T + np.clip(np.where(d > 0, d, 2 * d), -1, 1)
        numbers = np.dot(d, d), abs(d).max(), np.outer(d, p[i, :2]).mean(), math.dist(p[i], p[2]), (d < 0).sum()
        return *walker, *counts, x, y, z, *numbers, sum(d**2), math.hypot(*d), len(d), (d > 0).any()

    arguments = POINTS, RANDOM.random((3, 3))
    found = kernel(geometry).over(37, backend=backend, precision=32 if backend == "webgpu" else 64)(*arguments)
    np.testing.assert_allclose(found, by_python(geometry, 37, *arguments), atol=1e-4 if backend == "webgpu" else 1e-13)


def test_a_kernel_follows_the_length_of_its_vectors():
    @kernel
    def scaled(at, p, n):
        return p[at] * np.ones(p.shape[1]) * np.ones(n).sum()

    for width, n in (3, 1), (2, 1), (2, 5):
        np.testing.assert_array_equal(scaled.over(37)(POINTS[:, :width], n), POINTS[:, :width] * n)
    with pytest.raises(UserError, match="1 to 256 numbers, and this has 999"):
        scaled.over(2)(np.ones((2, 999)), 1)


def changes_its_argument(v):
    v[0] = 1


def through_an_alias(at, p):
    a = b = np.zeros(3)
    a[0] = 1
    return b


def through_a_row(at, p):
    table = np.zeros((2, 3))
    row = table[1]
    table += 1
    return row


def through_the_last_turn(at, p):
    a, before = np.zeros(3), np.zeros(3)
    for _ in range(3):
        a += before + 1
        before = a
    return a


def through_a_helper(at, p):
    a = np.zeros(3)
    changes_its_argument(a)
    return a


def through_the_input(at, p):
    v = p[at]
    v += 1
    return v


@pytest.mark.parametrize(
    "function", [through_an_alias, through_a_row, through_the_last_turn, through_a_helper, through_the_input]
)
def test_a_change_that_python_would_show_under_another_name_is_refused(function):
    with pytest.raises(UserError, match=r"\.copy\(\)"):
        kernel(function).over(3)(POINTS)


def test_a_float64_accumulator_keeps_its_digits_in_a_float32_kernel():
    def total(at, a):
        result = np.float64(0)
        for k in range(len(a)):
            result += a[k]
        return result

    def mixed(at, a):
        wide = 0.0
        for k in range(at[0]):
            wide += np.float64(a[k] * a[k + 1] * 0.3) / 7
        return wide

    assert kernel(total).over(1)(np.full(2_000_000, 0.1, "f4"))[0] == pytest.approx(200_000.003, abs=1e-3)
    a = RANDOM.random(50, "f4")
    for backend in "cpu", "python":
        np.testing.assert_array_equal(kernel(mixed).over(40, backend=backend)(a), by_python(mixed, 40, a))
    with pytest.raises(UserError, match="float64"):
        kernel(total).over(1, backend="webgpu")(a)


def test_a_float32_accumulator_rounds_in_a_float64_kernel():
    def total(at):
        result = np.float32(1)
        for k in range(at[0]):
            result += np.sqrt(result) * 0.1 / (k + 1)
        return result, result == 1.1

    np.testing.assert_array_equal(kernel(total).over(40)(), by_python(total, 40))


@pytest.mark.parametrize("name", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"])
def test_whole_numbers_that_are_cast_wrap_as_numpys_do(backend, name):
    cast, large = getattr(np, name), int(np.iinfo(name).max * 0.618) | 1

    def hashed(at, a):
        h = cast(a[at])
        for turn in range(3):
            h = (h ^ h >> 3) * large + turn
        g = h - (h << 5)
        return h, g, -h, ~h, h // 7, h % 11, h**3, abs(g), min(h, g), h << at[0], h >> at[0], cast(h > g), cast(h > 99)

    a = RANDOM.integers(-(2**31), 2**31, 70)
    launch = kernel(hashed).over(70, backend=backend, dtype=name)
    if backend == "webgpu" and "64" in name:
        with pytest.raises(UserError, match="32"):
            launch(a)
    else:
        np.testing.assert_array_equal(launch(a), by_python(hashed, 70, a))


@pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 1 cannot compute the reference")
def test_casts_meet_other_numbers_as_in_numpy():
    def meeting(at, wide):
        h, chosen = MIXER * at[0], -1
        if at[0] % 2:
            chosen = np.uint8(at[0])
        return h, h / 2**32, np.uint8(200) + wide[at], int(h) * 4, chosen, h > wide[at], np.uint64(h) * 2**31 * 0.5

    wide = np.arange(40) * 1000
    np.testing.assert_array_equal(kernel(meeting).over(40)(wide), by_python(meeting, 40, wide))
    with pytest.raises(OverflowError, match="300 does not fit in uint8"):
        kernel(lambda at, n: np.uint8(1) + n).over(3)(300)


def test_timestamps_that_lose_their_digits_are_warned_of():
    times, values = 1_700_000_000 + np.arange(9), np.ones(9, "f4")
    product = kernel(lambda at, t, v: t[at] * v[at])
    with pytest.warns(RuntimeWarning, match="t holds whole numbers as large as 1700000008"):
        product.over(9)(times, values)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        product.over(9)(times - times[0], values), product.over(9, precision=64)(times, values)
        oxteam.kernel(lambda at, t, v: (t[at] - t[0]) * v[at] + uniform(t[at])).over(9)(times, values)
