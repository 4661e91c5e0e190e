"""What only an NVIDIA GPU can show. test_ops.py has the operators' share."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from commands import succeed
from torch import nn
from toys import adamw, assert_same, mlp, plain_loop, points, seeded

import oxteam
from oxteam.team.team import handle_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

SETTINGS = {"loss": partial(F.cross_entropy, weight=torch.tensor([1.0, 2.0, 0.5]).double()), "batch_size": 48}


@pytest.fixture(scope="module")
def mixed_team():
    """A GPU and a CPU."""
    with oxteam.Team.local(1, threads=1, device="cuda") as team:
        handle_of(team).cluster.device = "cpu"
        handle_of(team).cluster.grow_to(2)
        yield team


@pytest.mark.parametrize("transport", ["tls", "gloo"])
def test_a_gpu_and_a_cpu_train_the_model_of_a_plain_loop(mixed_team, transport):
    model, reference = mlp(), mlp()
    sliced = {"slice_size": 8, "shuffle": False, "team": mixed_team, "transport": transport}
    result = oxteam.fit(model, points(100), optimizer=adamw(model), epochs=2, **sliced, **SETTINGS)
    plain_loop(reference, points(100), adamw(reference), epochs=2, **SETTINGS)
    assert_same(model, reference)
    assert len(result.samples) == 2 and all(result.samples.values())


def test_a_model_on_the_gpu_with_batch_norm_stays_there_and_resumes(mixed_team, team_of, tmp_path):
    def train(device, team, **more):
        layers = seeded(lambda: nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3)))
        model, common = layers.to(device), {"epochs": 3, "slice_size": 8, "validation": points(20)}
        oxteam.fit(model, points(100), optimizer=adamw(model), team=team, **common, **SETTINGS, **more)
        return model

    train("cuda", mixed_team, out=tmp_path, max_steps=4)
    resumed = train("cuda", mixed_team, out=tmp_path, resume=True)
    assert all(parameter.is_cuda for parameter in resumed.parameters())
    assert_same(resumed.cpu(), train("cpu", team_of(1)))


def test_photographs_train_on_the_gpu_and_predict_alike_on_either(photos, tmp_path):
    tiny = ["--model", "test_resnet", "--no-pretrained", "--image-size", 32, "--batch-size", 16, "--mask", "exg"]
    assert "cuda:0" in succeed("train", photos, *tiny, "--epochs", 12, "--out", tmp_path).stderr
    on_gpu, on_cpu = (
        json.loads(succeed("evaluate", tmp_path, photos, "--json", *d).stdout) for d in ([], ["--device", "cpu"])
    )
    assert on_gpu["accuracy"] == on_cpu["accuracy"] > 0.9
    assert on_gpu["log_loss"] == pytest.approx(on_cpu["log_loss"], abs=1e-2)
