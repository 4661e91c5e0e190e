"""`fit` ends with the model that a plain loop gives, on any number of workers."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, TensorDataset
from toys import adamw, assert_same, mlp, noisy_mlp, plain_loop, points, seeded

import oxteam

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


class SometimesUsed(nn.Module):
    """`rare` is used in a few micro-batches and `never` in none: weight decay must skip them as a plain loop does."""

    def __init__(self):
        super().__init__()
        self.always, self.rare, self.never = nn.Linear(6, 3), nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        chosen = x[:, :1] > 2.0
        return self.always(x) + (chosen * self.rare(x) if chosen.any() else 0)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.out(self.second(self.first(x).tanh()).tanh())


class Recomputed(nn.Module):
    """Every parameter's gradient arrives in two parts."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        x = x.clone().requires_grad_()
        for _ in range(2):
            x = checkpoint(self.layer, x, use_reentrant=True).tanh()
        return x


def wide():
    """Several buckets."""
    return seeded(
        lambda: nn.Sequential(nn.Linear(6, 800), nn.Tanh(), nn.Linear(800, 800), nn.Tanh(), nn.Linear(800, 3))
    )


def with_ignored_targets(rows):
    inputs, targets = points(rows).tensors
    targets[::3] = -100
    targets[8:16] = -100  # a whole micro-batch
    return TensorDataset(inputs, targets)


CASES = {
    "plain": (mlp, points(100), F.cross_entropy),
    "class weights": (mlp, points(100), nn.CrossEntropyLoss(CLASS_WEIGHTS)),
    "class weights in a lambda": (mlp, points(100), lambda o, t: F.nll_loss(o.log_softmax(1), t, CLASS_WEIGHTS)),
    "ignored targets": (mlp, with_ignored_targets(100), F.cross_entropy),
    "weights, ignored targets and smoothing": (
        mlp,
        with_ignored_targets(100),
        partial(F.cross_entropy, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    ),
    "soft targets": (
        mlp,
        TensorDataset(points(100).tensors[0], points(100).tensors[0][:, :3].softmax(1)),
        nn.CrossEntropyLoss(CLASS_WEIGHTS),
    ),
    "regression": (mlp, TensorDataset(points(100).tensors[0], points(100).tensors[0][:, 3:]), F.mse_loss),
    "a last batch of one": (mlp, points(97), F.cross_entropy),
    "fewer samples than workers": (mlp, points(2), F.cross_entropy),
    "unused parameters": (lambda: seeded(SometimesUsed), points(100), F.cross_entropy),
    "tied weights": (lambda: seeded(Tied), points(100), F.cross_entropy),
    "reentrant checkpointing": (lambda: seeded(Recomputed), points(100), F.cross_entropy),
    "several buckets": (wide, points(100), F.cross_entropy),
}


@pytest.mark.parametrize(
    "workers", [pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(3, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("case", CASES)
def test_ends_where_a_plain_loop_does(team_of, case, workers):
    make, dataset, loss = CASES[case]
    model, reference = make(), make()
    optimizer, reference_optimizer = adamw(model), adamw(reference)
    slice_size = 8 if len(dataset) > 2 else 1
    settings = {"loss": loss, "epochs": 2, "batch_size": 48}

    result = oxteam.fit(
        model, dataset, optimizer=optimizer, slice_size=slice_size, shuffle=False, team=team_of(workers), **settings
    )

    assert_same(result.losses, plain_loop(reference, dataset, reference_optimizer, **settings))
    assert_same(model, reference)
    assert_same(optimizer.state_dict()["state"], reference_optimizer.state_dict()["state"])
    assert sum(result.samples.values()) == 2 * len(dataset)
    assert len(result.samples) == workers and all(result.samples.values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("workers", [1, 2])
def test_on_a_gpu(workers):
    model, reference = wide(), wide()
    settings = {"loss": partial(F.cross_entropy, weight=CLASS_WEIGHTS), "epochs": 2, "batch_size": 48}
    with oxteam.Team.local(workers, device="cuda") as team:
        oxteam.fit(model, points(100), optimizer=adamw(model), slice_size=8, shuffle=False, team=team, **settings)
    plain_loop(reference, points(100), adamw(reference), **settings)
    assert_same(model, reference)


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self, rows):
        self.plain = points(rows)

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, row):
        x, y = self.plain[row]
        return x + 0.1 * (torch.randn_like(x) + random.random() + np.random.rand()), y


def train_noisy(team, rows, seed=3):
    model = noisy_mlp()
    result = oxteam.fit(
        model, Augmented(rows), loss=F.cross_entropy, epochs=3, batch_size=48, slice_size=8, seed=seed, team=team
    )
    assert len(result.samples) == len(team.workers) and all(result.samples.values())
    return model


@pytest.mark.parametrize(
    "rows", [pytest.param(120, marks=pytest.mark.slow), 97, 105], ids=["even", "a batch of one", "a micro-batch of one"]
)
def test_dropout_augmentation_and_batch_norm_do_not_depend_on_the_team(team_of, rows):
    alone = train_noisy(team_of(1), rows)
    for workers in (2, 3):
        assert_same(train_noisy(team_of(workers), rows), alone)
    assert alone[1].running_var.isfinite().all() and alone[1].num_batches_tracked > 0


def test_the_seed_matters(team_of):
    assert not torch.allclose(train_noisy(team_of(1), 120, seed=4)[0].weight, train_noisy(team_of(1), 120)[0].weight)


class Stateful(nn.Module):
    def __init__(self, momentum):
        super().__init__()
        self.mix, self.out = nn.Linear(6, 6, bias=False), nn.Linear(6, 3)
        self.twice, self.frozen = nn.BatchNorm1d(6, momentum=momentum), nn.BatchNorm1d(6).eval()
        self.register_buffer("last_mean", torch.zeros(6))

    def forward(self, x):
        self.last_mean = x.mean(0)
        return self.out(self.frozen(self.twice(self.mix(self.twice(x).tanh()))))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_buffers_end_as_if_one_machine_had_run_the_micro_batches_in_order(team_of, momentum):
    def in_micro_batches(model, batch):
        micro_batches = zip(batch[0].split(8), batch[1].split(8), strict=True)
        return sum(F.cross_entropy(model(x), y, reduction="sum") for x, y in micro_batches) / len(batch[0])

    model, reference = (seeded(partial(Stateful, momentum)) for _ in range(2))
    settings = {"epochs": 2, "batch_size": 48}
    plain_loop(reference, points(100), adamw(reference), step=in_micro_batches, **settings)
    oxteam.fit(
        model,
        points(100),
        loss=F.cross_entropy,
        optimizer=adamw(model),
        slice_size=8,
        shuffle=False,
        team=team_of(3),
        **settings,
    )
    assert_same(model, reference)
    assert not model.frozen.running_mean.any()
