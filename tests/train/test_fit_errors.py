"""An error in `fit` has a clear message, keeps the last checkpoint, and leaves the team usable."""

import os
import resource
import threading

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from toys import assert_same, mlp, points

import oxteam


class BreaksOnSignal(Dataset):
    def __init__(self, signal, fault):
        self.plain, self.signal, self.fault = points(64), signal, fault

    def __len__(self):
        return 64

    def __getitem__(self, row):
        x, y = self.plain[row]
        return (self.fault(x) if row == 37 and self.signal.exists() else x), y


def fit(team, dataset, model=None, **changes):
    settings = {"loss": F.cross_entropy, "epochs": 3, "batch_size": 32, "slice_size": 8, "shuffle": False}
    return oxteam.fit(model or mlp(), dataset, team=team, **settings | changes)


@pytest.fixture(scope="module")
def expected(team_of):
    fit(team_of(2), points(64), model := mlp())
    return model


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda x: {}["sensor"], r"training dataset failed on row 37: KeyError: 'sensor' \(on worker-\d\)"),
        (lambda x: x * torch.nan, "loss became NaN at step 4"),
        (lambda x: os._exit(1), "no worker is left"),
        (lambda x: torch.empty(2**46), "ran out of memory, and no worker is left.*slice size"),
    ],
    ids=["exception", "nan", "crash", "memory"],
)
def test_a_fault_in_the_data_keeps_the_last_checkpoint(team_of, expected, tmp_path, fault, message):
    team, out = team_of(2), tmp_path / "run"
    dataset = BreaksOnSignal(tmp_path / "now", fault)
    processes = set(psutil.Process().children(recursive=True))

    with pytest.raises(oxteam.UserError, match=message):
        fit(team, dataset, out=out, callbacks=[lambda run: run.step == 2 and dataset.signal.touch()])

    assert set(psutil.Process().children(recursive=True)) == processes
    dataset.signal.unlink()
    model, taken = mlp(), []
    fit(team, dataset, model, out=out, resume=True, callbacks=[lambda run: taken.append(run.step)])
    assert taken == [3, 4, 5, 6]
    assert_same(model, expected)


def test_the_error_carries_the_workers_traceback(team_of):
    def my_broken_loss(output, target):
        raise ValueError("no good")

    with pytest.raises(oxteam.UserError, match="ValueError: no good") as caught:
        fit(team_of(2), points(64), loss=my_broken_loss)
    assert "in my_broken_loss" in str(caught.value.__cause__)


def test_weights_that_turn_nan_are_never_saved(team_of, tmp_path):
    with pytest.raises(oxteam.UserError, match="weights became NaN"):
        fit(team_of(2), points(32), loss=lambda o, t: (o * 0).sqrt().mean(), out=tmp_path)
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_a_file_size_limit_keeps_the_last_checkpoint(team_of, tmp_path):
    team, limits, saved = team_of(2), resource.getrlimit(resource.RLIMIT_FSIZE), []

    def fill_the_disk(run):
        if run.step == 3:
            saved.append((tmp_path / "checkpoint.safetensors").read_bytes())
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved[0]) // 2, limits[1]))

    model = nn.Sequential(nn.Linear(6, 40_000), nn.Linear(40_000, 3)).double()  # far larger than pytest's own files
    try:
        with pytest.raises(oxteam.UserError, match=r"checkpoint.safetensors: the disk is full"):
            fit(team, points(64), model, out=tmp_path, callbacks=[fill_the_disk])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved[0]
    others = {path.name for path in tmp_path.iterdir()} - {path.name for path in tmp_path.glob("events.out.*")}
    assert others <= {".lock", "checkpoint.safetensors", "checkpoint-previous.safetensors", "steps.jsonl"}


class LargeActivations(nn.Module):
    """Keeps 8 MB a sample for the backward pass."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (x.expand(-1, 2_000_000) * self.weight).tanh().mean(1, keepdim=True)


def test_a_micro_batch_that_cannot_fit_is_refused_before_training(team_of, tmp_path):
    rows = psutil.virtual_memory().total // 4_000_000
    dataset = TensorDataset(torch.ones(rows, 1), torch.ones(rows, 1))
    with pytest.raises(oxteam.UserError, match=r"does not fit in memory.*a slice size of \d+ or less"):
        fit(team_of(1), dataset, LargeActivations(), loss=F.mse_loss, batch_size=rows, slice_size=rows, out=tmp_path)
    assert not (tmp_path / "steps.jsonl").read_text()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"dataset": []}, "dataset is empty"),
        ({"dataset": DataLoader(points(8))}, "give batch_size to it"),
        ({"monitor": "accuracy"}, "monitor is 'accuracy', but this run has only loss"),
        ({"scheduler": 0.1}, "scheduler must be an instance"),
        ({"step": F.cross_entropy}, "either loss"),
        ({"dataset": iter([])}, "__len__ and __getitem__"),
        ({"loss": threading.Lock().acquire}, "cannot be sent to the workers"),
        ({"compress": "zip"}, "Choose from auto, bf16, int4"),
        ({"transport": "nccl"}, "needs an NVIDIA GPU"),
        ({"sync_every": 0}, "sync_every must be"),
        ({"dataset": [{"a": 1, "b": 2}]}, "Cannot tell inputs from targets"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"loss": None}, "either loss"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": lambda o, t: o.detach().mean()}, "no parameter a gradient"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "none of this model's parameters"),
        ({"optimizer": torch.optim.SGD}, "must be an instance"),
        ({"model": nn.LazyLinear(3)}, "lazy layers"),
        ({"resume": True}, "resume needs out"),
        ({"metrics": {"a": max}}, "pass validation"),
        ({"callbacks": [oxteam.EarlyStopping()]}, "watches 'val_loss'"),
        ({"team": 2}, "must be an oxteam.Team"),
    ],
)
def test_mistakes_are_named(team_of, changes, message):
    with pytest.raises(oxteam.UserError, match=message):
        fit(**{"team": team_of(1), "dataset": points(16)} | changes)
