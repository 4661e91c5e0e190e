"""Each ordinary kind of training code gives what its plain loop does, on one worker and on three."""

import os
import signal
from functools import partial

import pytest
import timm.optim
import timm.scheduler
import torch
import torch.nn.functional as F
from job_parts import (
    FOLLOWING,
    Adapter,
    Averaging,
    ByEpoch,
    Centred,
    Sharing,
    Stateful,
    WithTeacher,
    assigning,
    partly_known,
    tokens,
    with_layer,
)
from plain_fit import Job, assert_as_in_a_plain_loop, made, warnings_in
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset
from toys import adamw, assert_same, mlp, plain_loop, points

import oxteam

pytestmark = pytest.mark.usefixtures("one_thread")

VALIDATION = points(40, seed=1)


def merging_adapter():
    model = with_layer(Adapter())
    return Job(model, after_epoch=lambda _: model.eval().train(), options={"validation": VALIDATION})


def hooked():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[2].bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.sign_() is None or None)
    return Job(model)


def with_buffer(start, update, **options):
    return lambda: Job(with_layer(Stateful(None if start is None else start.clone(), update, **options)))


def loss_with_a_buffer():
    return Job(loss=(loss := Centred()), also=(loss,))


def module_in_a_closure():
    loss = Centred()
    return Job(step=lambda model, batch: loss(model(batch[0]), batch[1]), also=(loss,))


def wrapped(wrap):
    model = mlp()
    inner = adamw(model)
    optimizer = wrap(inner)
    scheduler = lr_scheduler.ExponentialLR(inner, 0.9)
    return Job(model, optimizer=optimizer, scheduler=scheduler, plain_schedule=each("step", lambda _: scheduler.step()))


def each(wanted, call):
    return lambda event, count: event == wanted and call(count)


def timms(by_epoch):
    job = Job(options={"schedule_every": "epoch" if by_epoch else "step"})
    job.scheduler = timm.scheduler.CosineLRScheduler(job.optimizer, 9, warmup_t=1, t_in_epochs=by_epoch)
    job.plain_schedule = each("epoch", job.scheduler.step) if by_epoch else each("step", job.scheduler.step_update)
    return job


def plateau():
    def score(output, target):
        return -output.square().mean().item()

    metrics = {"score": score, "other": lambda output, target: -score(output, target)}
    job = Job(options={"validation": VALIDATION, "metrics": metrics, "monitor": "val_score"})
    job.scheduler = lr_scheduler.ReduceLROnPlateau(job.optimizer, "max", patience=0)
    job.plain_schedule = each("epoch", lambda _: job.scheduler.step(score(job.model(VALIDATION.tensors[0]), None)))
    return job


def sparse():
    model = nn.Embedding(41, 3, sparse=True).double()
    return Job(model, tokens(), F.multi_margin_loss, optimizer=torch.optim.SparseAdam(list(model.parameters()), 0.3))


def masked(loss):
    return lambda: Job(dataset=partly_known(), loss=lambda output, y: loss(output[~y.isnan()], y[~y.isnan()]))


def by_hand(count):
    def loss(output, y):
        return (output - y.nan_to_num()).where(~y.isnan(), 0).square().sum() / count((~y.isnan()).sum())

    return lambda: Job(dataset=partly_known(), loss=loss)


def penalised():
    def step(model, batch):
        known = ~batch[1].isnan()
        return model[0].weight.abs().mean() / 10 + F.mse_loss(model(batch[0])[known], batch[1][known])

    return Job(dataset=partly_known(), step=step)


def new_epoch():
    return Job(dataset=(dataset := ByEpoch()), after_epoch=dataset.set_epoch)


def new_rows():
    dataset = points(100)
    return Job(dataset=dataset, after_step=lambda _: dataset.tensors[0].mul_(0.9))


def unfreezing():
    model = mlp()
    model[0].requires_grad_(False)
    return Job(model, after_step=lambda step: step in (2, 7) and model[step % 5 % 2].requires_grad_(True))


def new_group():
    model = mlp()
    optimizer = torch.optim.Adam(model[2].parameters(), 0.01)

    def add(epoch):
        epoch == 1 and optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})

    return Job(model, optimizer=optimizer, after_epoch=add)


def clipped_weights():
    model = mlp()
    return Job(model, after_step=lambda _: model[0].weight.data.clamp_(-0.2, 0.2))


def reset_optimizer():
    job = Job()
    job.after_epoch = lambda _: job.optimizer.state.clear()
    return job


