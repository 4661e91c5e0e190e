"""Batches that other processes load ahead give the same model."""

import multiprocessing
import os
import random

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from toys import adamw, assert_same, noisy_mlp, points

import oxteam
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.dataset import PhotoDataset
from oxteam.vision.recipe import Augment


class Augmented:
    """Draws from all three generators, and leaves a file for each batch that a loader's process collates."""

    def __init__(self, folder, fault=None):
        self.points, self.folder, self.fault = points(64), folder, fault
        self.own = np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, row):
        x, y = self.points[row]
        x = x + torch.randn_like(x) * random.random() + np.random.rand()
        if self.fault == "own generator":
            x = x + self.own.random()
        if in_loader():
            (self.folder / f"{os.getpid()}-{row}").touch()
            if self.fault == "crash" and len(list(self.folder.iterdir())) > 24:
                os._exit(1)
        return x, y


def in_loader():
    return multiprocessing.current_process().daemon


def train(team, dataset, loaders, **options):
    model = noisy_mlp()
    settings = {"batch_size": 16, "slice_size": 8, "team": team, "loaders": loaders, "progress": False} | options
    return model, oxteam.fit(model, dataset, loss=F.cross_entropy, optimizer=adamw(model), **settings)


def train_until(condition, team, dataset, loaders):
    """Until some steps after `condition` holds; and then as many steps with no loader, which must end the same."""
    since = []

    def stop(run):
        since.extend([run.step] * bool(since or condition()))
        if len(since) > 10:
            run.stop()

    model, result = train(team, dataset, loaders, max_steps=10**6, callbacks=[stop])
    assert_same(model, train(team, dataset, 0, max_steps=len(result.losses))[0])


def loaders_in(folder):
    return {int(file.name.partition("-")[0]) for file in folder.iterdir()}


@pytest.mark.slow
def test_loaders_draw_what_the_trainer_would_and_end_with_it(team_of, tmp_path):
    train_until(lambda: len(list(tmp_path.iterdir())) > 40, team_of(1), Augmented(tmp_path), 1)
    (loader,) = loaders_in(tmp_path)
    assert not psutil.pid_exists(loader) or psutil.Process(loader).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [("crash", "the process ended"), ("own generator", "other samples")])
def test_the_trainer_loads_what_a_loader_cannot(team_of, tmp_path, capsys, fault, reason):
    train_until(lambda: reason in capsys.readouterr().err, team_of(1), Augmented(tmp_path, fault), 1)


class CountingPhotographs(PhotoDataset):
    """Notes which process reads each row, and whether it has to decode the picture."""

    def __init__(self, photos, folder):
        paths = sorted(photos.glob("*/*"))[:48]
        self.images, self.log = ImageCache(paths, 8, 10**6), folder / "log"
        super().__init__(self.images, range(48), [row % 3 for row in range(48)], Augment.overhead)

    def __getitem__(self, row):
        with self.log.open("a") as log:
            print("loader" if in_loader() else "trainer", "cached" if self.images._holds(row) else "decoded", file=log)
        image, target = super().__getitem__(row)
        return image[0, :2].flatten().double() / 255, target


@pytest.mark.slow
def test_loaders_on_another_machine_share_the_trainers_cache_of_pictures(photos, tmp_path):
    dataset = CountingPhotographs(photos, tmp_path)
    with oxteam.Team.lead(host="127.0.0.1", port=0, threads=1, device="cpu", browsers=False) as team:
        train_until(lambda: dataset.log.read_text().count("loader") > 200, team, dataset, 1)
    assert "loader decoded" not in dataset.log.read_text()  # the trainer had read them all while the loader started
