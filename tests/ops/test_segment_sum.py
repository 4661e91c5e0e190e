import sys

import numpy as np
import pytest
import torch
from commands import run

from oxteam import UserError, ops


@pytest.fixture(autouse=True)
def threads_kept():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def by_numpy(values, index, segments):
    sums = np.zeros((segments, *values.shape[1:]), values.numpy().dtype)
    np.add.at(sums, index.numpy(), values.numpy())
    return torch.from_numpy(sums)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 67), (50, 2, 3), (0, 4), (50, 0)])
def test_sums_are_numpys_and_empty_segments_keep_their_rows(shape, dtype):
    torch.manual_seed(0)
    values, index = (100 * torch.randn(shape)).to(dtype), torch.randint(1, 7, shape[:1], dtype=torch.int32)
    assert torch.equal(ops.segment_sum(values, index, 9), by_numpy(values, index, 9))


def test_sums_are_the_same_to_the_bit_on_any_number_of_threads():
    torch.manual_seed(0)
    values, index = torch.randn(64, 3000).T, torch.randint(200, (6000,))[::2]
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        assert torch.equal(ops.segment_sum(values, index, 200), by_numpy(values, index, 200))


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_fork_servers_children_keep_their_threads():
    check = "import oxteam.ops.threads as t, torch; assert t.are_available() == (torch.__version__ >= '2.10')"
    script = (
        "import multiprocessing as m; m.set_forkserver_preload(['oxteam.ops.threads'])\n"
        f"child = m.get_context('forkserver').Process(target=exec, args=({check!r},))\n"
        "child.start(); child.join(); exit(child.exitcode)"
    )
    done = run([sys.executable, "-c", script], grace=30)
    assert done.returncode == 0, done.stderr


def test_the_sorted_sum_that_gpus_and_half_precision_use():
    torch.manual_seed(0)
    values, index = torch.randint(-4, 5, (60, 5)).float(), torch.randint(1, 7, (60,))
    assert torch.equal(ops.segment_sum(values.bfloat16(), index, 9), by_numpy(values, index, 9).bfloat16())


def test_it_is_differentiable_twice_and_can_be_traced():
    values, index = torch.randn(6, 2, dtype=torch.float64, requires_grad=True), torch.tensor([2, 0, 2, 3, 0, 2])
    assert torch.autograd.gradcheck(lambda v: ops.segment_sum(v, index, 5), values)
    assert torch.autograd.gradgradcheck(lambda v: ops.segment_sum(v, index, 5) ** 2, values)
    compiled = torch.compile(lambda v: ops.segment_sum(v, index, 5), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(values), by_numpy(values.detach(), index, 5))


@pytest.mark.parametrize(
    ("index", "segments", "complaint"),
    [
        ([0, 3, 1], 3, r"index\[1\] is 3, but there are 3 segments"),
        ([0, 1, -1], 3, r"index\[2\] is -1"),
        ([0, 1], 3, "for each row of values"),
        ([0.0, 1.0, 2.0], 3, "int32 or int64"),
        ([0, 1, 2], 2.5, "whole number"),
    ],
)
def test_mistakes(index, segments, complaint):
    with pytest.raises(UserError, match=complaint):
        ops.segment_sum(torch.ones(3, 2), torch.tensor(index), segments)
