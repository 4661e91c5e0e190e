"""What only an NVIDIA GPU can show. test_ops.py has the operators' share."""

import json
import os
from contextlib import suppress
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from commands import succeed
from torch import nn
from torch.utils.data import TensorDataset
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


@pytest.fixture(scope="module")
def gpu():
    with oxteam.Team.local(1, device="cuda") as team:
        yield team


@pytest.mark.parametrize(
    ("name", "dtype", "bound"), [(32, None, 1e-3), ("auto", torch.bfloat16, 0.1), ("fp16", torch.float16, 0.03)]
)
def test_fused_slices_move_the_weights_as_a_loop_over_them_does(gpu, monkeypatch, tmp_path, name, dtype, bound):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(128, 3, 64, 64, generator=generator), torch.arange(128) % 3)

    def network():
        made = seeded(lambda: timm.create_model("test_resnet", num_classes=3)).float()
        return made.to(memory_format=torch.channels_last)

    model, reference = network(), network().cuda()
    model.register_forward_pre_hook(lambda _, inputs: (tmp_path / str(len(inputs[0]))).touch())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = {"batch_size": 128, "epochs": 4, "shuffle": False, "team": gpu, "precision": name}
    result = oxteam.fit(model, data, loss=F.cross_entropy, optimizer=optimizer, **settings)

    optimizer, scaler = torch.optim.SGD(reference.parameters(), lr=0.1), torch.amp.GradScaler(enabled=name == "fp16")
    for _ in range(4):
        optimizer.zero_grad()
        for inputs, targets in zip(*(tensor.cuda().split(32) for tensor in data.tensors), strict=True):
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = F.cross_entropy(reference(inputs), targets)
            scaler.scale(loss / 4).backward()
        scaler.step(optimizer)
        scaler.update()

    assert (tmp_path / "128").exists() and result.precision == {"auto": "bf16"}.get(name, str(name))
    for of in (nn.Module.parameters, nn.Module.buffers):
        actual, expected, start = (
            torch.cat([each.detach().cpu().flatten() for each in of(m) if each.is_floating_point()])
            for m in (model, reference, network())
        )
        assert (actual - expected).norm() < bound * (expected - start).norm()


class OnItsOwnHost(nn.Module):
    """NCCL refuses two workers on one card, unless they seem to be two machines. One may die in the midst of a step."""

    def __init__(self, victim):
        super().__init__()
        self.layers, self.victim, self.passes = mlp(), victim, 0

    def forward(self, x):
        self.passes += 1
        if self.victim and self.passes > 8 and not self.victim.exists():
            with suppress(FileExistsError):
                self.victim.touch(exist_ok=False)
                os._exit(1)
        return self.layers(x)

    def __setstate__(self, state):
        super().__setstate__(state)
        os.environ["NCCL_HOSTID"] = str(os.getpid())


@pytest.mark.parametrize(("transport", "loses_one"), [("tls", False), ("nccl", False), ("nccl", True)])
def test_three_workers_on_gpus_train_the_model_of_a_plain_loop(tmp_path, capsys, transport, loses_one):
    model, reference = OnItsOwnHost(tmp_path / "died" if loses_one else None), mlp()
    with oxteam.Team.local(3, threads=1, device="cuda") as team:
        sliced = {"slice_size": 8, "shuffle": False, "team": team, "transport": transport}
        oxteam.fit(model, points(96), optimizer=adamw(model), epochs=10, **sliced, **SETTINGS)
    plain_loop(reference, points(96), adamw(reference), epochs=10, **SETTINGS)
    assert_same(model.layers, reference)
    assert ("The others take over" in capsys.readouterr().err) == loses_one
