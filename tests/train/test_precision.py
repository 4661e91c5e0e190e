"""Mixed precision, against a plain loop with autocast and a GradScaler."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset
from toys import mlp, points

import oxteam
from oxteam.train.core import precision

DATA = TensorDataset(points(64).tensors[0].float(), points(64).tensors[1])
BOTH, FP16, NEITHER = {"bf16", "fp16"}, {"fp16"}, set()


def steep(output, target):
    """Its gradient overflows fp16 until the scale has been halved a few times."""
    return 30 * F.cross_entropy(output, target)


def train(team, **options):
    model = mlp().float()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    settings = {"batch_size": 16, "slice_size": 8, "epochs": 3, "shuffle": False, "clip_grad_norm": 1.0} | options
    return model, oxteam.fit(model, DATA, loss=steep, optimizer=optimizer, team=team, progress=False, **settings)


def plain_loop(dtype):
    model, scaler, skipped = mlp().float(), torch.amp.GradScaler("cpu", enabled=dtype == torch.float16), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for start in [*range(0, 64, 16)] * 3:
        optimizer.zero_grad()
        for inputs, targets in (DATA[start : start + 8], DATA[start + 8 : start + 16]):
            with torch.autocast("cpu", dtype):
                loss = steep(model(inputs), targets)
            scaler.scale(loss / 2).backward()
        scaler.unscale_(optimizer)
        skipped += not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()
        scaler.step(optimizer)
        scaler.update()
    assert (0 < skipped < 8) == (dtype == torch.float16)
    return model


def assert_close(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_ends_where_a_loop_with_autocast_does(team_of, name, dtype, workers):
    scored = {"validation": DATA, "metrics": {"width": lambda output, _: output.numpy().itemsize}}
    model, result = train(team_of(workers), precision=name, **scored)
    assert_close(model, plain_loop(dtype))
    assert (result.precision, result.history[-1]["val_width"]) == (name, 4)


def test_a_resumed_run_keeps_its_precision_and_its_loss_scale(team_of, tmp_path):
    train(team_of(1), precision="fp16", out=tmp_path, max_steps=3)
    with pytest.raises(oxteam.UserError, match="started with precision fp16, and now has 32"):
        train(team_of(1), out=tmp_path, resume=True)
    model, result = train(team_of(2), precision="auto", out=tmp_path, resume=True)
    assert result.precision == "fp16"
    assert_close(model, plain_loop(torch.float16))


def test_auto_is_settled_by_the_workers_hardware(team_of):
    expected = "bf16" if "bf16" in precision.native(torch.device("cpu")) else "32"
    model, result = train(team_of(2), precision="auto")
    assert result.precision == expected
    assert_close(model, train(team_of(1), precision=expected)[0])


@pytest.mark.parametrize(
    ("devices", "allow_fp16", "expected"),
    [
        ([("cpu", {"bf16"}), ("cpu", {"bf16"})], True, "bf16"),
        ([("cpu", {"bf16"}), ("cpu", NEITHER)], True, "32"),
        ([("cuda:0", BOTH), ("cpu", NEITHER)], True, "bf16"),
        ([("cuda:0", BOTH), ("cuda:0", FP16)], True, "fp16"),
        ([("cuda:0", BOTH), ("cuda:0", FP16)], False, "32"),
        ([("cuda:0", BOTH), ("mps", NEITHER)], True, "32"),
    ],
)
def test_what_auto_means(devices, allow_fp16, expected):
    assert precision.choose(devices, allow_fp16) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": 16}, "'bf16' or 'fp16', not 16"), ({"precision": "fp16", "compress": "int4"}, "Use bf16")],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(oxteam.UserError, match=message):
        train(None, **options)
