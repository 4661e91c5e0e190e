"""Where `fit` cannot give the plain loop's model it says so, once and before step 2. Elsewhere it says nothing."""

import os
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from job_parts import (
    FOLLOWING,
    OwnGenerator,
    Stateful,
    WithTeacher,
    assigning,
    batch_dice,
    in_batch_negatives,
    partly_known,
    with_layer,
)
from plain_fit import Job, assert_as_in_a_plain_loop, made, warnings_in
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.checkpoint import checkpoint
from toys import assert_same, mlp, noisy_mlp, points

pytestmark = pytest.mark.usefixtures("one_thread")


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.norm = function, 0, nn.BatchNorm1d(6, affine=False)

    def forward(self, x):
        return self.function(self, x)


def counting(layer, x):
    layer.calls += 1
    return x


def maximising():
    job = Job()
    job.scheduler = ReduceLROnPlateau(job.optimizer, "max")
    return job


def locked_hook():
    model, lock = mlp(), threading.Lock()
    model[0].bias.register_hook(lambda gradient: gradient * lock.locked())
    return Job(model)


def two_denominators(output, y):
    return F.mse_loss(output[~y.isnan()], y[~y.isnan()]) + output.square().mean()


WARNED = {
    "loss batch_dice": lambda: Job(loss=batch_dice),
    "loss in_batch_negatives": lambda: Job(loss=in_batch_negatives),
    "do not add up": lambda: Job(with_layer(Applies(lambda _, x: F.dropout(x - x.mean(0))))),
    "loss <lambda>": lambda: Job(loss=lambda output, _: F.mse_loss(output, torch.ones_like(output)).sqrt()),
    "different denominators": lambda: Job(dataset=partly_known(), loss=two_denominators),
    "dataset OwnGenerator": lambda: Job(dataset=OwnGenerator()),
    "buffer 1.kept": lambda: Job(with_layer(Stateful(torch.zeros(6), assigning(lambda old, x: old + x.std(0))))),
    "attribute 1.calls": lambda: Job(with_layer(Applies(counting))),
    "slices of 8": lambda: Job(noisy_mlp(), options={"slice_size": 8}),
    "mode='max'": maximising,
    "hook on the parameter 0.bias": locked_hook,
    "its gradient is zero": lambda: Job(loss=lambda output, _: (output - 100).relu().sum()),
    "could not be checked": lambda: Job(with_layer(Applies(lambda _, x: x.view(-1, 4, 6).flatten(0, 1)))),
}


@pytest.mark.parametrize("words", WARNED)
def test_it_warns_once_before_the_second_step(capsys, words):
    said = []
    made(WARNED[words]).fit(None, callbacks=[lambda run: said.append(warnings_in(capsys))])
    assert [words in warning for warning in said[0]] == [True] and not any(said[1:])


def test_a_term_that_the_trial_batch_lacks_is_noticed_when_it_comes(capsys):
    def step(model, batch):
        output, rare = model(batch[0]), batch[0][:, 0] > 50
        return F.cross_entropy(output, batch[1]) + (output[rare].square().mean() if rare.any() else 0)

    dataset = points(100)
    dataset.tensors[0][60, 0] = 60
    Job(dataset=dataset, step=step).fit(None)
    assert ["different denominators" in warning for warning in warnings_in(capsys)] == [True]


def test_a_batch_dice_is_noticed_in_float32(capsys):
    inputs, targets = points(100).tensors
    Job(mlp().float(), list(zip(inputs.float(), targets, strict=True)), batch_dice).fit(None)
    assert len(warnings_in(capsys)) == 1


def test_with_one_slice_a_batch_it_is_exact_and_silent(capsys):
    assert_as_in_a_plain_loop(WARNED["loss in_batch_negatives"], None, slice_size=48)
    assert warnings_in(capsys) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x + torch.randn_like(x),
        lambda _, x: x * (torch.rand(len(x), 1) > 0.2),
        lambda _, x: x + x[torch.randperm(len(x))],
        lambda _, x: x + torch.from_numpy(np.random.rand(len(x), 1)),
        lambda _, x: F.scaled_dot_product_attention(*[x.view(-1, 1, 2, 3)] * 3, dropout_p=0.3).reshape(-1, 6),
        lambda _, x: x.float().mm(torch.eye(6) + 0.1).double(),
        lambda _, x: F.batch_norm(x, None, None, training=True),
        lambda layer, x: checkpoint(layer.norm, x, use_reentrant=False),
    ],
    ids=["noise", "stochastic depth", "mixup", "numpy", "attention", "float32", "BatchNorm", "checkpointed BatchNorm"],
)
def test_randomness_and_batch_norm_get_no_warning(capsys, function):
    made(lambda: Job(with_layer(Applies(function)))).fit(None)
    assert warnings_in(capsys) == []


@pytest.mark.parametrize("words", ["buffer 1.kept", "loss batch_dice"])
def test_a_job_that_is_warned_of_still_does_not_depend_on_the_team(team_of, words):
    jobs = [made(WARNED[words]) for _ in range(2)]
    for job, workers in zip(jobs, (1, 3), strict=True):
        job.fit(team_of(workers))
    assert_same(*(job.model for job in jobs))


@pytest.mark.parametrize("way", FOLLOWING)
def test_a_small_models_late_writes_are_exact(team_of, way):
    assert_as_in_a_plain_loop(lambda: Job(with_layer(WithTeacher(FOLLOWING[way], start=3))), team_of(2))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("way", ["in place", "through data"])
def test_a_large_models_late_writes_are_pointed_out(team_of, capsys, way, workers):
    made(lambda: Job(with_layer(WithTeacher(FOLLOWING[way], 2, 400), 400))).fit(team_of(workers))
    (warning,) = warnings_in(capsys)
    assert "parameter 1.teacher.weight" in warning


def test_workers_that_drift_apart_are_made_the_same(team_of, capsys, tmp_path):
    def step(model, batch):
        (tmp_path / str(os.getpid())).write_text(str(model[0].bias.tolist()))
        return F.cross_entropy(model(batch[0]), batch[1])

    job = Job(step=step)
    rate = job.optimizer.param_groups[0]["lr"]
    job.model[0].bias.register_hook(lambda gradient: gradient + os.getpid() % 997 / 997)
    job.after_step = lambda number: job.optimizer.param_groups[0].update(lr=rate * (number < 3))
    job.fit(team_of(2))
    (warning,) = warnings_in(capsys)
    assert "changed the parameter 0.bias in a way of its own" in warning
    assert [path.read_text() for path in tmp_path.iterdir()] == [str(job.model[0].bias.tolist())] * 2


def test_a_buffer_that_validation_changes_is_pointed_out(capsys):
    layer = Applies(lambda layer, x: x + layer.passes.add_(1) * 0)
    layer.register_buffer("passes", torch.tensor(0))
    Job(with_layer(layer)).fit(None, validation=points(20))
    assert "changes 1.passes in evaluation mode" in warnings_in(capsys)[0] and layer.passes == 9


def test_resuming_after_a_callbacks_change_is_pointed_out(capsys, tmp_path):
    job = Job(dataset=(dataset := points(100)), after_epoch=lambda _: dataset.tensors[0].neg_())
    job.fit(None, out=tmp_path, epochs=2)
    job.fit(None, out=tmp_path, resume=True)
    assert ["a callback changed the training dataset" in warning for warning in warnings_in(capsys)] == [True]
