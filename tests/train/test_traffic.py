"""What crosses the network, and the ways to make it less."""

import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import adamw, assert_same, mlp, plain_loop, points, seeded

import oxteam


def broad():
    return seeded(
        lambda: nn.Sequential(nn.Linear(6, 400), nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 3))
    )


def bytes_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def fit(team, model, optimizer=None, **changes):
    settings = {"loss": F.cross_entropy, "epochs": 3, "batch_size": 64, "slice_size": 8, "shuffle": False}
    return oxteam.fit(model, points(256), optimizer=optimizer or adamw(model), team=team, **settings | changes)


@pytest.mark.parametrize("workers, transport", [pytest.param(8, "tls", marks=pytest.mark.slow), (3, "gloo")])
def test_many_workers_and_the_other_transport_end_where_a_plain_loop_does(team_of, workers, transport):
    model, reference = broad(), broad()
    result = fit(team_of(workers), model, transport=transport)
    plain_loop(reference, points(256), adamw(reference), epochs=3, batch_size=64)
    assert_same(model, reference)
    assert len(result.samples) == workers and all(result.samples.values())
    models_a_step = [sent / bytes_of(model) / len(result.losses) for sent in result.bytes_sent.values()]
    assert all(1.7 < sent < 2 for sent in models_a_step) if transport == "tls" else max(models_a_step) < 0.01


@cache
def fit_compressed(team, codec):
    return fit(team, model := broad(), torch.optim.SGD(model.parameters(), 0.1), compress=codec)


@pytest.mark.parametrize("name, ratio", [("bf16", 4), ("int4", 15)])
def test_compression_sends_less_and_learns_as_well(team_of, name, ratio):
    exact, lossy = fit_compressed(team_of(3), None), fit_compressed(team_of(3), name)
    assert sum(exact.bytes_sent.values()) / sum(lossy.bytes_sent.values()) == pytest.approx(ratio, rel=0.1)
    assert lossy.losses == pytest.approx(exact.losses, rel=0.02) and lossy.losses != exact.losses


def test_low_rank_sends_less_and_learns_nearly_as_well(team_of):
    exact, lossy = fit_compressed(team_of(3), None), fit_compressed(team_of(3), "low-rank")
    assert sum(exact.bytes_sent.values()) / sum(lossy.bytes_sent.values()) > 8
    assert lossy.losses == pytest.approx(exact.losses, rel=0.02) and lossy.losses != exact.losses
    assert_same(fit_compressed(team_of(3), "auto").losses, exact.losses)  # on one machine, none pays


def test_local_sgd_ends_at_the_weighted_average_of_separate_loops(team_of, tmp_path):
    """Each batch is a micro-batch of 8 and one of 4, so the log tells which rows a worker had."""
    model, (inputs, targets) = mlp(), points(48).tensors
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    settings = {"loss": F.cross_entropy, "batch_size": 12, "slice_size": 8, "shuffle": False, "team": team_of(2)}
    result = oxteam.fit(
        model, points(48), optimizer=optimizer, scheduler=scheduler, sync_every=4, out=tmp_path, **settings
    )

    log = [json.loads(line)["samples"] for line in (tmp_path / "steps.jsonl").read_text().splitlines()]
    average = dict.fromkeys(model.state_dict(), 0)
    for worker, samples in result.samples.items():
        alone = mlp()
        for step, shares in enumerate(log):
            if rows := [
                12 * step + row for row in {0: [], 4: range(8, 12), 8: range(8), 12: range(12)}[shares[worker]]
            ]:
                F.cross_entropy(alone(inputs[rows]), targets[rows]).backward()
                torch.optim.SGD(alone.parameters(), 0.3 * 0.5**step).step()
                alone.zero_grad()
        average = {name: average[name] + samples / 48 * weight for name, weight in alone.state_dict().items()}
    assert_same(model.state_dict(), average)
    assert all(result.samples.values()) and optimizer.param_groups[0]["lr"] == 0.3 / 16
