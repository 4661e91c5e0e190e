"""A card that cannot be used costs only that card."""

import os
import sys

import pytest
import torch
import torch.nn.functional as F
from commands import run
from toys import adamw, assert_same, mlp, plain_loop, points

import oxteam
from oxteam.team.node import supervisor
from oxteam.team.system import resources
from oxteam.team.system.gpus import DeviceTrial
from oxteam.team.system.limits import NodeLimits

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
OLD = "no kernel image is available"
MAP_ON_A_LOCAL_TEAM = "import oxteam\nwith oxteam.Team.local(1) as team: print(team.map(abs, [-3]))"


@pytest.mark.parametrize(
    ("errors", "asked", "offered"),
    [
        ([OLD], None, [("cpu", 8)]),
        ([OLD], "cuda", [("cpu", 8)]),
        ([], "cuda:0", [("cpu", 8)]),
        ([OLD, None], None, [("cuda:1", 2), ("cpu", 6)]),
        ([OLD, None], "cuda", [("cuda:1", 8)]),
        ([None], "cuda", [("cuda", 8)]),
    ],
)
def test_a_machine_offers_the_cards_that_work_and_its_cores(monkeypatch, capsys, errors, asked, offered):
    devices = {"cpu": None} | {f"cuda:{at}": error for at, error in enumerate(errors)}
    monkeypatch.setattr(supervisor, "try_gpus", lambda: DeviceTrial(["GTX 1050 Ti"], devices, "13.0"))
    monkeypatch.setattr(resources, "cores", lambda: 8)
    specs = supervisor._worker_specs("desk", NodeLimits(device=asked))
    assert [(spec.device, spec.threads) for spec in specs] == offered
    assert ("pytorch.org" in capsys.readouterr().err) == (errors != [None])


def test_a_team_starts_while_the_driver_and_its_library_disagree(tmp_path):
    (tmp_path / "pynvml.py").write_text(
        "class NVMLError(Exception): pass\n"
        "def nvmlInit(): raise RuntimeError('Driver/library version mismatch')\n"
        "def __getattr__(name):\n"
        "    if name.startswith('NVMLError'): return NVMLError\n"
        "    raise AttributeError(name)\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = run([sys.executable, "-c", MAP_ON_A_LOCAL_TEAM], env={"PYTHONPATH": path})
    assert done.stdout == "[3]\n", done.stderr


@needs_gpu
def test_a_team_starts_with_its_cards_hidden():
    done = run([sys.executable, "-c", MAP_ON_A_LOCAL_TEAM], env={"CUDA_VISIBLE_DEVICES": "-1"})
    assert done.stdout == "[3]\n", done.stderr


@needs_gpu
def test_a_machine_whose_card_has_no_kernels_trains_on_its_cores(monkeypatch, capsys):
    for name in ("CUDA_FORCE_PTX_JIT", "CUDA_DISABLE_PTX_JIT"):  # the driver then finds no code for the card
        monkeypatch.setenv(name, "1")
    model, reference = mlp(), mlp()
    with oxteam.Team.lead(host="127.0.0.1", port=0, browsers=False) as team:
        assert [worker["device"] for worker in team.status()["workers"]] == ["cpu"]
        oxteam.fit(model, points(64), loss=F.cross_entropy, optimizer=adamw(model), shuffle=False, team=team)
    plain_loop(reference, points(64), adamw(reference), epochs=1, batch_size=64)
    assert_same(model, reference)
    assert "cannot compute on it" in capsys.readouterr().err
