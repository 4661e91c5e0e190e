"""For the tests of the CPU kernels."""

from contextlib import contextmanager

import pytest
import torch

from oxteam import jit
from oxteam.ops.cnn import batch_norm, convolution, support

BOUND = 1e-5
needs_kernels = pytest.mark.skipif(not support.are_usable(), reason="the kernels are off on this machine")


@pytest.fixture(scope="module")
def every_size():
    """Has the kernels take what would be too small to be worth their while."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "FEWEST_MULTIPLICATIONS", "_FEWEST_CHANNELS", "_FEWEST_PIXELS":
            patch.setattr(convolution, name, 1)
        patch.setattr(batch_norm, "FEWEST_VALUES", 1)
        yield


@pytest.fixture(scope="module", params=["own", pytest.param("AVX2", marks=pytest.mark.slow)])
def instruction_set(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "AVX2":
            if jit.vector_bytes() != 64:
                pytest.skip("only a processor with AVX-512 can run a second instruction set")
            patch.setattr(jit, "processor", lambda: ("haswell", "+avx2,+fma"))
        yield


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_layout(tensor, layout):
    if layout == "strided":
        return tensor.repeat_interleave(2, 3)[..., ::2]
    return tensor.contiguous(memory_format=torch.channels_last) if layout == "channels last" else tensor


def error(actual, expected):
    """The largest, relative to the largest value."""
    assert actual.shape == expected.shape
    return ((actual.detach() - expected.detach()).abs().max() / expected.detach().abs().max().clamp(min=1e-30)).item()
