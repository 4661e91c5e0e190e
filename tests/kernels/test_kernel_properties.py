"""Generated kernels on every back end, against CPython running the same function."""

import os
from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_tools import needs_webgpu
from random_kernels import SIMULATIONS, generated

import oxteam
from oxteam.kernels.call import Call, StopFlag
from oxteam.kernels.cpu.engine import CpuEngine
from oxteam.kernels.distributed import partition, tiling
from oxteam.kernels.spans import Spans

ALL_SEEDS = range(*map(int, os.environ.get("OXTEAM_KERNEL_SEEDS", "16").split(":")))
SEEDS = [seed if seed < 8 else pytest.param(seed, marks=pytest.mark.slow) for seed in ALL_SEEDS]
# A software GPU takes up to ten seconds to compile the longer kernels.
GPU_SEEDS = [seed if seed in (0, 4, 6, 10) else pytest.param(seed, marks=pytest.mark.slow) for seed in ALL_SEEDS[::2]]
SIMULATION_SEEDS = [pytest.param(SIMULATIONS + seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in ALL_SEEDS[:8]]


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    """One file for each seed, so that the tests share its machine code."""
    return cache(partial(generated, folder=tmp_path_factory.mktemp("generated")))


def assert_agrees(launch, arguments, expected, tolerance):
    if expected is IndexError:
        with pytest.raises(IndexError, match="out of range"):
            launch(*arguments)
    else:
        np.testing.assert_allclose(launch(*arguments), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_cpu_and_python_give_pythons_own_bits(seed, generate):
    function, shape, arguments, expected = generate(seed)
    for backend in "cpu", "python":
        assert_agrees(oxteam.kernel(function).over(shape, backend=backend, precision=64), arguments, expected, 0)


@needs_webgpu
@pytest.mark.parametrize("seed", GPU_SEEDS)
def test_webgpu_agrees_even_if_it_pauses_at_every_other_iteration(seed, generate, monkeypatch):
    if seed % 4:
        monkeypatch.setattr("oxteam.kernels.gpu.budget.WorkBudget.split", lambda _, cells: (cells, 2))
    function, shape, arguments, expected = generate(seed)
    assert_agrees(oxteam.kernel(function).over(shape, backend="webgpu"), arguments, expected, 1e-5)


@pytest.mark.parametrize("seed", SIMULATION_SEEDS)
def test_simulations_and_their_reductions_agree_with_python(seed, backend, generate):
    function, shape, arguments, expected = generate(seed)
    precision, tolerance = (32, 1e-4) if backend == "webgpu" else (64, 0)
    over = partial(oxteam.kernel(function).over, shape, backend=backend, precision=precision)
    assert_agrees(over(), arguments, expected, tolerance)
    how = ("sum", "min", "max")[seed % 3]
    reduced = expected if expected is IndexError else getattr(np, how)(expected.reshape(-1, 3), axis=0)
    assert_agrees(over(reduce=how), arguments, reduced, tolerance or 1e-13)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_tile_needs_no_row_but_those_that_it_is_said_to_read(seed, generate):
    function, shape, arguments, expected = generate(seed)
    if expected is IndexError:
        return
    launch = oxteam.kernel(function).over(shape, backend="cpu", precision=64)
    program, numbers, arrays = launch._kernel._prepare(launch._compile_options, arguments, {})
    call = Call(program, shape, tuple(numbers), tuple(array.shape for array in arrays))
    for rows in range(1), range(shape[0] // 2, shape[0]):
        sparse = [np.full_like(array, 77) for array in arrays]
        for array, copy, read in zip(arrays, sparse, call.rows_read(rows), strict=True):
            for run in read:
                copy[run] = array[run]
        CpuEngine(1).compute(call, sparse, rows, out := call.new_output(len(rows)), StopFlag())
        np.testing.assert_array_equal(out, expected[rows])


spans = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=5).map(lambda runs: Spans.of(*runs))


def members(spans):
    return {row for run in spans for row in run}


@given(spans, spans)
def test_spans_are_sets(a, b):
    assert members(a | b) == members(a) | members(b)
    assert members(a & b) == members(a) & members(b)
    assert members(a - b) == members(a) - members(b)
    assert (a - b).size == len(members(a - b))


@given(spans.filter(bool), spans, spans, st.integers(1, 50))
def test_a_tile_is_some_pending_rows(pending, affinity, taken, size):
    rows = tiling.next_rows(40, size, pending, affinity, taken)
    assert 0 < len(rows) <= size
    assert set(rows) <= members(pending & affinity or pending)


@pytest.mark.parametrize(
    ("row_seconds", "wanted", "step"),
    [
        (0.0001, {"ann": range(200), "bob": range(200, 400)}, 1),  # 0.02 s to move, and 0.018 s lost a step
        (0.003, {"ann": range(200), "bob": range(200, 400)}, 40),  # 0.6 s and 0.015 s
        (0.02, {"ann": range(400)}, None),  # a border would cost more than bob saves
    ],
)
def test_a_pipeline_is_rebalanced_once_the_time_lost_equals_the_cost_of_moving(row_seconds, wanted, step):
    now, moved = partition.first_partition({"ann": Spans.of((0, 400)), "bob": Spans()}, 400, 4), []
    for turn in range(200):
        before, now = now, partition.next_partition(now, {"ann": 10_000, "bob": 10_000}, row_seconds, 400, 4)
        moved += [turn] * (now.rows != before.rows)
    assert now.rows == wanted
    assert moved == ([] if step is None else [pytest.approx(step, abs=1)])
