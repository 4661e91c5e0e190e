"""One meaning on every back end: fixed cases, against Python and NumPy."""

import math
import sys

import numpy as np
import pytest
from kernel_tools import example, needs_webgpu
from PIL import Image

import oxteam
from oxteam import UserError, kernel
from oxteam.kernels.language import functions

RANDOM = np.random.default_rng(0)


def assert_like_python(function, shape, backend, *arguments, tolerance=0.0, **options):
    expected = np.array([function(at, *arguments) for at in np.ndindex(shape)])
    found = kernel(function).over(shape, backend=backend, **options)(*arguments)
    assert found.dtype.kind == expected.dtype.kind
    np.testing.assert_allclose(found, expected.reshape(found.shape), rtol=tolerance, atol=tolerance)
    return found


def test_whole_numbers_stay_whole_and_divide_as_in_python(backend):
    def whole(at, n):
        a, b = at[0] - 9, at[1] - 20 or 91
        return (
            91 % n,
            a // b,
            a % b,
            *divmod(-a, 4),
            2**24 + 1 + a,
            a**3,
            n ** (at[0] % 5),
            ~a,
            round(b / 2),
            int(b / 4),
        )

    assert not assert_like_python(whole, (19, 41), backend, 7)[..., 0].any()


def test_floats_divide_as_in_python(backend):
    def divided(at, step):
        x, y = (at[0] - 10) * step, at[1] - 4.5
        return x // y, x % y, x / y, x**2, x**-1 if x else 0, round(x, 1)

    assert_like_python(divided, (21, 9), backend, 0.625, tolerance=1e-6 * (backend == "webgpu") or 1e-15)


@pytest.mark.parametrize(
    ("n", "expected"), [(10_000, 49_995_000), pytest.param(100_000, 499_950_000, marks=pytest.mark.slow)]
)
def test_long_loops_finish(backend, n, expected):
    @kernel
    def total(at, n):
        result = turns = 0
        for k in range(n):
            result += k % 10_000
        while turns < n:
            for _ in range(1 + at[0] % 2):
                turns += 1
        return result, turns

    cells = 2 if backend == "python" else 70
    assert total.over(cells, backend=backend)(n).tolist() == [[expected, n]] * cells


@pytest.mark.parametrize("shape", [(1,), (131,), (7, 67), (67, 3), (1, 1), (3, 5, 37), (13, 11, 2), (0,), (4, 0, 3)])
def test_every_cell_of_an_awkward_shape_gets_its_own_indices(backend, shape):
    found = kernel(lambda at: at).over(shape, backend=backend)()
    np.testing.assert_array_equal(found, np.moveaxis(np.indices(shape), 0, -1), strict=True)


def test_the_product_is_right_for_shapes_that_no_block_divides(backend):
    a, b = RANDOM.random((13, 7), np.float32), RANDOM.random((7, 37), np.float32)
    launch = example("matmul").matmul.over((13, 37), backend=backend)
    found, expected = launch(a, b), a @ b
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_array_equal(launch(a[:, :0], b[:0]), np.zeros((13, 37)))


def test_the_rest_of_the_subset(backend):
    offsets = [(0, 1), (1, 0), (-1, -1)]
    settings = {"gain": 3}

    def spread(*parts, by=2):
        return max(parts) - min(parts), by

    def everything(at, grid, flag, pair, choose):
        """A docstring."""
        i, j = at
        for last in range(j % 3 + 1):  # noqa: B007
            pass
        total: int = 0
        for number, (di, dj) in enumerate(offsets, 1):
            total += number * grid[(i + di) % len(grid), (j + dj) % grid.shape[-1]]
        for value in grid[i]:
            if value in (3, 4):
                break
        else:
            value = -1
        total = total / 2 if flag else total
        gap, by = spread(i, j, *pair)
        assert gap >= 0
        return (
            last,
            total,
            value,
            gap * by,
            choose(j) * settings["gain"],
            grid.size + grid.ndim,
            at == (1, 1),
            sum(at[::-1]),
        )

    assert_like_python(everything, (5, 17), backend, RANDOM.integers(0, 30, (5, 17)), True, (3, 9), lambda j: j > 4)


def test_no_name_is_reserved(backend):
    main, loop, out, _exit, fn, var, cell, é = range(8)

    def named(at, state, words):
        seek, iterations_left, _1, f32, print = state, words, é, _exit, cell
        return at[0] + main + loop + out + fn + var + seek + iterations_left + _1 + f32 + print

    assert_like_python(named, (9,), backend, 10, 20)


def scalar_functions():
    for function in {*functions.PRIMITIVES, *functions.LIBRARY_FUNCTIONS}:
        for module in math, np:
            if getattr(module, function.__name__, None) is function and not isinstance(function, type):
                yield f"{module.__name__}.{function.__name__}"


