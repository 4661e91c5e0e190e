"""Several micro-batches in one pass, and a step that never waits for its device. Each runs on a GPU too."""

import copy
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from toys import adamw, assert_same, noisy_mlp, points, seeded

from oxteam.train.core import data
from oxteam.train.core.batches import cut, generators_kept
from oxteam.train.core.batchnorm_sync import BufferCombiner
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.protocol import Commit
from oxteam.train.worker.learner import LearningReplica

ON_GPU = pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"))
pytestmark = pytest.mark.parametrize("device", ["cpu", ON_GPU])


@pytest.fixture(autouse=True)
def own_generators():
    with generators_kept():
        yield


def replica_of(model, dataset, loss, device, samples_a_pass):
    model = copy.deepcopy(model)
    spec = TrainSpec(model, {TRAINING: dataset}, adamw(model), loss)
    replica = LearningReplica(spec, torch.device(device), partial(data.load_from, spec))
    replica.fuse_up_to(samples_a_pass)
    return replica


def finish(replica, results):
    changes = [result.buffers for result in results if result.buffers]
    buffers = BufferCombiner(replica.spec.model).combine(changes) if changes else None
    scale = sum(result.samples for result in results) / sum(result.weight for result in results)
    return Commit(scale, replica.gradients.used.copy(), buffers, None)


def train(model, dataset, loss, device, samples_a_pass, last_two=False, samples=36):
    """Three steps of four micro-batches of 8 and one of 4. Returns the replica, the losses, and the passes' sizes."""
    replica, losses, sizes = replica_of(model, dataset, loss, device, samples_a_pass), [], []
    replica.fuses_last_two = last_two
    replica.spec.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for step in range(3):
        sizes.clear()
        results = replica.compute(cut(range(samples), 8, step), samples)()
        replica.commit(finish(replica, results), exchanged=False)
        losses += [result.loss_sum for result in results]
    return replica, losses, sizes


class Wrapped(nn.Module):
    """BatchNorm, then `middle`, then a head that starts from zero and so hides what `middle` does."""

    def __init__(self, middle, momentum=0.1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8, momentum=momentum))
        self.head, self.middle = nn.Linear(8, 3), middle
        nn.init.zeros_(self.head.weight)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.head(self.middle(self, x))


def wrapped(middle, **options):
    return seeded(lambda: Wrapped(middle, **options))


def plain(model, x):
    return model.body(x).tanh()


def count_calls(model, x):
    model.calls.data += 1
    return plain(model, x)


def normalise_gradient(model, x):
    hidden = plain(model, x)
    hidden.register_hook(lambda gradient: gradient / (gradient.norm() + 1e-3))
    return hidden


def pairwise_loss(output, target):
    return F.cross_entropy(output, target) + torch.pdist(output + torch.arange(len(output))[:, None].to(output)).mean()


def shifting_loss(output, target):
    output += torch.rand_like(output)
    return F.cross_entropy(output, target)


def small_resnet():
    return seeded(lambda: timm.create_model("test_resnet", num_classes=3))


def pictures():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(36, 3, 32, 32, dtype=torch.float64, generator=generator), torch.arange(36) % 3)


FUSED = {
    "batch norm": (wrapped(plain), F.cross_entropy),
    "cumulative batch norm": (wrapped(plain, momentum=None), F.cross_entropy),
    "a layer used twice": (wrapped(lambda model, x: model.body(x) + model.body(x.sin())), F.cross_entropy),
    "class weights": (wrapped(plain), nn.CrossEntropyLoss(torch.tensor([1.0, 0.0, 3.0]).double(), ignore_index=2)),
    "a loss that compares samples": (wrapped(plain), pairwise_loss),
    "a loss that draws and writes": (wrapped(plain), shifting_loss),
}
APART = {
    "dropout": (noisy_mlp(), "random"),
    "numpy's generator": (wrapped(lambda model, x: plain(model, x) * np.random.rand()), "random"),
    "a mean over samples": (wrapped(lambda model, x: (y := plain(model, x)) - y.mean(0)), "output depends"),
    "a maximum": (wrapped(lambda model, x: plain(model, x) + (x / x.max()).sum(1, keepdim=True)), "output depends"),
    "neighbours": (wrapped(lambda model, x: plain(model, x).roll(1, 0)), "output depends"),
    "the number of samples": (wrapped(lambda model, x: plain(model, x) / len(x)), "output depends"),
    "a fixed number of samples": (wrapped(lambda model, x: plain(model, x)[:8]), "row for each"),
    "a counter": (wrapped(count_calls), "buffer"),
    "recomputation": (
        wrapped(lambda model, x: checkpoint(model.body, x.requires_grad_(), use_reentrant=True)),
        "again",
    ),
    "a backward hook": (wrapped(normalise_gradient), "gradient depends"),
}


