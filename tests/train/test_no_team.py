"""With no team, a small model trains in the caller's own process, and that changes nothing else."""

import os
import random
import time

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import adamw, assert_same, mlp, noisy_mlp, plain_loop, points

import oxteam
from oxteam.ops import threads
from oxteam.train.planner.local_sizing import RunSize, needs_no_workers


def fit(model, dataset, **changes):
    return oxteam.fit(model, dataset, **{"loss": F.cross_entropy, "progress": False} | changes)


def process_id(output, target):
    return output.sum() * 0 + os.getpid()


def test_a_small_model_starts_no_process_and_is_the_plain_loops():
    model, expected, children = mlp(), mlp(), set(psutil.Process().children())
    started = []
    watch = [lambda run: started.extend(set(psutil.Process().children()) - children)]
    result = fit(model, points(100), optimizer=adamw(model), epochs=2, shuffle=False, callbacks=watch)
    losses = plain_loop(expected, points(100), adamw(expected), epochs=2, batch_size=64)
    assert not started and result.losses == pytest.approx(losses)
    assert_same(model, expected)


def test_the_model_is_the_one_that_a_team_gives(team_of):
    models, results = (noisy_mlp(), noisy_mlp()), []
    for model, team in zip(models, (None, team_of(2)), strict=True):
        results.append(fit(model, points(150), optimizer=adamw(model), epochs=2, validation=points(40), team=team))
    assert_same(*models)
    assert results[0].history[-1] == pytest.approx(results[1].history[-1])


@pytest.mark.parametrize(
    ("width", "options", "sizes"),
    [
        (8, {"batch_size": 64}, {64}),
        (8, {"batch_size": 600}, {200}),
        (8, {"batch_size": 64, "slice_size": 32}, {32}),
        (20_000, {"batch_size": 64}, {32}),
    ],
)
def test_a_small_model_takes_large_slices_unless_they_need_much_memory(tmp_path, width, options, sizes):
    def loss(output, target):
        with (tmp_path / "sizes").open("a") as file:
            print(len(target), file=file)
        return F.cross_entropy(output, target)

    def forget_the_trials(run):
        if run.step == 1:
            (tmp_path / "sizes").unlink()

    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(1200, 4), torch.randint(3, (1200,)))
    model = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))
    fit(model, data, loss=loss, max_steps=2, callbacks=[forget_the_trials], **options)
    assert set(map(int, (tmp_path / "sizes").read_text().split())) == sizes


def test_the_callers_generators_modes_and_hooks_are_left_alone():
    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    def draw(run=None):
        drawn.append((random.random(), np.random.rand(), torch.rand(1).item()))

    model, drawn, threads = noisy_mlp(), [], torch.get_num_threads()
    seed(), draw(), draw(), draw(), seed()
    with torch.no_grad():
        fit(model, points(128), callbacks=[draw])
    draw()
    assert drawn[:3] == drawn[3:] and torch.get_num_threads() == threads
    assert not model[1]._forward_hooks and not any(each._post_accumulate_grad_hooks for each in model.parameters())


def test_a_fault_in_a_later_step_is_a_user_error():
    def loss(output, target):
        return F.cross_entropy(output, target) if len(target) > 1 else 1 / 0

    with pytest.raises(oxteam.UserError, match="ZeroDivisionError"):
        fit(mlp(), points(65), loss=loss)


@pytest.mark.slow
def test_a_long_slow_run_gets_a_worker():
    def slow(output, target):
        time.sleep(0.02)
        return process_id(output, target)

    assert fit(mlp(), points(32), loss=process_id).losses == [os.getpid()]
    result = fit(mlp(), points(32), loss=slow, epochs=1000, callbacks=[lambda run: run.stop()])
    assert result.losses[0] != os.getpid()


def test_short_steps_and_short_runs_need_no_workers():
    assert needs_no_workers(0.001, RunSize(64, 32, 10**6, 0)) and needs_no_workers(0.1, RunSize(64, 32, 10, 0))
    assert not needs_no_workers(0.1, RunSize(64, 32, 100, 0))


class ReportsItsKernel(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return y.mean() * 0 + (type(y.grad_fn).__name__ == "_ConvolutionBackward")


@pytest.mark.skipif(not threads.are_available(), reason="the kernels need torch 2.10")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("switch", [0, 1])
def test_the_drivers_switch_decides_whether_the_cpu_kernels_run(team_of, monkeypatch, workers, switch):
    monkeypatch.setenv("OXTEAM_CPU_KERNELS", str(switch))
    data, team = [(torch.ones(32, 16, 16), 0)] * 16, team_of(workers) if workers else None
    assert fit(ReportsItsKernel(32, 32, 1), data, loss=lambda output, _: output, team=team).losses == [switch]
