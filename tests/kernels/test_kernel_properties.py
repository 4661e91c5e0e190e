"""Generated kernels on every back end, against CPython running the same function."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_tools import needs_webgpu
from random_kernels import generated

import oxteam
from oxteam.kernels.call import Call, StopFlag
from oxteam.kernels.cpu.engine import CpuEngine
from oxteam.kernels.distributed import partition, tiling
from oxteam.kernels.spans import Spans

SEEDS = range(*map(int, os.environ.get("OXTEAM_KERNEL_SEEDS", "16").split(":")))


def assert_agrees(launch, arguments, expected, tolerance):
    if expected is IndexError:
        with pytest.raises(IndexError, match="out of range"):
            launch(*arguments)
    else:
        np.testing.assert_allclose(launch(*arguments), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_cpu_and_python_give_pythons_own_bits(seed, tmp_path):
    function, shape, arguments, expected = generated(seed, tmp_path)
    for backend in "cpu", "python":
        assert_agrees(oxteam.kernel(function).over(shape, backend=backend, precision=64), arguments, expected, 0)


@needs_webgpu
@pytest.mark.parametrize("seed", SEEDS[::2])  # a software GPU compiles slowly
def test_webgpu_agrees_even_if_it_pauses_at_every_other_iteration(seed, tmp_path, monkeypatch):
    if seed % 4:
        monkeypatch.setattr("oxteam.kernels.gpu.engine.GpuEngine._max_iterations", lambda *_: 2)
    function, shape, arguments, expected = generated(seed, tmp_path)
    assert_agrees(oxteam.kernel(function).over(shape, backend="webgpu"), arguments, expected, 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_tile_needs_no_row_but_those_that_it_is_said_to_read(seed, tmp_path):
    function, shape, arguments, expected = generated(seed, tmp_path)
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
