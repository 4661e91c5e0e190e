"""Ghost batch normalisation against float64. Without a GPU, its kernels run in Triton's interpreter."""

import os
import sys

import pytest
import torch
import torch.nn.functional as F
from commands import run

from oxteam.ops import ghost_norm

SHAPES = [(18, 5), (600, 70), (6, 3, 5, 7), (4, 64, 50, 47), (9, 130, 4, 3)]


def check(shape, dtype, device, bound):
    generator, groups = torch.Generator().manual_seed(0), 3 if shape[0] % 3 == 0 else 2
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format

    def draw(*size):
        return torch.randn(size, generator=generator)

    x = (20 + draw(*shape)).to(dtype).contiguous(memory_format=layout)  # a mean far from 0 must cost no digits
    given, dy, running = [x, draw(shape[1]), draw(shape[1])], draw(*shape).to(dtype), draw(groups, 2, shape[1])

    def outcome(normalize, convert):
        leaves, rows = [convert(each).requires_grad_() for each in given], convert(running)
        y = normalize(*leaves, (rows[:, 0], rows[:, 1]))
        return y, rows, *torch.autograd.grad(y, leaves, convert(dy))

    def one_by_one(x, weight, bias, rows):
        ends = [[row[at].clone() for row in rows] for at in range(groups)]
        y = [F.batch_norm(part, *end, weight, bias, True, 0.3, 1e-3) for part, end in zip(x.chunk(groups), ends)]  # noqa: B905
        for row, values in zip(rows, zip(*ends, strict=True), strict=True):
            row.copy_(torch.stack(values))
        return torch.cat(y)

    fused = outcome(lambda *args: ghost_norm._Fused.apply(*args, 0.3, 1e-3), lambda each: each.to(device, copy=True))
    for actual, expected in zip(fused, outcome(one_by_one, torch.Tensor.double), strict=True):
        assert (actual.cpu() - expected).norm() < bound * expected.norm(), (shape, dtype)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-5), (torch.float16, 1e-3), (torch.bfloat16, 5e-3)])
def test_the_kernels_on_a_gpu(dtype, bound):
    assert ghost_norm._kernels_work(torch.device("cuda:0"))
    for shape in [*SHAPES, (64, 64, 112, 112), (64, 2048, 7, 7)]:
        check(shape, dtype, "cuda", bound)


@pytest.mark.slow
def test_the_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    done = run([sys.executable, __file__], env={"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)})
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":  # Triton chooses its interpreter when it is imported
    for each in SHAPES:
        check(each, torch.float32, "cpu", 2e-5)
