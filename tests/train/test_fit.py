"""What users bring to `fit`."""

import importlib.util
import os
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from commands import run
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils.data import Dataset, TensorDataset, WeightedRandomSampler
from toys import adamw, assert_same, mlp, noisy_mlp, plain_loop, points, seeded

import oxteam

SETTINGS = {"epochs": 2, "batch_size": 32}


@pytest.fixture
def fit(team_of):
    def fit(model, dataset, **changes):
        settings = SETTINGS | {"slice_size": 8, "shuffle": False, "team": team_of(2)}
        return oxteam.fit(
            model, dataset, **settings | ({} if "step" in changes else {"loss": F.cross_entropy}) | changes
        )

    return fit


class Logged(Dataset):
    """Notes which process read which row."""

    def __init__(self, rows, log):
        self.plain, self.log = points(rows), log

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, row):
        with self.log.open("a") as file:
            file.write(f"{os.getpid()} {row}\n")
        return self.plain[row]

    def reads(self):
        return [tuple(map(int, line.split())) for line in self.log.read_text().splitlines()]


def test_a_scheduler_and_clipping_act_as_in_a_plain_loop(fit):
    def parts():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=9)

    (model, optimizer, scheduler), (reference, its_optimizer, its_scheduler) = parts(), parts()
    fit(model, points(100), optimizer=optimizer, scheduler=scheduler, clip_grad_norm=0.2)
    plain_loop(reference, points(100), its_optimizer, scheduler=its_scheduler, clip_grad_norm=0.2, **SETTINGS)
    assert_same(model, reference)
    assert optimizer.param_groups[0]["lr"] == its_optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    "make, rate",
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), 0.01 / 8),
        (lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0), 0.01 / 4),
    ],
)
def test_a_scheduler_can_step_once_an_epoch(fit, make, rate):
    model = mlp()
    optimizer = adamw(model)
    fit(model, points(100), optimizer=optimizer, scheduler=make(optimizer), schedule_every="epoch", epochs=3)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, left, right):
        return self.layer(left - 2 * right)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, y: {"right": x[3:], "left": x[:3], "label": y},
        lambda x, y: ({"right": x[3:], "left": x[:3]}, y),
        lambda x, y: (x[:3], x[3:], y),
    ],
    ids=["dict", "dict of inputs", "tuple"],
)
def test_batches_of_several_inputs(fit, shape):
    def step(model, batch):
        return F.cross_entropy(model(batch[0][:, :3], batch[0][:, 3:]), batch[1])

    model, reference = seeded(TwoInputs), seeded(TwoInputs)
    fit(model, [shape(x, y) for x, y in points(70)], optimizer=adamw(model))
    plain_loop(reference, points(70), adamw(reference), step=step, **SETTINGS)
    assert_same(model, reference)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_function_on_padded_sequences(fit, sparse):
    def collate(rows):
        return {"tokens": pad_sequence(rows, batch_first=True)}

    def step(model, batch):
        return F.cross_entropy(model(batch["tokens"][:, :-1]).mT, batch["tokens"][:, 1:], ignore_index=0)

    sentences = [(torch.arange(2 + row % 7) * row) % 9 + 1 for row in range(70)]
    model, reference = (seeded(lambda: nn.Embedding(10, 10, sparse=sparse)) for _ in range(2))
    optimizer = torch.optim.SparseAdam if sparse else torch.optim.Adam
    fit(model, sentences, step=step, collate_fn=collate, optimizer=optimizer(list(model.parameters())))
    plain_loop(reference, sentences, optimizer(list(reference.parameters())), step=step, collate_fn=collate, **SETTINGS)
    assert_same(model, reference)


def test_a_loss_may_state_its_own_weight(fit):
    def masked(output, target):
        mask = target > 0
        return (F.cross_entropy(output, target, reduction="none") * mask).sum() / mask.sum(), mask.sum()

    inputs, targets = points(70).tensors
    targets[:8] = 0  # a micro-batch whose own mean is 0/0
    model, reference = mlp(), mlp()
    fit(model, TensorDataset(inputs, targets), loss=masked, optimizer=adamw(model))
    plain_loop(reference, TensorDataset(inputs, targets), adamw(reference), loss=lambda *a: masked(*a)[0], **SETTINGS)
    assert_same(model, reference)


def test_a_loss_that_cannot_be_split_exactly_is_pointed_out(fit, capsys):
    weights = torch.tensor([0.3, 1, 2.1], dtype=torch.float64)
    fit(mlp(), points(70), loss=lambda o, t: F.cross_entropy(o, t, weights) + F.mse_loss(o, o.detach() / 2))
    assert capsys.readouterr().err.count("different denominators") == 1


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, output, target):
        return F.cross_entropy(output / self.temperature, target)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.stride = 0.01  # an attribute, which torch's pickling drops

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.stride * parameter.grad.tanh()


def test_own_optimizer_and_a_loss_with_a_parameter(fit):
    model, loss, reference, its_loss = mlp(), Tempered(), mlp(), Tempered()
    fit(model, points(70), loss=loss, optimizer=SignDescent([*model.parameters(), loss.temperature]))
    its_optimizer = SignDescent([*reference.parameters(), its_loss.temperature])
    plain_loop(reference, points(70), its_optimizer, loss=its_loss, **SETTINGS)
    assert_same(model, reference)
    assert_same(loss, its_loss)
    assert loss.temperature != 1


