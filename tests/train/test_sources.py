"""DataLoaders and IterableDatasets, against the loop that would use them."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate
from toys import adamw, assert_same, mlp, points

import oxteam

pytestmark = pytest.mark.usefixtures("one_thread")


class Stream(IterableDataset):
    """Each epoch is shorter than the one before."""

    def __init__(self, rows=100):
        self.rows = rows

    def __iter__(self):
        self.rows -= 20 * (self.rows < 1000)
        return iter(points(self.rows + 20))


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(6, dtype=torch.float64)
            yield x, x[:3].argmax()


def doubled(samples):
    inputs, targets = default_collate(samples)
    return 2 * inputs, targets


def seeded():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "in order": lambda: DataLoader(points(100), 24, collate_fn=doubled, drop_last=True),
    "shuffled by its generator": lambda: DataLoader(points(100), 24, shuffle=True, generator=seeded()),
    "a sampler": lambda: DataLoader(points(100), 24, sampler=SubsetRandomSampler(range(30, 90), seeded())),
    "a batch sampler": lambda: DataLoader(points(100), batch_sampler=[[5, 3], list(range(10, 60)), [99]]),
    "whole batches": lambda: DataLoader(list(DataLoader(points(100), 30)), batch_size=None),
    "a stream": lambda: DataLoader(Stream(), 24),
    "a stream that drops its last": lambda: DataLoader(Stream(), 20, drop_last=True),
}


def fit(model, data, **options):
    settings = {"loss": F.cross_entropy, "epochs": 3, "slice_size": 8, "progress": False} | options
    return oxteam.fit(model, data, optimizer=adamw(model), **settings)


def plain(loader):
    model, losses, ends = mlp(), [], []
    optimizer = adamw(model)
    for _ in range(3):
        for inputs, targets in loader:
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(inputs), targets)).backward()
            optimizer.step()
            losses.append(loss.item())
        ends.append(len(losses))
    return model.state_dict(), losses, ends


def outcome(model, result):
    return model.state_dict(), result.losses, [entry["step"] for entry in result.history]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_gives_its_own_batches(team_of, capsys, kind):
    assert_same(outcome(model := mlp(), fit(model, LOADERS[kind](), team=team_of(2))), plain(LOADERS[kind]()))
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("stop", [5, 7, None])
@pytest.mark.parametrize("kind", ["shuffled by its generator", "a stream"])
def test_a_loader_resumes_where_it_was(tmp_path, kind, stop):
    fit(mlp(), LOADERS[kind](), out=tmp_path, max_steps=stop)
    result = fit(model := mlp(), LOADERS[kind](), out=tmp_path, resume=True)
    assert_same(outcome(model, result), plain(LOADERS[kind]()))


def test_an_endless_stream_is_seeded_and_not_kept(team_of):
    held = []

    def train(**options):
        watch = [lambda run: held.append(len(run._spec.datasets["training"]))]
        fit(model := mlp(), Endless(), epochs=None, max_steps=12, batch_size=16, callbacks=watch, **options)
        return model

    assert_same(train(team=team_of(2)), train(progress=True))
    assert max(held) <= 3 * 16


def test_a_stream_takes_local_steps(team_of):
    result = fit(mlp(), Stream(), batch_size=16, sync_every=3, team=team_of(2))
    assert [entry["step"] for entry in result.history] == [7, 12, 16] and sum(result.samples.values()) == 240


def test_a_stream_that_can_be_read_only_once_is_named():
    class Once(IterableDataset):
        samples = iter(points(20))

        def __iter__(self):
            return self.samples

    with pytest.raises(oxteam.UserError, match=r"no batch in epoch 2.*start again"):
        fit(mlp(), Once())


@pytest.mark.parametrize(
    "validation, rows",
    [
        (DataLoader(points(100), 7, sampler=SubsetRandomSampler(range(60, 100)), collate_fn=doubled), slice(60, 100)),
        (DataLoader(Stream(), 7, collate_fn=doubled), slice(100)),
    ],
    ids=["a sampler", "a stream"],
)
def test_validation_keeps_its_loaders_rows_and_collate_fn(validation, rows):
    result = fit(model := mlp(), points(64), validation=validation)
    inputs, targets = points(100)[rows]
    assert_same(result.history[-1]["val_loss"], F.cross_entropy(model(2 * inputs), targets).item())


def test_a_callback_can_change_a_sampler_for_the_next_epoch():
    class Next(oxteam.Callback):
        def on_epoch(self, run):
            rows[:] = [row + 32 for row in rows]

    rows = list(range(32))
    result = fit(model := mlp(), points(96), sampler=rows, batch_size=16, callbacks=[Next()])
    fit(expected := mlp(), points(96), shuffle=False, batch_size=16, epochs=1)
    assert len(result.losses) == 6
    assert_same(model, expected)
