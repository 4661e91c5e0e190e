"""Weights that are not trained travel once, and are written once."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import adamw, assert_same, points, seeded

import oxteam
from oxteam.team.executors.pool import Executor
from oxteam.train import protocol

FROZEN_BYTES = 2_000_000


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head, self.scale = nn.Linear(6, FROZEN_BYTES // 48, bias=False), nn.Linear(8, 3), 1.0
        self.base.requires_grad_(False)

    def forward(self, x):
        return self.head(self.scale * self.base(x)[:, :8].tanh())


def train(team, callbacks=(), **changes):
    model = seeded(Adapted)
    settings = {"loss": F.cross_entropy, "epochs": 4, "batch_size": 16, "validation": points(8), "progress": False}
    hooks = [oxteam.EarlyStopping(patience=None), *callbacks]
    return model, oxteam.fit(
        model, points(32), optimizer=adamw(model), team=team, callbacks=hooks, **settings | changes
    )


def frozen_files(run):
    return {path: path.stat().st_mtime_ns for path in run.glob("frozen-*")}


def test_they_are_neither_fetched_nor_written_again_and_the_folder_resumes_by_itself(team_of, tmp_path):
    seen = []
    _, result = train(team_of(2), [lambda run: seen.append(frozen_files(tmp_path / "a"))], out=tmp_path / "a", epochs=3)
    assert sum(result.bytes_sent.values()) < FROZEN_BYTES / 20
    assert len(seen[2]) == 1 and seen[2] == frozen_files(tmp_path / "a")
    assert (tmp_path / "a" / "checkpoint.safetensors").stat().st_size < FROZEN_BYTES / 20

    moved, model = shutil.move(tmp_path / "a", tmp_path / "b"), seeded(Adapted)
    nn.init.zeros_(model.base.weight)  # as if the pretrained weights had not been downloaded
    settings = {"epochs": 4, "batch_size": 16, "validation": points(8), "out": moved, "resume": True}
    hooks = [oxteam.EarlyStopping(patience=None)]
    oxteam.fit(model, points(32), loss=F.cross_entropy, optimizer=adamw(model), callbacks=hooks, **settings)
    assert_same(model, train(None)[0])
    assert [path.name for path in frozen_files(moved)] == [path.name for path in seen[2]]


def test_a_missing_or_damaged_file_is_named(tmp_path):
    train(None, out=tmp_path, epochs=1)
    (path,) = frozen_files(tmp_path)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(oxteam.UserError, match=f"{path.name}: it is damaged"):
        train(None, out=tmp_path, resume=True)
    path.unlink()
    with pytest.raises(oxteam.UserError, match=f"{path.name} is missing"):
        train(None, out=tmp_path, resume=True)


def test_a_callbacks_change_sends_them_only_if_it_is_to_them(team_of, tmp_path, monkeypatch):
    def change(model, step):
        with torch.no_grad():
            model.scale = 0.5 if step >= 2 else 1.0
            model.head.weight.mul_(0.9) if step == 3 else model.base.weight.neg_() if step in (5, 6) else None

    sizes, send = [], Executor.send

    def spy(executor, message):
        if isinstance(message, protocol.Replace | protocol.ReplicaState):
            sizes.append(len(message.spec if isinstance(message, protocol.Replace) else message.state))
        send(executor, message)

    monkeypatch.setattr(Executor, "send", spy)
    model, reference = seeded(Adapted), seeded(Adapted)
    settings = {"loss": F.cross_entropy, "max_steps": 8, "batch_size": 32, "team": team_of(1), "out": tmp_path}
    oxteam.fit(model, points(32), optimizer=adamw(model), callbacks=[lambda run: change(model, run.step)], **settings)
    optimizer, (x, y) = adamw(reference), points(32).tensors
    for step in range(1, 9):
        optimizer.zero_grad()
        F.cross_entropy(reference(x), y).backward()
        optimizer.step()
        change(reference, step)
    assert_same(model, reference)
    assert [size > FROZEN_BYTES / 2 for size in sizes] == [False, False, True, True]
    assert len(frozen_files(tmp_path)) == 1