def new_buffer():
    model = with_layer(Stateful(torch.zeros(2), lambda layer, x: None, persistent=False))
    return Job(model, after_step=lambda step: step == 4 and setattr(model[1], "kept", torch.ones(3).double()))


def annealed():
    weights = {"smoothing": 0.0}

    def loss(output, target):
        return F.cross_entropy(output, target, label_smoothing=weights["smoothing"])

    return Job(loss=loss, after_epoch=lambda epoch: weights.update(smoothing=epoch / 10))


def averaged_by_a_callback():
    model, average = mlp(), mlp()
    follow = partial(torch._foreach_lerp_, [each.data for each in average.parameters()], list(model.parameters()), 0.1)
    return Job(model, after_step=torch.no_grad()(lambda _: follow()), also=(average,))


ZEROS = torch.zeros(6)
KINDS = {
    "an adapter that merges on eval": merging_adapter,
    "hooks on parameters": hooked,
    "weight_norm": lambda: Job(with_layer(parametrizations.weight_norm(nn.Linear(6, 6)))),
    "spectral_norm": lambda: Job(with_layer(parametrizations.spectral_norm(nn.Linear(6, 6)))),
    "a loss with a buffer": loss_with_a_buffer,
    "a module in a closure": module_in_a_closure,
    "a count of steps": with_buffer(torch.tensor(0), lambda layer, x: layer.kept.add_(1), persistent=False),
    "a count of samples": with_buffer(torch.tensor(0), lambda layer, x: layer.kept.add_(len(x))),
    "a running mean": with_buffer(ZEROS, lambda layer, x: layer.kept.lerp_(x.mean(0), 0.1)),
    "a buffer that starts as None": with_buffer(None, assigning(lambda old, x: x.new_ones(2) + (old is not None))),
    "a buffer that grows": with_buffer(torch.zeros(0), assigning(lambda old, x: torch.cat([old, x[:, 0] / 100]))),
    "timm's Lookahead": partial(wrapped, partial(timm.optim.Lookahead, k=2)),
    "a wrapper of no known class": partial(wrapped, Averaging),
    "a wrapper that shares its groups": partial(wrapped, Sharing),
    "timm's scheduler by epoch": partial(timms, True),
    "timm's scheduler by step": partial(timms, False),
    "a plateau of a metric": plateau,
    "SparseAdam with zero rows": sparse,
    "a masked torch loss": masked(F.mse_loss),
    "a masked mean": masked(lambda output, y: (output - y).abs().mean()),
    "a branch for no target": masked(lambda output, y: F.l1_loss(output, y) if len(y) else output.sum()),
    "a division by the count": by_hand(lambda count: count),
    "a division by at least 1": by_hand(lambda count: max(count.item(), 1)),
    "a penalty on the weights": penalised,
    "a sum": masked(lambda output, y: F.mse_loss(output, y, reduction="sum") / 100),
    "a sum over the samples' number": lambda: Job(loss=lambda o, t: F.cross_entropy(o, t, reduction="sum") / len(t)),
    "set_epoch": new_epoch,
    "data changed after each step": new_rows,
    "unfreezing": unfreezing,
    "a new group": new_group,
    "an optimizer that is reset": reset_optimizer,
    "weights clipped after each step": clipped_weights,
    "a buffer replaced by a callback": new_buffer,
    "an annealed loss": annealed,
    "weights read by a callback": averaged_by_a_callback,
}
# These are exact too, but that cannot be known beforehand.
WRITING = {
    "max_norm": lambda: Job(nn.Sequential(nn.Embedding(41, 4, max_norm=1), nn.Linear(4, 3)).double(), tokens()),
    **{
        name: lambda follow=follow: Job(with_layer(WithTeacher(follow, 0, 400), 400))
        for name, follow in FOLLOWING.items()
    },
}
WORKERS = pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 3])


@WORKERS
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_plain_loops_model(team_of, capsys, kind, workers):
    assert_as_in_a_plain_loop(KINDS[kind], team_of(workers))
    assert warnings_in(capsys) == []


@WORKERS
@pytest.mark.parametrize("kind", WRITING)
def test_writes_to_parameters_are_merged_and_pointed_out(team_of, capsys, kind, workers):
    assert_as_in_a_plain_loop(WRITING[kind], team_of(workers))
    (warning,) = warnings_in(capsys)
    assert "writes to the parameter" in warning and ("0.weight" in warning or "1.teacher.weight" in warning)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"transport": "gloo"}, {"loaders": 1}], ids=str)
