"""The convolution kernels, against torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from cnn_tools import BOUND, error, every_size, in_layout, instruction_set, needs_kernels, threads  # noqa: F401
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from oxteam import UserError, jit, ops
from oxteam.ops.cnn import convolution
from oxteam.ops.cnn.operands import Window

pytestmark = [needs_kernels, pytest.mark.usefixtures("every_size")]

LAYOUTS = st.sampled_from(["contiguous", "channels last", "strided"])
CHANNELS = st.one_of(st.integers(1, 20), st.integers(21, 140))
TILINGS = [tiling for tilings in convolution._TILINGS.values() for tiling in tilings]


def results(convolve, tensors, dy, *geometry):
    leaves = [each if each is None else each.detach().requires_grad_() for each in tensors]
    y = convolve(*leaves, *geometry)
    return y, *torch.autograd.grad(y, [leaf for leaf in leaves if leaf is not None], dy)


def check(shape, outputs, size, stride=1, padding=0, layouts=("channels last",) * 3, has_bias=True):
    torch.manual_seed(0)
    x, weight = in_layout(torch.randn(shape), layouts[0]), in_layout(torch.randn(outputs, shape[1], *size), layouts[1])
    tensors = x, weight, torch.randn(outputs) if has_bias else None
    assert convolution.try_conv2d(*tensors, stride, padding) is not None
    dy = in_layout(torch.randn(F.conv2d(*tensors, stride, padding).shape) + 0.5, layouts[2])
    exact = results(
        F.conv2d, [each if each is None else each.double() for each in tensors], dy.double(), stride, padding
    )
    for actual, expected in zip(results(ops.conv2d, tensors, dy, stride, padding), exact, strict=True):
        assert error(actual, expected) < BOUND


@pytest.mark.usefixtures("instruction_set")
@given(
    shape=st.tuples(st.integers(1, 3), CHANNELS, st.integers(1, 15), st.integers(1, 15)),
    outputs=CHANNELS,
    size=st.tuples(st.integers(1, 5), st.integers(1, 5)) | st.just((1, 1)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)) | st.just((1, 1)),
    padding=st.tuples(st.integers(0, 4), st.integers(0, 4)) | st.just((0, 0)),
    layouts=st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
    has_bias=st.booleans(),
    thread_count=st.integers(1, 3),
)
def test_the_direct_method_agrees_with_float64(shape, outputs, size, stride, padding, layouts, has_bias, thread_count):
    assume(all(side + 2 * margin >= taps for side, margin, taps in zip(shape[2:], padding, size, strict=True)))
    with threads(thread_count), pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "tiling_for", lambda *_: None)
        check(shape, outputs, size, stride, padding, layouts, has_bias)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    "tiling",
    [pytest.param(each, marks=[] if each == ((4, 3), (4, 3)) else pytest.mark.slow) for each in TILINGS],
    ids=str,
)
@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 4), CHANNELS, st.integers(3, 23), st.integers(3, 23)),
    outputs=CHANNELS,
    padding=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    layouts=st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
    has_bias=st.booleans(),
    thread_count=st.integers(1, 3),
)
def test_winograd_agrees_with_float64(tiling, shape, outputs, padding, layouts, has_bias, thread_count):
    size = tiling.vertical.taps, tiling.horizontal.taps
    assume(all(side + 2 * margin >= taps for side, margin, taps in zip(shape[2:], padding, size, strict=True)))
    with threads(thread_count), pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "tiling_for", lambda *_: tiling)
        check(shape, outputs, size, 1, padding, layouts, has_bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ((24, 3, 224, 224), 64, (7, 7), 2, 3),
        ((8, 64, 56, 56), 64, (3, 3), 1, 1),
        ((8, 1024, 14, 14), 520, (3, 3), 1, 1),
        ((8, 2048, 7, 7), 1100, (1, 1), 1, 0),
        ((4, 256, 28, 28), 512, (3, 3), 2, 1),
        ((1, 32, 1100, 1000), 32, (3, 3), 1, "same"),
        ((8, 192, 17, 17), 192, (1, 7), 1, (0, 3)),
    ],
    ids=str,
)
def test_layers_of_real_size_agree_with_float64(case):
    check(*case)


def test_the_rule_takes_winograd_only_where_it_saves_work():
    assert convolution.tiling_for(Window(3, 3, 1, 1, 1, 1), 64, 64, 32, 56, 56) == ((4, 3), (4, 3))
    assert convolution.tiling_for(Window(3, 3, 1, 1, 1, 1), 512, 512, 32, 2, 2) == ((2, 3), (2, 3))
    assert convolution.tiling_for(Window(3, 3, 1, 1, 1, 1), 3, 64, 32, 56, 56) is None
    assert convolution.tiling_for(Window(3, 3, 2, 2, 1, 1), 64, 64, 32, 28, 28) is None


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return torch.randn(4, 64, 16, 16), torch.randn(64, 64, 3, 3), torch.randn(64)


def test_results_repeat_bit_for_bit(layer):
    with threads(3):
        first, *others = (results(ops.conv2d, layer, layer[0], 1, 1) for _ in range(5))
    assert all(actual.equal(expected) for other in others for actual, expected in zip(other, first, strict=True))


@pytest.mark.parametrize("last", [(), (0,), (1,), (0, 1)])
def test_the_result_has_the_layout_that_torch_gives(layer, last):
    x, weight = (in_layout(each, "channels last" if at in last else "contiguous") for at, each in enumerate(layer[:2]))
    assert ops.conv2d(x, weight).stride() == F.conv2d(x, weight).stride()


def test_what_the_kernels_do_not_cover_is_left_to_torch(layer):
    x, weight, bias = layer
    cases = [
        (x.double(), weight.double()),
        (x, weight[:, :32], bias, 1, 1, 1, 2),
        (x, weight, bias, 1, 1, 2),
        (x[0], weight),
        (x[:0], weight),
    ]
    assert all(ops.conv2d(*case).equal(F.conv2d(*case)) for case in cases)
    with torch.autocast("cpu"):
        assert ops.conv2d(x, weight).dtype == torch.bfloat16
    assert error(torch.vmap(ops.conv2d, (0, None))(x[:, None], weight)[:, 0], F.conv2d(x, weight)) < BOUND


def test_mistakes_get_torchs_own_message(layer):
    x, weight, bias = layer
    for case in (x[:, :63], weight), (x, weight, bias[:5]), (x[..., :2], weight), (x, weight, None, 0):
        with pytest.raises(RuntimeError) as torchs:
            F.conv2d(*case)
        with pytest.raises(RuntimeError) as ours:
            ops.conv2d(*case)
        assert str(ours.value) == str(torchs.value)


def test_a_second_derivative(layer):
    def penalty_gradient(convolve, x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        (slope,) = torch.autograd.grad(convolve(x, weight).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    x, weight, _ = layer
    assert (
        error(penalty_gradient(ops.conv2d, x, weight), penalty_gradient(F.conv2d, x.double(), weight.double())) < BOUND
    )


def test_the_switch_gives_torchs_own_bits(layer, monkeypatch):
    assert not ops.conv2d(*layer).equal(F.conv2d(*layer))
    monkeypatch.setenv("OXTEAM_CPU_KERNELS", "0")
    assert ops.conv2d(*layer).equal(F.conv2d(*layer))
    monkeypatch.setenv("OXTEAM_CPU_KERNELS", "off")
    with pytest.raises(UserError, match="OXTEAM_CPU_KERNELS must be 1"):
        ops.conv2d(*layer)


def test_another_size_compiles_nothing(layer, monkeypatch):
    ops.conv2d(*layer)
    monkeypatch.setattr(jit, "load", None)
    x, weight = layer[0][:3, :50, :15], layer[1][:60, :50]
    assert error(ops.conv2d(x, weight), F.conv2d(x.double(), weight.double())) < BOUND
