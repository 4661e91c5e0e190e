"""With no `slice_size`, a batch is cut wherever balance needs, and the model is still the same on any team."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Subset, TensorDataset, default_collate
from toys import adamw, assert_same, mlp, plain_loop, points, seeded
from workloads import arm, inject_fault

import oxteam
from oxteam import storage
from oxteam.train.core.batches import MicroBatch
from oxteam.train.worker import sample_draws

BATCH = 23  # under one slice, so that several workers take part only if it is cut by sample


class Around(nn.Module):
    """`middle(model, hidden)` is the part under test."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(6, 12), nn.Linear(12, 3), middle
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
        self.norm, self.is_on = nn.BatchNorm1d(12).eval(), False

    def forward(self, x):
        return self.last(self.middle(self, self.first(x).tanh()))


class Augmented(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + 0.1 * (torch.randn_like(x) + random.random() + np.random.rand()), y


def train(team, middle, dataset=None, **changes):
    model = seeded(lambda: Around(middle))
    settings = {"loss": F.cross_entropy, "epochs": 2, "batch_size": BATCH, "progress": False} | changes
    dataset = Subset(Augmented(*points(60).tensors), range(50)) if dataset is None else dataset
    return model, oxteam.fit(model, dataset, optimizer=torch.optim.SGD(model.parameters(), 0.1), team=team, **settings)


def busy_workers(run):
    lines = (run / "steps.jsonl").read_text().splitlines()
    return [sum(map(bool, json.loads(line)["samples"].values())) for line in lines]


def dropout(model, hidden):
    return F.dropout(hidden, 0.3)


def test_it_ends_where_a_plain_loop_does(team_of, tmp_path):
    model, reference, settings = mlp(), mlp(), {"loss": nn.CrossEntropyLoss(reduction="sum"), "batch_size": BATCH}
    options = {"shuffle": False, "team": team_of(3), "out": tmp_path}
    result = oxteam.fit(model, points(50), optimizer=adamw(model), epochs=2, **settings, **options)
    assert_same(result.losses, plain_loop(reference, points(50), adamw(reference), epochs=2, **settings))
    assert_same(model, reference)
    assert busy_workers(tmp_path) == [3] * 6


BY_SAMPLE = {
    "dropout": dropout,
    "attention": lambda m, h: m.attention(h.view(-1, 3, 4)).flatten(1),
    "noise, dropped paths and a random order": lambda m, h: (
        (h + torch.randn_like(h)).gather(1, torch.rand(len(h), 12).argsort(1))
        * h.new_empty(len(h), 1).bernoulli_(0.8)
        * torch.bernoulli(h.detach().sigmoid())
        + torch.randint(3, (len(h), 1))
    ),
    "BatchNorm in evaluation mode": lambda m, h: m.norm(h),
}


@pytest.mark.parametrize("case", BY_SAMPLE)
def test_augmentation_and_random_layers_do_not_depend_on_the_team(team_of, tmp_path, case):
    assert_same(train(team_of(3), BY_SAMPLE[case], out=tmp_path)[0], train(None, BY_SAMPLE[case])[0])
    assert busy_workers(tmp_path) == [3] * 6


def mixed_now_and_then(samples):
    x, y = default_collate(samples)
    return (x + x.flip(0)) / 2 if samples[0][0][0] > 1.5 else x, y


FIXED = {
    "a mean over the batch": (lambda m, h: h - h.mean(0), {}),
    "BatchNorm as a function": (lambda m, h: F.batch_norm(h, None, None, training=True), {}),
    "a squeeze": (lambda m, h: h[:, None].squeeze().flatten(1), {}),
    "one draw for all": (lambda m, h: h * torch.rand(12), {}),
    "samples in the second dimension": (lambda m, h: F.dropout(h.T).T, {}),
    "Python's draws": (lambda m, h: h * (1 + 1e-12 * random.gauss()), {}),
    "NumPy's draws": (lambda m, h: h * torch.tensor(np.random.rand(len(h), 1)), {}),
    "dropout that is recomputed": (lambda m, h: checkpoint(dropout, m, h, use_reentrant=False), {}),
    "a collate_fn": (dropout, {"collate_fn": mixed_now_and_then}),
}


@pytest.mark.parametrize("case", FIXED)
def test_any_other_job_keeps_the_fixed_cut_and_is_not_warned_of_one_slice(capsys, case):
    middle, options = FIXED[case]
    assert_same(train(None, middle, **options)[0], train(None, middle, slice_size=32, **options)[0])
    assert "Warning" not in capsys.readouterr().err


def test_a_draw_that_the_check_did_not_see_fixes_the_cut_from_that_step(team_of, tmp_path, capsys):
    def late(model, hidden):
        return hidden * torch.rand(12) if (hidden.abs() == 1).any() else hidden

    dataset = points(69)
    dataset.tensors[0][BATCH + 5] = 1e3
    model, _ = train(team_of(3), late, dataset, shuffle=False, out=tmp_path)
    assert "From step 2, batches are cut into slices of 32" in capsys.readouterr().err
    assert busy_workers(tmp_path) == [3, 1, 1, 1, 1, 1]
    assert_same(model, train(None, late, dataset, shuffle=False)[0])


@pytest.mark.parametrize("change, workers", [(dropout, 3), (lambda m, h: h - h.mean(0), 1)], ids=["dropout", "mixing"])
def test_the_cut_is_checked_again_when_a_callback_changes_the_model(team_of, tmp_path, change, workers):
    def middle(model, hidden):
        return change(model, hidden) if model.is_on else hidden

    hooks = [lambda run: run.step == 1 and setattr(run.model, "is_on", True)]
    model, _ = train(team_of(3), middle, callbacks=hooks, out=tmp_path)
    assert busy_workers(tmp_path) == [3] + [workers] * 5
    assert_same(model, train(None, middle, callbacks=hooks)[0])


def test_a_lost_workers_samples_are_cut_again_among_the_others(team_of, tmp_path, capsys):
    def faulty(model, hidden):
        inject_fault(tmp_path, "compute")
        return dropout(model, hidden)

    hooks = [lambda run: run.step == 3 and arm(tmp_path, "compute", "os.kill(os.getpid(), signal.SIGKILL)")]
    model, result = train(team_of(3), faulty, callbacks=hooks)
    assert "stopped answering" in capsys.readouterr().err and sum(result.samples.values()) == 100
    assert_same(model, train(None, dropout)[0])


@pytest.mark.parametrize("first", [None, 32], ids=["by sample", "as the first release cut it"])
def test_a_resumed_run_keeps_its_own_cut(team_of, tmp_path, first):
    train(None, dropout, slice_size=first, max_steps=2, out=tmp_path)
    assert storage.read_tensors(tmp_path / "checkpoint.safetensors", 2)[1]["version"] == (1 if first else 2)
    assert_same(train(team_of(2), dropout, out=tmp_path, resume=True)[0], train(None, dropout, slice_size=first)[0])


def test_samples_and_steps_draw_independently():
    def masks(seed):
        batch = MicroBatch(0, tuple(range(64)), seed, 64, 64, by_sample=True)
        pair, _ = sample_draws.run(
            lambda: [F.dropout(torch.ones(64, 500)) for _ in "12"], batch, torch.device("cpu"), True
        )
        return torch.cat(pair)

    drawn = torch.cat([masks(1), masks(2)])
    assert drawn.mean() == pytest.approx(1, abs=0.01)
    assert (torch.corrcoef(drawn) - torch.eye(256)).abs().max() < 0.25
