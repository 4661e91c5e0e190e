"""Whole models on the CPU kernels, against the same models in float64."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cnn_tools import BOUND, error, every_size, in_layout, instruction_set, needs_kernels, threads  # noqa: F401
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from oxteam import ops
from oxteam.ops.cnn import convolution, support
from oxteam.ops.cnn.mode import CpuKernels

pytestmark = [needs_kernels, pytest.mark.usefixtures("every_size")]

SHAPES = st.tuples(st.integers(1, 4), st.integers(8, 70), st.integers(3, 17), st.integers(3, 17))
ACTIVATIONS = [nn.Identity(), nn.ReLU(), nn.ReLU(True), nn.ReLU6(True), nn.SiLU(True)]


class Net(nn.Module):
    """`body(self, x)` is its forward pass."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.Conv2d(16, 16, 1)
        self.norm, self.body = nn.BatchNorm2d(16), body
        nn.init.normal_(self.norm.bias)

    def forward(self, images):
        return self.body(self, images)


def plain(net, x):
    return F.max_pool2d(net.second(net.norm(net.first(x)).relu_()), 2)


def images():
    return torch.randn(3, 3, 10, 10, generator=torch.Generator().manual_seed(1))


def outcome(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y.dtype) + 0.5)
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return [y, x.grad, *gradients, *model.buffers()]


def check(model, x, run=outcome):
    exact = run(copy.deepcopy(model).double(), x.double())
    found = run(ops.accelerate(model), x)
    for actual, expected in zip(found, exact, strict=True):
        assert error(actual, expected) < BOUND
    return found[0]


@pytest.mark.usefixtures("instruction_set")
@given(
    shape=SHAPES, activation=st.sampled_from(ACTIVATIONS), training=st.booleans(), momentum=st.sampled_from([0.1, None])
)
def test_batch_norm_agrees_with_float64(shape, activation, training, momentum):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(shape[1], momentum=momentum)
    for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        tensor.data.uniform_(0.5, 4)
    y = check(nn.Sequential(norm, activation).train(training), in_layout(3 * torch.randn(shape) + 2, "channels last"))
    is_ours = type(y.grad_fn).__name__ == "_BatchNormBackward"
    assert is_ours == getattr(activation, "inplace", True)


def test_batch_norm_of_values_far_from_zero():
    x = in_layout(torch.randn(8, 16, 64, 64, generator=torch.Generator().manual_seed(0)) + 3000, "channels last")
    norm = ops.accelerate(nn.BatchNorm2d(16, momentum=1.0))
    norm(x)
    assert error(norm.running_var, x.double().var((0, 2, 3))) < BOUND


@pytest.mark.usefixtures("instruction_set")
@given(
    shape=SHAPES,
    size=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stride=st.none() | st.tuples(st.integers(1, 4), st.integers(1, 4)),
    padding=st.integers(0, 1),
    differentiable=st.booleans(),
)
def test_max_pooling_is_torchs_with_ties_and_nan(shape, size, stride, padding, differentiable):
    assume(2 * padding <= min(size))
    torch.manual_seed(0)
    values = torch.tensor([-torch.inf, -torch.inf, -1, 0, 0, 1, 2, torch.nan])
    x = in_layout(values[torch.randint(8, shape)], "channels last").requires_grad_()
    expected = F.max_pool2d(x, size, stride, padding)
    with CpuKernels():
        actual = F.max_pool2d(x, size, stride, padding)
    assert type(actual.grad_fn).__name__ == "_MaxPoolBackward"
    dy = torch.randint(9, expected.shape).float()
    ours, torchs = ((y, *torch.autograd.grad(y, x, dy, create_graph=differentiable)) for y in (actual, expected))
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(600, 70), (5, 131, 33), (3, 7, 50)])
def test_a_linear_layer_agrees_with_float64(shape, monkeypatch):
    monkeypatch.setattr(support, "blas_is_slower", lambda: True)
    monkeypatch.setattr(convolution, "_LARGE_WEIGHT", 1)
    torch.manual_seed(0)
    layer, x = nn.Linear(shape[-1], 45), torch.randn(shape).transpose(0, -2)
    assert convolution.try_linear(x, layer.weight, layer.bias) is not None
    assert check(layer, x).is_contiguous()


