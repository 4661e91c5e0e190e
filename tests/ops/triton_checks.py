"""Triton's kernels with no GPU. A script, as Triton chooses its interpreter when it is imported."""

import itertools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from oxteam.ops import affine, triton_kernels
from oxteam.ops.layouts import Layout

PAIRS = [(Layout.PLANES, Layout.PLANES), (Layout.INTERLEAVED, Layout.INTERLEAVED), (Layout.INTERLEAVED, Layout.PLANES)]


def interpreted():
    affine._on_its_gpu = lambda fill, x, out: fill(x, out)
    assert affine._triton_kernels(torch.device("cpu")) is triton_kernels
    shapes = [(3, 33, 35), (2, 3, 33, 35), (2, 1, 4, 5), (5, 3, 2)]
    for shape, (source, target), dtype in itertools.product(shapes, PAIRS, [torch.uint8, torch.float32]):
        x, out = (255 * torch.rand(shape)).to(dtype), torch.full(shape, torch.nan)
        x, out = (
            tensor if layout is Layout.PLANES else tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
            for tensor, layout in ((x, source), (out, target))
        )
        shift, scale = factors = torch.rand(2, shape[-3])
        triton_kernels.prepare(x.shape, factors, source, target)(x, out)
        torch.testing.assert_close(out, (x - shift.view(-1, 1, 1)) * scale.view(-1, 1, 1))


def compiled():
    kernels = triton_kernels.planes, triton_kernels.interleaved, triton_kernels.interleaved_to_planes
    for kernel, given, capability in itertools.product(kernels, ["*u8", "*fp32"], [80, 90]):
        types = [given, "*fp32", "*fp32", "*fp32", "i32", "constexpr", "constexpr"]
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = ASTSource(kernel, signature, {"channels": 3, "block": triton_kernels.BLOCK})
        code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
        assert f".target sm_{capability}" in code["ptx"] and code["cubin"]


{"interpreted": interpreted, "compiled": compiled}[sys.argv[1]]()
