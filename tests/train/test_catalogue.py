"""A job drawn from a wide catalogue either matches its plain loop or gets a warning."""

import contextlib
import io
from functools import partial
from itertools import chain

import pytest
import timm.optim
import timm.scheduler
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from job_parts import (
    FOLLOWING,
    Adapter,
    Averaging,
    Centred,
    Sharing,
    Stateful,
    WithTeacher,
    assigning,
    batch_dice,
    in_batch_negatives,
    with_layer,
)
from plain_fit import Job, assert_as_in_a_plain_loop
from torch import nn, optim
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler

pytestmark = pytest.mark.usefixtures("one_thread")


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x.view(-1, 3, 2))[0][:, -1]


def sequence_of(layer):
    return nn.Sequential(nn.Unflatten(1, (3, 2)), layer, nn.Flatten())


def ignoring_some(target):
    return target.where(target != 1, -100)


# Those that must be exact, and then those that may be warned of.
LAYERS = (
    [
        nn.Identity,
        partial(nn.LayerNorm, 6),
        partial(nn.GroupNorm, 2, 6),
        nn.PReLU,
        Adapter,
        partial(Recurrent, 2, 6, batch_first=True),
        lambda: sequence_of(nn.TransformerEncoderLayer(2, 1, 4, dropout=0, batch_first=True)),
        lambda: sequence_of(nn.Conv1d(3, 3, 3, padding=1)),
        lambda: sequence_of(nn.InstanceNorm1d(3, track_running_stats=True)),
        lambda: parametrizations.weight_norm(nn.Linear(6, 6)),
        lambda: parametrizations.orthogonal(nn.Linear(6, 6)),
        lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
        lambda: Stateful(torch.zeros(6), lambda layer, x: layer.kept.add_(x.sum(0), alpha=0.01)),
        lambda: Stateful(torch.zeros(3).long(), lambda layer, x: layer.kept.add_(x[:, :3].argmax(1).bincount(None, 3))),
    ],
    [
        lambda: WithTeacher(FOLLOWING["through data"]),
        lambda: Stateful(torch.zeros(6), assigning(lambda old, x: old.maximum(x.amax(0)))),
        lambda: Stateful(torch.zeros(6), assigning(lambda old, x: 0.9 * old + x.sum(0) / 100)),
        lambda: Stateful(torch.zeros(6), assigning(lambda old, x: x[0].clone())),
        lambda: nn.Softmax(0),
    ],
)
LOSSES = (
    [
        nn.CrossEntropyLoss,
        partial(nn.CrossEntropyLoss, torch.tensor([0.2, 1, 3]).double(), label_smoothing=0.1),
        nn.MultiMarginLoss,
        Centred,
        lambda: lambda o, t: F.cross_entropy(o, ignoring_some(t)),
        lambda: lambda o, t: F.cross_entropy(o, t, reduction="sum") / 50,
        lambda: lambda o, t: F.mse_loss(o[t > 0], o[t > 0].detach().round()),
        lambda: lambda o, t: (F.cross_entropy(o, t, reduction="none") * t).sum() / t.sum(),
        lambda: lambda o, t: (1 - o.softmax(1).gather(1, t[:, None])).square().mean() + F.cross_entropy(o, t),
    ],
    [
        lambda: batch_dice,
        lambda: in_batch_negatives,
        lambda: lambda o, t: F.cross_entropy(o, ignoring_some(t)) + o.square().mean(),
        lambda: lambda o, t: F.cross_entropy(o, t, reduction="none").topk(min(4, len(t))).values.mean(),
        lambda: lambda o, t: F.cross_entropy(o, t) - o.softmax(1).mean(0).log().mean(),
        lambda: lambda o, t: F.cross_entropy(o, t, reduction="sum") / 50 + o.abs().mean(),
    ],
)
# With a large eps, as otherwise a gradient that is zero but for rounding would move its parameter.
OPTIMIZERS = [
    partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    partial(optim.AdamW, lr=0.01, eps=1e-4, fused=True),
    partial(optim.Adam, lr=0.01, eps=1e-4, amsgrad=True),
    *(partial(kind, lr=0.01, eps=1e-4) for kind in (optim.RMSprop, optim.Adagrad, optim.NAdam, optim.RAdam)),
    partial(optim.ASGD, lr=0.05),
    partial(timm.optim.AdaBelief, lr=0.01, eps=1e-4),
    partial(timm.optim.Lars, lr=0.1, momentum=0.9),
]
WRAPPERS = [lambda inner: inner, partial(timm.optim.Lookahead, k=2), Averaging, Sharing]
SCHEDULERS = [
    (None, None),
    ("step", partial(lr_scheduler.CosineAnnealingLR, T_max=9)),
    ("step", partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=10, cycle_momentum=False)),
    ("step", partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step))),
    ("epoch", partial(lr_scheduler.StepLR, step_size=1)),
    ("epoch", partial(timm.scheduler.StepLRScheduler, decay_t=1, decay_rate=0.5)),
]


def job_of(layer, loss, optimizer, wrap, every, schedule):
    model, loss = with_layer(layer()), loss()
    inner = optimizer(model.parameters())
    job = Job(model, loss=loss, optimizer=wrap(inner), also=(loss,) if isinstance(loss, nn.Module) else ())
    if schedule:
        job.scheduler, job.options = schedule(inner), {"schedule_every": every}
        is_timms = isinstance(job.scheduler, timm.scheduler.StepLRScheduler)
        job.plain_schedule = lambda event, count: event == every and job.scheduler.step(*[count] * is_timms)
    return job


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of")
@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(*(st.sampled_from(each) for each in ([*chain(*LAYERS)], [*chain(*LOSSES)], OPTIMIZERS, WRAPPERS, SCHEDULERS)))
def test_a_job_matches_its_plain_loop_or_warns(layer, loss, optimizer, wrap, scheduling):
    with contextlib.redirect_stderr(said := io.StringIO()):
        try:
            assert_as_in_a_plain_loop(partial(job_of, layer, loss, optimizer, wrap, *scheduling), None)
        except AssertionError:
            if "Warning" not in said.getvalue():
                raise
    assert layer in LAYERS[1] or loss in LOSSES[1] or "Warning" not in said.getvalue()
