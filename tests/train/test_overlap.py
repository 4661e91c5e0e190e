"""The workers do not wait for the driver's callbacks, nor for a newcomer."""

import os

import pytest
import torch.nn.functional as F
from commands import wait_until
from torch import nn
from torch.utils.data import TensorDataset
from toys import adamw, assert_same, mlp, plain_loop, points, seeded
from workloads import arm, inject_fault

import oxteam
from oxteam.train.driver.replicas.catch_up import CatchUp


class Watched(TensorDataset):
    """Leaves a file for each row that is read, and has no rows from `end`."""

    def __getitem__(self, row):
        (self.folder / str(row)).touch()
        if row >= self.end:
            raise IndexError("not yet")
        return super().__getitem__(row)


def watched(folder, end=48):
    dataset = Watched(*points(48).tensors)
    dataset.folder, dataset.end = folder, end
    return dataset


def assert_as_in_a_plain_loop(team, dataset, callback, rows=48):
    model, reference, settings = mlp(), mlp(), {"loss": F.cross_entropy, "epochs": 1, "batch_size": 16}
    oxteam.fit(model, dataset, optimizer=adamw(model), shuffle=False, callbacks=[callback], team=team, **settings)
    plain_loop(reference, points(rows), adamw(reference), **settings)
    assert_same(model, reference)


def test_the_next_step_is_computed_while_a_callback_runs(team_of, tmp_path):
    def wait_for_step_2(run):
        wait_until((tmp_path / "31").exists)

    assert_as_in_a_plain_loop(team_of(2), watched(tmp_path), wait_for_step_2)


def test_an_error_in_a_step_that_is_called_off_is_none(team_of, tmp_path):
    stopped, mended = watched(tmp_path, end=32), watched(tmp_path, end=32)
    assert_as_in_a_plain_loop(team_of(2), stopped, lambda run: run.step == 2 and run.stop(), rows=32)
    assert_as_in_a_plain_loop(team_of(2), mended, lambda run: run.step == 2 and setattr(mended, "end", 48))
    with pytest.raises(oxteam.UserError, match="not yet"):
        assert_as_in_a_plain_loop(team_of(2), stopped, lambda run: None)


class SlowToLoad(nn.Sequential):
    def forward(self, x):
        inject_fault(self.folder, "compute")
        return super().forward(x)

    def load_state_dict(self, state):
        if self.steps_in_state(state):
            inject_fault(self.folder, "load")
        return super().load_state_dict(state)

    def steps_in_state(self, state):
        return os.getpid() != self.driver and not state["0.bias"].equal(self[0].bias)


def test_steps_go_on_while_a_newcomer_catches_up(team_of, tmp_path, capsys):
    """One worker is killed, and its successor cannot load the state until the others have taken ten more steps."""
    model, reference, held_at = seeded(lambda: SlowToLoad(*mlp())), mlp(), []
    model.folder, model.driver, release = tmp_path, os.getpid(), tmp_path / "release"
    os.mkfifo(release)

    def callback(run):
        if run.step == 2:
            arm(tmp_path, "load", f"Path({str(release)!r}).read_text()")
            arm(tmp_path, "compute", "os.kill(os.getpid(), signal.SIGKILL)")
        elif run.step > 2 and not held_at and not (tmp_path / "load").exists():
            held_at.append(run.step)
        elif held_at and run.step == held_at[0] + 10:
            release.write_text("")
        elif len(held_at) == 1 and "has joined" in capsys.readouterr().err:
            held_at.append(run.step)
            run.end_at(run.step + 4)

    settings = {"loss": F.cross_entropy, "batch_size": 24}
    options = {"max_steps": 10**5, "callbacks": [callback], "team": team_of(3), "progress": False}
    result = oxteam.fit(model, points(24), optimizer=adamw(model), **settings, **options)
    plain_loop(reference, points(24), adamw(reference), epochs=len(result.losses), **settings)
    assert held_at[1] > held_at[0] + 10
    assert_same(model, reference)


def test_the_team_waits_for_a_newcomer_only_at_the_end_or_if_it_cannot_keep_up():
    def waits(commits, gradient_bytes=10**6, **progress):
        silent = type("Silent", (), {"send": print})
        return CatchUp(silent, silent, 0, True, **progress).is_worth_a_wait(commits, gradient_bytes)

    assert not waits(50) and not waits(50, sent_at=10) and waits(50, 10**8, sent_at=10)
    arrived = {"sent_at": 10, "arrived_at": 15}
    assert (
        not waits(20, applied=17, **arrived) and waits(20, applied=19, **arrived) and waits(31, applied=20, **arrived)
    )