def test_every_function_of_math_and_numpy(backend, tmp_path):
    x, y, n = "(at[0] + 0.5) / 9", "(at[0] - 4.25)", "(at[0] + 2)"
    special = {"acosh": f"1 + {x}", "arccosh": f"1 + {x}", "prod": f"({x}, {y})", "clip": f"{y}, -1, 2"}
    special |= {"where": f"{n} > 4, {x}, {y}", "factorial": n, "isqrt": f"{n} * 37", "logical_not": f"{n} % 2"}
    special |= dict.fromkeys(
        ("gcd", "lcm", "left_shift", "right_shift", "bitwise_and", "bitwise_or", "bitwise_xor"), f"{n} * 3, 6"
    )
    special |= dict.fromkeys(
        ("sin", "cos", "tan", "cbrt", "floor", "ceil", "trunc", "rint", "round", "sign"), f"{y} * 9"
    )
    special |= dict.fromkeys(("pow", "atan2", "fmod", "hypot", "copysign", "isclose"), f"{x}, {y}")
    calls = []
    for name in sorted(scalar_functions()):
        short = name.partition(".")[2]
        if not (backend == "webgpu" and "gamma" in short):
            takes_two = name.startswith("numpy") and getattr(getattr(np, short), "nin", 1) == 2
            calls.append(f"{name}({special.get(short, f'{x}, {y}' if takes_two else x)})")
    (path := tmp_path / "calls.py").write_text(f"import math, numpy\ndef calls(at):\n    return {', '.join(calls)}\n")
    exec(compile(path.read_text(), path, "exec"), scope := {})
    assert len(calls) > 100
    assert_like_python(scope["calls"], (9,), backend, tolerance=2e-4 if backend == "webgpu" else 1e-13)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_every_type_of_array_in_and_out(backend, dtype):
    limits = (
        (0, 1)
        if dtype == "bool"
        else np.clip([np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**62)], 1 - 2**31, 2**31 - 1)
    )
    values = np.array([*limits, *RANDOM.integers(*limits, 35)]).astype(dtype)
    found = kernel(lambda at, a: a[-1 - at[0]]).over(37, backend=backend, dtype=dtype)(values)
    np.testing.assert_array_equal(found, values[::-1], strict=True)


def test_an_arrays_layout_and_container_do_not_matter():
    plain, copy = np.arange(24.0, dtype=np.float32).reshape(4, 6), kernel(lambda at, a: a[at]).over((4, 6))
    variants = (
        np.asfortranarray(plain),
        plain.astype(">f4"),
        plain.repeat(2, 1)[:, ::2],
        plain.tolist(),
        plain.astype("f2"),
    )
    for variant in (*variants, Image.fromarray(plain), np.broadcast_to(plain, plain.shape), np.ma.array(plain)):
        np.testing.assert_array_equal(copy(variant), plain)


def test_floats_are_as_wide_as_the_arrays_unless_told():
    third = kernel(lambda at, a: a[at] / 3)

    def result(given, **options):
        return third.over(1, **options)(np.ones(1, given))

    assert [result(given).dtype for given in ("f4", "f8", "i4")] == ["f4", "f8", "f8"]
    assert result("f4", dtype="f8")[0] == result("f4", precision=64)[0] == 1 / 3
    assert result("f8", precision=32, dtype="f8")[0] == np.float32(1 / 3)
    with pytest.raises(UserError, match=r"no float64.*precision=32"):
        result("f8", backend="webgpu")


@pytest.mark.parametrize("where", [5, -6, 10**6])
def test_an_index_out_of_range_raises_and_says_where(backend, where):
    @kernel
    def stray(at, a, where):
        return a[at[0] % 2, where if at == (20, 33) else 0]

    with pytest.raises(IndexError) as caught:
        stray.over((21, 40), backend=backend)(np.ones((2, 5), np.float32), where)
    assert isinstance(caught.value, UserError)
    assert f"{__file__}, line {stray.__wrapped__.__code__.co_firstlineno + 2}:\n    return a[" in str(caught.value)
    assert f"index {where} is out of range for axis 1 of a, whose shape is (2, 5)" in str(caught.value)
    assert "cell (20, 33)" in str(caught.value)


def test_other_errors_are_pythons_too(backend):
    @kernel
    def faulty(at, case, zero):
        if at[0] != 17:
            return 0
        for unset in range(zero):  # noqa: B007
            pass
        assert case != 0, "not {that}"
        if case < 4:
            return 1 // zero if case == 1 else int(math.nan) if case == 2 else (1, 2)[case]
        return unset if case == 4 else 256 if case == 5 else 2**-case if case == 6 else 1 << -case

    errors = (
        AssertionError,
        ZeroDivisionError,
        ValueError,
        IndexError,
        UnboundLocalError,
        OverflowError,
        ValueError,
        ValueError,
    )
    for case, error in enumerate(errors):
        with pytest.raises(error, match=r"cell \(17,\)"):
            faulty.over(40, backend=backend, dtype="uint8")(case, 0)