def assert_alike(one, other):
    assert_same(one[0].spec.model, other[0].spec.model)
    assert one[1] == pytest.approx(other[1], abs=1e-9)


@pytest.mark.parametrize("case", FUSED)
def test_fused_micro_batches_give_the_same_model(device, case):
    model, loss = FUSED[case]
    fused, apart = (train(model, points(36), loss, device, samples) for samples in (24, 0))
    assert (fused[2], apart[2]) == ([24, 8, 4], [8, 8, 8, 8, 4])
    assert_alike(fused, apart)


@pytest.mark.parametrize("case", FUSED)
def test_on_a_slow_link_the_last_two_are_fused(device, case):
    model, loss = FUSED[case]
    fused, apart = (train(model, points(36), loss, device, 0, last_two, samples=32) for last_two in (True, False))
    assert (fused[2], apart[2]) == ([8, 8, 16], [8, 8, 8, 8])
    assert_alike(fused, apart)


@pytest.mark.slow
def test_the_cpu_kernels_give_the_same_gradient_fused(device):
    model = seeded(lambda: timm.create_model("resnet10t", num_classes=3, zero_init_last=False)).float()
    images, gradients = torch.randn(16, 3, 64, 64, generator=torch.Generator().manual_seed(0)), []
    for last_two in (True, False):
        replica = replica_of(model, TensorDataset(images, torch.arange(16) % 3), F.cross_entropy, device, 0)
        replica.fuses_last_two = last_two
        replica.compute(cut(range(16), 8, 0), 16)()
        assert replica.why_not_fused is None
        gradients.append(torch.cat([each.flatten() for each in replica.gradients.take_own()]))
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


@pytest.mark.slow
def test_a_residual_network_is_fused(device):
    fused, apart = (train(small_resnet(), pictures(), F.cross_entropy, device, samples) for samples in (64, 0))
    assert fused[2] == [32, 4]
    assert_alike(fused, apart)


@pytest.mark.parametrize("case", APART)
def test_a_model_that_fusing_would_change_is_computed_apart(device, case):
    model, reason = APART[case]
    allowed, apart = (train(model, points(36), F.cross_entropy, device, samples) for samples in (64, 0))
    assert reason in allowed[0].why_not_fused and allowed[2] == apart[2]
    assert_alike(allowed, apart)


def masked_loss(output, target):
    mask = target == 0
    return (output[:, 0].square() * mask).sum() / mask.sum(), mask.sum()


def test_a_mean_over_nothing_adds_no_gradient(device):
    inputs, model = points(36).tensors[0], wrapped(lambda model, x: model.body[0](x))
    dataset = TensorDataset(inputs, (torch.arange(36) < 16).long())  # the first two micro-batches have no target
    reference = copy.deepcopy(model)
    optimizer = adamw(reference)
    for _ in range(3):
        optimizer.zero_grad()
        masked_loss(reference(inputs), dataset.tensors[1])[0].backward()
        optimizer.step()
    assert_same(train(model, dataset, masked_loss, device, 64)[0].spec.model.cpu(), reference)


class Reads(TorchFunctionMode):
    """Counts the calls that bring a tensor's value to Python, and so would wait for a GPU."""

    NAMES = frozenset(("item", "tolist", "cpu", "equal", "nonzero", "__float__", "__int__", "__bool__", "__index__"))

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in self.NAMES:
            self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("samples_a_pass", [0, 64], ids=["apart", "fused"])
def test_a_step_reads_nothing_from_the_device_until_its_end(device, samples_a_pass):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]).double())
    if device == "cpu":  # there a module's buffer is compared at once, as nothing has to be waited for
        loss = partial(F.cross_entropy, weight=loss.weight)
    replica, sent = replica_of(small_resnet(), pictures(), loss, device, samples_a_pass), []
    replica.spec.optimizer.param_groups[0]["fused"] = True
    send = partial(replica.gradients.send_when_whole, sent.append)
    for step in range(2):  # the first checks whether the model can be fused
        try:
            if step and device != "cpu":
                torch.cuda.set_sync_debug_mode("error")
            with Reads() as reads:
                results = replica.compute(cut(range(36), 8), 36, send)
                replica.gradients.send_the_rest()
            commit = finish(replica, results())
            with reads:
                replica.commit(commit, exchanged=False)
        finally:
            if device != "cpu":
                torch.cuda.set_sync_debug_mode("default")
    assert reads.seen == [] and sent == [0, 0]
