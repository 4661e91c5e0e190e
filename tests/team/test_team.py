"""Machines with no shared disk, as one team."""

import csv
import importlib
import json
import os
import sys
import threading
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from commands import run, wait_until
from labs import FOR_EVER, Lab
from photos import make_photos
from torch.utils.data import TensorDataset
from toys import adamw, assert_same, mlp, noisy_mlp, plain_loop, points, seeded
from workloads import Faulty, FromFiles, Heavy, arm

import oxteam
from oxteam.team.transfer.fetch import BlobServer
from oxteam.timeouts import TIMEOUTS
from oxteam.vision import training
from oxteam.vision.data.sources import Sources
from oxteam.vision.run_setup import ClassifierOptions, prepare

TINY = {"model": "test_resnet", "pretrained": False, "image_size": 32, "batch_size": 16, "slice_size": 8, "epochs": 3}


@pytest.fixture
def no_shared_disk(hidden):
    if not hidden:
        pytest.skip("this user cannot mount a file system to hide a folder")


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the blobs that workers had to be sent."""
    sizes, blob = [], BlobServer.blob
    monkeypatch.setattr(BlobServer, "blob", lambda *arguments: (sizes.append(len(made := blob(*arguments))), made)[1])
    return sizes


def fit(team, model, dataset, **changes):
    settings = {"loss": F.cross_entropy, "epochs": 2, "batch_size": 32, "slice_size": 8, "shuffle": False}
    return oxteam.fit(model, dataset, optimizer=adamw(model), team=team, **settings | changes)


def assert_trains_like_a_plain_loop(team, dataset, rows):
    model, reference = mlp(), mlp()
    result = fit(team, model, dataset)
    plain_loop(reference, points(rows), adamw(reference), epochs=2, batch_size=32)
    assert_same(model, reference)
    return result


def test_status_lists_the_machines_from_any_of_them(lab, team):
    assert lab.workers() == sorted(team.workers) == ["ann", "boss"]
    shown = lab.on("ann", "status").stdout
    assert all(word in shown for word in ("team boss", "ann", "threads"))
    assert lab.invite.read_text().strip() in next(
        line for line in lab.log("boss").splitlines() if "oxteam join" in line
    )
    assert "can run code" in lab.log("boss")


def test_two_machines_end_where_a_plain_loop_does(team):
    result = assert_trains_like_a_plain_loop(team, Heavy(100), 100)
    assert set(result.samples) == {"ann", "boss"} and all(result.samples.values())


def test_shares_follow_a_change_of_speed_within_five_steps(lab, team, tmp_path):
    slowness = lab.folder / "ann" / "slowness"
    try:
        hooks = [lambda run: run.step == 3 and slowness.write_text("2")]
        # With no loaders, which would make a machine faster as soon as its own had started.
        settings = {"epochs": 1, "batch_size": 96, "slice_size": 16, "loaders": 0}
        fit(team, mlp(), Heavy(96 * 8, seconds=0.012), callbacks=hooks, out=tmp_path, **settings)
    finally:
        slowness.unlink()
    shares = [json.loads(line)["samples"]["ann"] for line in (tmp_path / "steps.jsonl").read_text().splitlines()]
    assert (shares[2], shares[7]) == (48, 32)


@pytest.mark.slow
def test_a_machine_that_hangs_before_step_1_is_left_behind_and_can_join_later(lab, team, monkeypatch, capsys):
    monkeypatch.setattr(TIMEOUTS, "late_start", 1)
    os.mkfifo(slowness := lab.folder / "ann" / "slowness")  # reading it blocks

    def free_ann(run):
        if run.step == 2:
            assert list(run.result.samples) == ["boss"]
            with slowness.open("w"):
                slowness.unlink()
        elif run.result.samples.get("ann"):
            run.stop()

    try:
        model, reference = mlp(), mlp()
        result = fit(team, model, Heavy(32, 0.01), epochs=1000, slice_size=None, loaders=0, callbacks=[free_ann])
    finally:
        slowness.unlink(missing_ok=True)
    plain_loop(reference, points(32), adamw(reference), epochs=len(result.losses), batch_size=32)
    assert_same(model, reference)
    said = capsys.readouterr().err
    assert result.stopped_early and "ann is still not ready" in said and "ann has joined" in said
    assert sum(result.bytes_sent.values()) < 20_000 * len(result.losses)  # and so none of a link's probe


def test_a_machine_that_would_hurt_is_left_out_with_the_reason(lab, team, capsys):
    (slowness := lab.folder / "ann" / "slowness").write_text("32")
    try:
        assert fit(team, mlp(), Heavy(64)).samples == {"boss": 128}
    finally:
        slowness.unlink()
    said = capsys.readouterr().err
    assert "ann is left out: with it a step would take" in said and said.count("every machine would take part") == 1


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["compute", "validation"])
def test_one_that_was_left_out_takes_over_from_the_last_worker(lab, team, team_of, tmp_path, capsys, phase):
    def train(team, dataset, callbacks):
        optimizer = adamw(model := seeded(lambda: Faulty(tmp_path, 16)))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        settings = {"loss": F.cross_entropy, "epochs": 3, "batch_size": 16, "slice_size": 8, "validation": points(8)}
        oxteam.fit(model, dataset, optimizer=optimizer, scheduler=scheduler, callbacks=callbacks, team=team, **settings)
        return model

    kill = "os.kill(os.getpid(), signal.SIGKILL)"
    (slowness := lab.folder / "ann" / "slowness").write_text("8")
    try:
        model = train(
            team, Heavy(48), [lambda run: run.model if run.step == 2 else run.step == 4 and arm(tmp_path, phase, kill)]
        )
    finally:
        slowness.unlink()
    assert "ann takes over" in capsys.readouterr().err
    assert_same(model, train(team_of(1), points(48), []))


@pytest.mark.parametrize("forgiving, reason", [(False, "No such file"), (True, "its samples differ")])
def test_a_dataset_of_files_that_workers_lack_is_streamed(team, private, no_shared_disk, capsys, forgiving, reason):
    assert_trains_like_a_plain_loop(team, FromFiles(private / f"files-{forgiving}", 70, forgiving), 70)
    assert reason in capsys.readouterr().err


def test_datasets_that_cannot_or_should_not_travel_are_streamed(team, capsys):
    locked, large = points(70), points(70)
    locked.lock, large.padding = threading.Lock(), torch.zeros(20_000_000)
    assert_trains_like_a_plain_loop(team, locked, 70)
    assert_trains_like_a_plain_loop(team, large, 70)
    said = capsys.readouterr().err
    assert "cannot be sent to workers" in said and "holds over 64 MB" in said


def test_streaming_changes_no_random_draw(team, team_of):
    class Jittered(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + torch.randn_like(x), y

    streamed, here, dataset = noisy_mlp(), noisy_mlp(), Jittered(*points(64).tensors)
    fit(team_of(1), here, dataset)
    dataset.lock = threading.Lock()
    fit(team, streamed, dataset)
    assert_same(streamed, here)


def test_the_users_own_package_travels_and_its_edits_too(team, private, monkeypatch):
    (package := private / "code" / "my_lab").mkdir(parents=True)
    (package / "__init__.py").write_text("def answer(x):\n    from my_lab.late import FACTOR\n    return FACTOR * x\n")
    monkeypatch.syspath_prepend(package.parent)
    for factor in (2, 3):
        (package / "late.py").write_text(f"FACTOR = {factor}")
        assert team.map(importlib.import_module("my_lab").answer, range(4)) == [factor * x for x in range(4)]


def test_a_missing_package_is_reported_before_step_1(team, private, monkeypatch, tmp_path, capsys):
    (site := private / "site-packages" / "rare_layers-1.2.dist-info").mkdir(parents=True)
    (site / "METADATA").write_text("Metadata-Version: 2.1\nName: rare-layers\nVersion: 1.2\n")
    (site / "top_level.txt").write_text("rare\n")
    (site.parent / "rare.py").write_text("import torch\nclass Layer(torch.nn.Linear): pass\n")
    monkeypatch.syspath_prepend(site.parent)
    with pytest.raises(oxteam.UserError, match=r"On (ann|boss), run: pip install rare-layers==1.2"):
        fit(team, importlib.import_module("rare").Layer(6, 3).double(), points(64), out=tmp_path)
    assert not (tmp_path / "steps.jsonl").read_text()

    (dataset := points(64)).needs = sys.modules["rare"].Layer
    assert_trains_like_a_plain_loop(team, dataset, 64)
    assert "it needs: pip install rare-layers==1.2" in capsys.readouterr().err


def test_weights_travel_once(team, sent):
    model = torch.nn.Sequential(torch.nn.Linear(6, 20_000), torch.nn.Linear(20_000, 3)).double()
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    fit(team, model, points(32))
    assert sum(sent) > 2 * 1_400_000
    sent.clear()
    model.load_state_dict(start)
    fit(team, model, points(32, seed=1), epochs=1)
    assert not sent


@pytest.mark.slow
def test_photographs_travel_once_and_give_the_same_model(team, team_of, private, no_shared_disk, tmp_path, sent):
    images = private / "photos"
    make_photos(images / "train", each=16, seed=7)
    make_photos(images / "test", each=4, seed=8)
    sizes = {path.stat().st_size for path in images.rglob("*.jpg")}

    def train(team, out):
        return training.train(prepare(Sources(images), TINY, ClassifierOptions(tmp_path / out)), team)

    there, here = train(team, "a"), train(team_of(1), "b")
    assert there["test"]["log_loss"] == pytest.approx(here["test"]["log_loss"], abs=1e-3)
    assert 60 <= sum(size in sizes for size in sent) <= 2 * 60 + 8  # each of two machines gets an image at most once


def test_map_spreads_keeps_order_and_raises_the_functions_own_error(team, team_of):
    for each in (team, team_of(2)):
        assert each.map(lambda x: x * x, range(3000)) == [x * x for x in range(3000)]
        assert each.map(str, []) == []
        with pytest.raises(ZeroDivisionError):
            each.map(lambda x: 1 / x, [1, 0, 2])
    assert len(set(team_of(2).map(lambda _: os.getpid(), range(4))) - {os.getpid()}) == 2


def test_map_redoes_a_lost_item_but_not_for_ever(team_of, tmp_path):
    def dies_once(x):
        if x == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return x

    assert team_of(2).map(dies_once, range(6)) == list(range(6))
    with pytest.raises(oxteam.UserError, match="Item 0 ended its worker 3 times"):
        team_of(2).map(os._exit, [1])


@pytest.mark.slow
def test_folds_go_to_whole_machines_and_keep_groups_together(team, photos, tmp_path):
    paths = sorted(photos.rglob("*.jpg"))
    site = {path.name: f"site{at % 6}" for at, path in enumerate(paths)}
    (tmp_path / "t.csv").write_text(
        "file,weed,Site\n" + "".join(f"{p.name},{p.parent.name},{site[p.name]}\n" for p in paths)
    )
    choices = TINY | {"folds": 3, "group_column": "site", "epochs": 8}

    def train(**request):
        return training.train(
            prepare(Sources(photos, tmp_path / "t.csv"), choices, ClassifierOptions(tmp_path / "run", **request)), team
        )

    summary = train()
    rows = list(csv.DictReader((tmp_path / "run" / "predictions.csv").read_text().splitlines()))
    assert sorted(row["file"] for row in rows) == [str(path) for path in paths]
    assert len({(site[Path(row["file"]).name], row["fold"]) for row in rows}) == 6
    right = Counter(row["fold"] for row in rows if row["label"] == row["true_label"])
    accuracies = torch.tensor([right[fold] / 20 for fold in "123"])
    assert summary["accuracy"] == pytest.approx(
        {"mean": float(accuracies.mean()), "std": float(accuracies.std())}, abs=1e-6
    )
    assert summary["accuracy"]["mean"] > 0.9 and {fold["worker"] for fold in summary["folds"]} == {"ann", "boss"}
    (tmp_path / "run" / "fold-2.safetensors").unlink()
    assert train(resume=True)["accuracy"] == summary["accuracy"]


@pytest.mark.slow
def test_plan_and_train_find_the_team_by_themselves(lab, jobs, photos, tmp_path):
    size = ["--model", "test_resnet", "--image-size", 32, "--batch-size", 16, "--slice-size", 8]
    outline = json.loads(lab.invoke("ann", "plan", *size, "--json"))
    assert outline["samples_per_second"] >= max(worker["alone"] for worker in outline["workers"]) > 0
    assert sum(worker["adds"] for worker in outline["workers"]) == pytest.approx(outline["samples_per_second"])
    assert sum(worker["samples"] for worker in outline["workers"]) == 16 and len(outline["what_if"]) >= 3

    # A job takes one machine, so that the choice of workers does not depend on timing.
    jobs.wait_for_output(job := jobs.add(*FOR_EVER), "started")
    (free,) = {"ann", "boss"} - set(jobs.shown(job)["machines"])
    lab.invoke("ann", "train", photos, *size, "--no-pretrained", "--epochs", 1, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run" / "steps.jsonl").read_text().splitlines()[0])["samples"] == {free: 16}


@pytest.mark.slow
def test_a_run_and_the_members_outlive_a_restart_of_the_leader(lab, team, hidden):
    model, reference, back = mlp(), mlp(), []

    def restart(run):
        if run.step == 2:
            lab.kill("boss")
            wait_until(lambda: "Lost the leader" in lab.log("ann"))
        elif run.step == 4:
            back.append(run.result.samples["boss"])
            lab.lead(prefix=hidden)
        elif back and run.result.samples["boss"] > back[0]:
            run.stop()

    result = fit(team, model, Heavy(32, 0.01), epochs=1000, callbacks=[restart])
    assert result.stopped_early
    plain_loop(reference, points(32), adamw(reference), epochs=len(result.losses), batch_size=32)
    assert_same(model, reference)
    assert lab.workers() == ["ann", "boss"]


def test_a_closed_team_no_longer_listens():
    def ports():
        return {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    before = ports()
    with oxteam.Team.local(1):
        assert ports() > before
    assert ports() == before


@pytest.mark.slow
def test_the_same_from_python(tmp_path, monkeypatch):
    monkeypatch.setenv("OXTEAM_HOME", str(tmp_path / "leader"))
    with Lab(tmp_path) as lab, oxteam.Team.lead(host="127.0.0.1", port=lab.port, name="boss", threads=1) as team:
        code = f"import oxteam; oxteam.join({team.invite()!r}, name='py', threads=1)"
        ended = []
        joiner = threading.Thread(target=lambda: ended.append(run([sys.executable, "-c", code], env=lab.home("py"))))
        joiner.start()
        team.wait_for(2, timeout=60)
        with oxteam.Team.connect() as found:
            assert [worker["name"] for worker in found.status()["workers"]] == ["boss", "py"]
        team.revoke("py")
        joiner.join()
        assert "UserError: py was revoked" in ended[0].stderr
