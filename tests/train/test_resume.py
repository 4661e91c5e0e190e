"""Stopping in any way, and carrying on as if unbroken."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import started
from torch import nn
from torch.utils.data import TensorDataset
from toys import adamw, assert_same, noisy_mlp, points, seeded

import oxteam
from oxteam import storage
from oxteam.train.checkpoint import state_dict


def train(team, out=None, callbacks=(), **changes):
    model = noisy_mlp()
    optimizer = adamw(model)
    settings = {"epochs": 3, "batch_size": 24, "slice_size": 8, "validation": points(20, seed=1)} | changes
    result = oxteam.fit(
        model,
        points(100),
        loss=F.cross_entropy,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=16),
        callbacks=[oxteam.EarlyStopping(), *callbacks],
        team=team,
        out=out,
        **settings,
    )
    return model, result


def logged(out):
    return [json.loads(line) for line in (out / "steps.jsonl").read_text().splitlines()]


@cache
def unbroken_run(team):
    return train(team)


def assert_resumes_as_if_unbroken(team_of, out):
    expected, unbroken = unbroken_run(team_of(1))
    model, result = train(team_of(3), out, resume=True)
    assert_same(model, expected)
    assert_same(result.losses, unbroken.losses)
    assert_same(result.history, unbroken.history)
    lines = logged(out)
    assert [(line["step"], line["loss"]) for line in lines] == list(enumerate(result.losses, 1))
    assert [line["time"] for line in lines] == sorted(line["time"] for line in lines)
    assert sum((Counter(line["samples"]) for line in lines), Counter()) == +Counter(result.samples)
    assert sum(result.samples.values()) == 300


@pytest.mark.parametrize("steps", [3, 5, 15], ids=["within an epoch", "between epochs", "finished"])
def test_resume_after_max_steps(team_of, tmp_path, steps):
    train(team_of(2), tmp_path, max_steps=steps)
    assert_resumes_as_if_unbroken(team_of, tmp_path)


@pytest.mark.parametrize("step", [7, 10], ids=["within an epoch", "before its validation"])
def test_ctrl_c_saves_the_last_step(team_of, tmp_path, step):
    with pytest.raises(KeyboardInterrupt):
        train(team_of(2), tmp_path, [lambda run: run.step == step and signal.raise_signal(signal.SIGINT)])
    taken = []
    train(team_of(2), tmp_path, [lambda run: taken.append(run.step)], resume=True, max_steps=12)
    assert taken == list(range(step + 1, 13))
    assert_resumes_as_if_unbroken(team_of, tmp_path)


def test_a_folder_that_another_process_has_locked_is_refused(team_of, tmp_path):
    code = "import pathlib, signal; from oxteam.train.checkpoint.run_folder import locked\n"
    code += "with locked(pathlib.Path()): print(flush=True); signal.pause()"
    with started([sys.executable, "-c", code], cwd=tmp_path) as other:
        assert other.stdout.readline(), other.stderr.read()
        with pytest.raises(oxteam.UserError, match="Another process is training"):
            train(team_of(1), tmp_path, resume=True)


@pytest.mark.slow
def test_a_live_run_locks_its_folder_and_after_kill_9_it_leaves_no_process_and_resumes(team_of, tmp_path):
    pause = "lambda run: run.step == 8 and (print(flush=True), signal.pause())"
    code = f"import signal, oxteam, test_resume\ntest_resume.train(oxteam.Team.local(2), {str(tmp_path)!r}, [{pause}])"
    with started([sys.executable, "-c", code], grace=20, env={"PYTHONPATH": os.pathsep.join(sys.path)}) as other:
        assert other.stdout.readline(), other.stderr.read()
        with pytest.raises(oxteam.UserError, match="Another process is training"):
            train(team_of(1), tmp_path, resume=True)
        other.kill()
        assert other.wait() == -signal.SIGKILL
    assert len(logged(tmp_path)) == 8
    with (tmp_path / "steps.jsonl").open("a") as log:
        log.write('{"step": 9, "ep')
    assert_resumes_as_if_unbroken(team_of, tmp_path)


def test_a_fused_optimizer_resumes_on_channels_last_weights(team_of, tmp_path):
    def make():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()).to(memory_format=torch.channels_last)

    dataset = TensorDataset(torch.randn(32, 3, 3, 3, dtype=torch.float64), torch.arange(32) % 4)
    settings = {"loss": F.cross_entropy, "epochs": 3, "batch_size": 16, "slice_size": 8, "team": team_of(2)}
    unbroken, resumed = seeded(make), seeded(make)
    oxteam.fit(unbroken, dataset, **settings)
    oxteam.fit(seeded(make), dataset, out=tmp_path, max_steps=3, **settings)
    oxteam.fit(resumed, dataset, out=tmp_path, resume=True, **settings)
    assert_same(resumed, unbroken)


def test_a_run_is_not_overwritten_nor_resumed_with_other_settings(team_of, tmp_path):
    train(team_of(1), tmp_path, max_steps=2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(oxteam.UserError, match="already holds a run"):
        train(team_of(1), tmp_path)
    with pytest.raises(oxteam.UserError, match="started with batch_size 24, and now has 16"):
        train(team_of(1), tmp_path, resume=True, batch_size=16)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_damaged_checkpoint_gives_way_to_the_one_before(team_of, tmp_path, capsys):
    train(team_of(1), tmp_path, max_steps=7)
    with (tmp_path / "checkpoint.safetensors").open("rb+") as file:
        file.seek(-200, 2)
        file.write(bytes(100))
    assert_resumes_as_if_unbroken(team_of, tmp_path)
    said = capsys.readouterr().err
    assert "checkpoint.safetensors was damaged" in said and "Resuming after step 5" in said


def test_damaged_and_newer_checkpoints_are_refused(team_of, tmp_path):
    checkpoint = tmp_path / "checkpoint.safetensors"
    storage.write_tensors(checkpoint, {"a": torch.ones(99)}, {"version": 99})
    with pytest.raises(oxteam.UserError, match="format version 99"):
        train(team_of(1), tmp_path, resume=True)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    with pytest.raises(oxteam.UserError, match="damaged"):
        train(team_of(1), tmp_path, resume=True)


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_no_changed_byte_of_a_tensor_file_goes_unnoticed(tmp_path, library):
    ones = torch.ones(3) if library == "torch" else torch.ones(3).numpy()
    storage.write_tensors(file := tmp_path / "file", {"a": ones}, {"version": 1, "step": 12}, library)
    whole = file.read_bytes()
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with suppress(oxteam.UserError):  # only a change to the checksum's own name is harmless
            tensors, header = storage.read_tensors(file, 1, library)
            assert (tensors["a"].tolist(), header) == ([1, 1, 1], {"version": 1, "step": 12})


def test_nested_state_survives_without_pickle(tmp_path):
    state = {0: (1.5, None, [True, "é"]), "0": Counter({3: 2}), "best": float("inf"), "a": np.arange(3), "s": {1}}
    tensors = {}
    storage.write_tensors(tmp_path / "f", tensors, {"version": 1, "content": state_dict.flatten(state, tensors)})
    tensors, header = storage.read_tensors(tmp_path / "f", 1)
    assert repr(state_dict.unflatten(header["content"], tensors)) == repr(state)
    with pytest.raises(oxteam.UserError, match="function at /hook"):
        state_dict.flatten({"hook": lambda: 0}, {})