def test_validation_is_spread_and_scores_each_row_once(fit, team_of, tmp_path):
    model, validation = noisy_mlp(), Logged(75, tmp_path / "reads")
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 1, 5], dtype=torch.float64))
    metrics = {"accuracy": lambda o, t: (o.argmax(1) == t).double().mean(), "targets": lambda o, t: t}
    result = fit(model, points(64), loss=loss, epochs=1, validation=validation, metrics=metrics, team=team_of(3))

    processes, rows = zip(*validation.reads()[8:], strict=True)  # the metrics are first tried on one slice
    assert sorted(rows) == list(range(75))
    assert len(set(processes)) == 3 and os.getpid() not in processes
    assert sorted(Counter(processes).values()) == sorted(result.validated.values())
    inputs, targets = validation.plain.tensors
    output = model.eval()(inputs)
    assert_same(result.history[0]["val_loss"], loss(output, targets).item())
    assert result.history[0]["val_accuracy"] == metrics["accuracy"](output, targets)
    assert result.history[0]["val_targets"] == targets.tolist()


def test_the_counts_of_samples_are_what_separate_processes_really_read(fit, team_of, tmp_path):
    dataset = Logged(96, tmp_path / "reads")
    result = fit(mlp(), dataset, shuffle=True, team=team_of(3))
    # Six rows are read to see whether a slice fits, and eight are read twice to check the job.
    processes, rows = zip(*dataset.reads()[22:], strict=True)
    assert Counter(rows) == dict.fromkeys(range(96), 2)
    assert sorted(Counter(processes).values()) == sorted(result.samples.values())
    assert len(set(processes)) == 3


def test_a_sampler_is_seeded_by_the_run(fit, team_of):
    def train(workers):
        model = mlp()
        sampler = WeightedRandomSampler([0.0] * 50 + [1.0] * 20, 48)
        inputs, targets = points(70).tensors
        inputs[:50] = torch.nan
        assert (
            sum(fit(model, TensorDataset(inputs, targets), sampler=sampler, team=team_of(workers)).samples.values())
            == 96
        )
        return model

    assert_same(train(1), train(2))


def test_callbacks_see_the_run_change_its_rate_and_stop_it(fit):
    seen = []

    def watch(run):
        seen.append((run.step, run.epoch, run.model[0].weight.clone()))
        run.optimizer.param_groups[0]["lr"] = 0.0 if run.step >= 4 else 0.01
        if run.step == 5:
            run.stop()

    model = mlp()
    result = fit(model, points(96), optimizer=adamw(model), epochs=9, callbacks=[watch])
    steps, epochs, weights = zip(*seen, strict=True)
    assert (steps, epochs) == ((1, 2, 3, 4, 5), (1, 1, 1, 2, 2))
    assert not weights[2].equal(weights[3]) and weights[3].equal(weights[4])
    assert result.stopped_early


def test_early_stopping_ends_with_the_best_epoch(fit):
    scores = iter([0.1, 0.5, 0.4, 0.3, 0.9])
    model, after_two, stopping = mlp(), mlp(), oxteam.EarlyStopping("val_score", patience=2)
    metrics = {"score": lambda *_: next(scores)}
    result = fit(model, points(64), epochs=9, validation=points(8), metrics=metrics, callbacks=[stopping])
    fit(after_two, points(64), epochs=2)
    assert (len(result.history), stopping.best_epoch) == (4, 2)
    assert_same(model, after_two)


def test_more_workers_than_micro_batches_is_pointed_out(fit, team_of, capsys):
    fit(mlp(), points(64), batch_size=16, team=team_of(3))
    assert "3 workers outnumber the 2 slices of a batch" in (said := capsys.readouterr().err)
    assert "batch size of 24" in said


def test_a_module_that_was_loaded_by_its_path_reaches_the_workers(fit, tmp_path, monkeypatch):
    (tmp_path / "by_path.py").write_text("def loss(output, target):\n    return output.mean() * 0 + 7\n")
    spec = importlib.util.spec_from_file_location("by_path", tmp_path / "by_path.py")
    monkeypatch.setitem(sys.modules, "by_path", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert fit(mlp(), points(32), loss=module.loss).losses == [7, 7]


def test_without_a_team_it_runs_here_and_leaves_the_generators_alone():
    model, reference, dataset = mlp(), mlp(), points(70)
    plain_loop(reference, dataset, adamw(reference), **SETTINGS)
    before = torch.get_rng_state()
    oxteam.fit(model, dataset, loss=F.cross_entropy, optimizer=adamw(model), shuffle=False, **SETTINGS)
    assert_same(model, reference)
    assert torch.get_rng_state().equal(before)


@pytest.mark.slow
@pytest.mark.parametrize("shell", [[], ["-m", "IPython", "--no-banner", "--HistoryManager.enabled=False"]])
def test_the_example_runs_as_a_script_and_in_ipython(shell, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "own_model.py"
    done = run([sys.executable, *shell, example], cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 0.9