def test_whole_numbers_never_wrap(backend):
    @kernel
    def power(at, n, wide):
        result = wide[at]
        for _ in range(n):
            result *= 3
        return result

    launch, ones = power.over(33, backend=backend), np.ones(33, np.int64)
    assert set(launch(19, ones)) == {3**19}
    if backend == "webgpu":
        for arguments in (20, ones), (0, ones << 40):
            with pytest.raises(OverflowError, match="32 bits"):
                launch(*arguments)
    else:
        assert set(launch(39, ones)) == {3**39} and set(launch(0, ones << 40)) == {2**40}
        with pytest.raises(OverflowError, match="64 bits"):
            launch(40, ones)


@needs_webgpu
def test_an_input_larger_than_a_gpus_buffer(webgpu, monkeypatch):
    if webgpu.gpu.buffer_bytes > 2**28:
        monkeypatch.setattr(webgpu.gpu, "buffer_bytes", 2**27)
    rows = webgpu.gpu.buffer_bytes // 4096 + 1000
    large = np.zeros((rows, 1024), np.float32)
    large[:, 5] = np.arange(rows)
    found = kernel(lambda at, a: a[at[0] - 1, 5] + a[(at[0] + 1) % len(a), 5]).over(rows, backend="webgpu")(large)
    np.testing.assert_array_equal(found, np.roll(large[:, 5], 1) + np.roll(large[:, 5], -1))

    anywhere = kernel(lambda at, a, order: a[order[at], 5])
    with pytest.raises(UserError, match=r"MB in a buffer, and one row of the output may read .* MB of a"):
        anywhere.over(3, backend="webgpu")(large, [7, rows - 1, 0])
    assert anywhere.over(3)(large, [7, rows - 1, 0]).tolist() == [7, rows - 1, 0]


def test_colours_make_an_image(backend, tmp_path):
    @kernel
    def ramp(at):
        return at[1] / 4 - 0.25, 1.0, at[0] * 0.5, 0.2

    picture = ramp.over((2, 7), backend=backend, image=True)()
    picture.save(tmp_path / "ramp.png")
    saved = np.asarray(Image.open(tmp_path / "ramp.png"))
    assert saved[1].tolist() == [[red, 255, 128, 51] for red in (0, 0, 64, 128, 191, 255, 255)]
    assert picture._repr_png_().startswith(b"\x89PNG")
    grey = kernel(lambda at: 200 * at[1] - 100).over((1, 3), backend=backend, image=True)()
    assert (grey.mode, np.asarray(grey).tolist()) == ("L", [[0, 100, 255]])


def test_each_call_sees_the_current_values_of_captured_variables():
    scale, table = 2, np.arange(100)

    def helper(x):
        return x + 1

    launch = kernel(lambda at: scale * helper(table[at])).over(3)
    assert launch().tolist() == [2, 4, 6]
    table[0], scale = 10, 0.5
    assert launch().tolist() == [5.5, 1, 1.5]
    table, helper = [1] * 100, abs  # noqa: F811
    assert launch().tolist() == [0.5] * 3


def test_the_python_back_end_prints_and_stops_in_the_users_own_lines(capsys, monkeypatch):
    @oxteam.kernel
    def noisy(at, a):
        doubled = 2 * a[at]
        print("cell", at, f"has {doubled}")
        breakpoint()
        return doubled

    seen = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: seen.append((sys._getframe(1).f_lineno, sys._getframe(1).f_locals["doubled"]))
    )
    noisy.over(1, backend="python")([21])
    assert capsys.readouterr().out.split() == ["cell", "(0,)", "has", "42"]
    assert seen == [(noisy.__wrapped__.__code__.co_firstlineno + 4, 42)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_cpus_own_functions_are_within_two_units_in_the_last_place(dtype):
    info, uniform = np.finfo(dtype), RANDOM.uniform(-1, 1, 20_000)
    edges = [0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal, info.smallest_normal, 1e22]
    wide = 2.0 ** (uniform * (info.maxexp - 1) - 15 * (uniform < 0))
    x = np.r_[edges, uniform, 1 + uniform / 50, 120 * uniform, 800 * uniform, 2e6 * uniform, wide].astype(dtype)
    x = np.r_[x, (np.arange(5000) * np.pi / 2).astype(dtype)]
    found = kernel(lambda at, x: (np.exp(x[at]), np.log(x[at]), np.sin(x[at]), np.cos(x[at]))).over(len(x))(x)
    with np.errstate(all="ignore"):
        for column, function in zip(found.T, (np.exp, np.log, np.sin, np.cos), strict=True):
            expected = function(x.astype(np.longdouble)).astype(dtype)
            np.testing.assert_array_equal(np.isnan(column), np.isnan(expected))
            np.testing.assert_array_max_ulp(column[~np.isnan(column)], expected[~np.isnan(column)], 2)