@pytest.mark.parametrize("kind", ["unfreezing", "set_epoch"])
def test_a_callbacks_changes_with_other_transports_and_loaders(team_of, kind, options):
    assert_as_in_a_plain_loop(KINDS[kind], team_of(2), **options)


@pytest.mark.slow
def test_on_a_team_of_machines(capsys):
    with oxteam.Team.lead(host="127.0.0.1", port=0, threads=1, device="cpu", browsers=False) as team:
        for kind in ("set_epoch", "unfreezing", "a loss with a buffer", "a sum", "weights clipped after each step"):
            assert_as_in_a_plain_loop(KINDS[kind], team)
    assert warnings_in(capsys) == []


@pytest.mark.slow
def test_a_worker_that_rejoins_gets_the_wrappers_state_and_the_callbacks_changes(team_of, tmp_path):
    def make():
        model, dataset, centred = with_layer(Stateful(ZEROS.clone(), grow, persistent=False)), ByEpoch(), Centred()

        def loss(output, target):
            (tmp_path / str(os.getpid())).touch()
            return centred(output, target)

        return Job(
            model, dataset, loss, optimizer=Averaging(adamw(model)), after_epoch=dataset.set_epoch, also=(centred,)
        )

    def grow(layer, x):
        layer.kept = torch.cat([layer.kept, x[:, 0] / 1000])

    class Disturb(oxteam.Callback):
        def on_epoch(self, run):
            job.dataset.set_epoch(run.epoch)
            if run.epoch == 1:
                os.kill(int(next(tmp_path.iterdir()).name), signal.SIGKILL)
            elif len(list(tmp_path.iterdir())) > 2:
                run.stop()

    job, alone = made(make), made(make)
    result = job.fit(team_of(2), epochs=5000, callbacks=[Disturb()])
    alone.fit(None, epochs=len(result.history))
    assert result.stopped_early
    assert_same(job.state(), alone.state())


RESUMED = [kind for kind in KINDS if any(word in kind for word in ("buffer", "count of", "wrapper", "timm", "adapter"))]


@pytest.mark.parametrize("kind", [*RESUMED, "unfreezing", "a module in a closure", "SparseAdam with zero rows"])
def test_it_is_the_same_after_resuming(kind, tmp_path):
    made(KINDS[kind]).fit(None, out=tmp_path, max_steps=5)
    assert_as_in_a_plain_loop(KINDS[kind], None, out=tmp_path, resume=True)


class KeepsItsNormFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def test_train_is_called_and_layers_left_in_evaluation_stay_so(team_of):
    def make():
        layers = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout().eval(), nn.Linear(6, 3)
        return KeepsItsNormFrozen(*layers).double()

    model, reference = made(make), made(make).train()
    reference[2].eval()
    plain_loop(reference, points(100), adamw(reference), epochs=3, batch_size=48)
    Job(model, optimizer=adamw(model)).fit(team_of(3), validation=VALIDATION)
    assert_same(model, reference)
    assert [layer.training for layer in model] == [True, False, False, True]


def test_a_model_given_in_evaluation_mode_is_given_back_so():
    job, plain = made(merging_adapter), made(merging_adapter)
    job.model.eval()
    job.fit(None)
    plain.run_plainly()
    assert job.model[1].merged
    assert_same(job.model, plain.model.eval())


@pytest.mark.filterwarnings("ignore")
@WORKERS
def test_quantisation_aware_training(team_of, capsys, workers):
    def make():
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 3), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    inputs, targets = points(100).tensors
    dataset = TensorDataset(inputs.float(), targets)  # the observers take no float64
    job, _ = assert_as_in_a_plain_loop(lambda: Job(make(), dataset), team_of(workers), slice_size=48)
    assert job.model[1].weight_fake_quant.scale.shape == (3,) and warnings_in(capsys) == []
    Job(make(), dataset).fit(team_of(workers))
    assert "changes to the buffers 0.activation_post_process" in warnings_in(capsys)[0]


def test_a_pruned_layers_weight_is_the_trained_one():
    model = mlp()
    prune.l1_unstructured(model[0], "weight", 0.5)
    Job(model).fit(None)
    assert model[0].weight.equal(model[0].weight_orig * model[0].weight_mask)


def test_noise_in_a_hook_is_the_same_on_every_worker(team_of, capsys):
    def trained(workers):
        model = mlp()
        model[0].weight.register_hook(lambda gradient: gradient + torch.randn_like(gradient) / 100)
        oxteam.fit(model, points(100), loss=F.cross_entropy, epochs=2, slice_size=16, team=team_of(workers))
        return model

    assert_same(trained(1), trained(3))
    assert warnings_in(capsys) == []