def viewed(net, x):
    return plain(net, x).view(len(x), -1)


def viewed_in_part(net, x):
    return net.first(x)[:, :8].view(len(x), 8, -1)


def written_through_a_view(net, x):
    y = net.first(x)
    y.flatten(1)[:, :50] = 0
    return y


def written_to_a_copy(net, x):
    y = net.first(x)
    return y.permute(0, 2, 3, 1).contiguous().mul_(2).sum() + y.permute(0, 2, 3, 1).flatten(1).mul_(3).sum() * y


def used_before_its_activation(net, x):
    y = net.norm(net.first(x))
    return (y + 1).square() + y.relu_()


def hooked_before_its_activation(net, x):
    y = net.norm(net.first(x))
    y.register_hook(lambda gradient: 2 * gradient)
    return y.relu_()


def residual(net, x):
    skipped = net.first(x)
    y = net.norm(skipped)
    y += skipped
    return y.relu_()


def checkpointed(net, x, reentrant):
    return checkpoint(partial(plain, net.eval()), x, use_reentrant=reentrant)


@pytest.mark.parametrize(
    "body",
    [
        plain,
        viewed,
        viewed_in_part,
        written_through_a_view,
        written_to_a_copy,
        used_before_its_activation,
        hooked_before_its_activation,
        residual,
        partial(checkpointed, reentrant=True),
        partial(checkpointed, reentrant=False),
    ],
)
def test_a_model_means_what_it_did(body):
    assert check(Net(body), images()).is_contiguous() == Net(body)(images()).is_contiguous()


def test_dropout_draws_what_it_did():
    def dropped(model):
        torch.manual_seed(3)
        return model(images()) == 0

    model = Net(lambda net, x: F.dropout(net.first(x)))
    assert dropped(model).equal(dropped(ops.accelerate(model)))


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty(training):
    def penalty_gradients(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    check(Net(plain).train(training), images(), penalty_gradients)


def test_the_model_stays_as_it_was():
    model, calls = Net(plain), []
    model.first.register_forward_hook(lambda *_: calls.append(1))
    state, layers = copy.deepcopy(model.state_dict()), list(model.modules())
    assert ops.accelerate(ops.accelerate(model)) is model and list(model.modules()) == layers
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_stride=True)
    assert list(inspect.signature(model.forward).parameters) == ["images"]
    assert type(model(images()).grad_fn).__name__ == "_MaxPoolBackward" and calls == [1]
    del model.forward
    assert type(model(images()).grad_fn).__name__ != "_MaxPoolBackward"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights(duplicate):
    model = ops.accelerate(Net(plain))
    other = duplicate(model)
    other.second.weight.data.zero_()
    other.second.bias.data.zero_()
    assert model(images()).any() and not other(images()).any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_can_still_be_traced_exported_and_run_without_gradients():
    model = Net(plain).eval()
    expected = model(images() + 1)
    ops.accelerate(model)
    others = [torch.export.export(model, (images(),)).module()]
    others += [torch.jit.trace(model, images())] if hasattr(torch.jit, "trace") else []  # torch 2.16 has none
    for other in *others, torch.compile(model, backend="eager"), torch.inference_mode()(lambda x: model(x)):
        assert error(other(images() + 1), expected) < BOUND


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "inception_v3", "efficientnet_b0", "densenet121", "shufflenet_v2_x1_0"])
def test_real_networks_are_as_close_to_float64_as_on_torchs_kernels(name):
    import torchvision

    def distance(model, x, exact=None):
        torch.manual_seed(1)
        found = torch.cat([each.flatten() for each in outcome(model, x)])
        return found if exact is None else (found - exact).norm() / exact.norm()

    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": False} if name == "inception_v3" else {}
    model, x = torchvision.models.get_model(name, **options), torch.randn(6, 3, 107, 107)
    exact = distance(copy.deepcopy(model).double(), x.double())
    torchs = distance(copy.deepcopy(model), x, exact)
    # Rounding flips a few ReLUs in either, and a deep network magnifies that.
    assert distance(ops.accelerate(model), x, exact) < max(5 * torchs, 1e-2)
