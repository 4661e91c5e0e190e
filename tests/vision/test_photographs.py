"""Training on photographs, in this process on a shared team. test_commands.py covers the command line."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from commands import refusal, run, succeed
from photos import make_photos
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn import metrics

from oxteam import UserError
from oxteam.report import plots
from oxteam.vision import finetune, prediction, training
from oxteam.vision.data.sources import Part, Sources, for_scoring
from oxteam.vision.export import export
from oxteam.vision.metrics import summarise
from oxteam.vision.run_setup import ClassifierOptions, prepare

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {"model": "test_resnet", "pretrained": False, "image_size": 32, "batch_size": 16, "slice_size": 8, "epochs": 6}


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """Drawing them takes longer than these tiny trainings. The test of the report draws them."""
    if "report" not in request.node.name:
        monkeypatch.setattr(plots, "line_plot", lambda *_: "")


@pytest.fixture
def train(team_of, photos, tmp_path):
    def train(sources=None, out="run", request=(), workers=1, **choices):
        plan = prepare(sources or Sources(photos), TINY | choices, ClassifierOptions(tmp_path / out, **dict(request)))
        return training.train(plan, team_of(workers))

    return train


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("unseen"), seed=1)


def labelled(folder):
    return for_scoring(Sources(folder), skip_bad=False).parts[Part.test]


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [{}, {"tune": "head"}, {"model": "test_vit", "image_size": 48, "lr": 0.002}],
    ids=str,
)
def test_the_saved_model_gives_the_same_answers_in_plain_timm(train, photos, unseen, tmp_path, team_of, choices):
    summary = train(Sources(photos, test=unseen), workers=2, **choices)
    assert summary["test"]["accuracy"] > 0.9

    paths = sorted(photos.rglob("*.jpg"))
    network = timm.create_model(f"local-dir:{tmp_path / 'run'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        logits = network(torch.stack([transform(Image.open(path)) for path in paths]))
    confidences, answers = (logits / summary["calibration"]["temperature"]).softmax(1).max(1)
    for team in (None, team_of(2)):
        names, ours = zip(*prediction.predict(tmp_path / "run", paths, team, "cpu"), strict=True)
        assert list(names) == [network.pretrained_cfg["label_names"][answer] for answer in answers]
        torch.testing.assert_close(torch.tensor(ours), confidences, atol=1e-4, rtol=0)
    evaluated = prediction.evaluate(tmp_path / "run", labelled(unseen), None, "cpu")
    assert evaluated["log_loss"] == pytest.approx(summary["test"]["log_loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, size", [pytest.param("vgg16", 32, marks=pytest.mark.large_memory), ("inception_v3", 80)]
)
def test_large_networks_train_on_two_workers(train, tmp_path, model, size):
    summary = train(model=model, image_size=size, batch_size=4, slice_size=2, request={"max_steps": 1}, workers=2)
    assert [worker["samples"] for worker in summary["workers"]] == [2, 2]
    timm.create_model(model, num_classes=3, checkpoint_path=tmp_path / "run" / "model.safetensors")
    shutil.rmtree(tmp_path / "run")  # gigabytes


def test_the_best_epoch_is_kept_and_patience_stops_the_run(train, photos, tmp_path):
    colours = {"soil": (40, 170, 60), "water": (150, 90, 40), "grass": (40, 80, 190)}
    swapped = make_photos(tmp_path / "swapped", colours, seed=1)
    summary = train(Sources(photos, val=swapped), epochs=12, patience=3)
    assert summary["stopped_early"] and summary["epochs"] < 12
    best = summary["history"][summary["best_epoch"] - 1]
    assert best["val_accuracy"] == max(entry["val_accuracy"] for entry in summary["history"])
    evaluated = prediction.evaluate(tmp_path / "run", labelled(swapped), None, "cpu")
    assert evaluated["log_loss"] == pytest.approx(summary["val"]["log_loss"], abs=1e-4)


def test_balanced_weights_favour_a_rare_class(train, tmp_path):
    # The classes look the same, so the model can learn only how much each counts.
    for name, each in {"common": 45, "rare": 5}.items():
        make_photos(tmp_path / "images", {name: (90, 90, 90)}, each=1)
        with (tmp_path / "images" / name / f"{name}00.jpg").open("ab") as file:
            file.write(name.encode())  # or the classes would hold copies of each other, which is refused
        for copy in range(1, each):
            shutil.copy(tmp_path / "images" / name / f"{name}00.jpg", tmp_path / "images" / name / f"{copy}.jpg")

    def confidence(weights):
        sources = Sources(tmp_path / "images", val=tmp_path / "images")
        train(sources, weights, class_weights=weights, tune="head", batch_size=50, lr=0.2, epochs=12)
        bias = load_file(tmp_path / weights / "checkpoint.safetensors")["/model/linear.bias"]
        return bias.softmax(0)[0]

    assert confidence("none") > 0.7
    assert confidence("balanced") == pytest.approx(0.5, abs=0.1)


def test_features_are_computed_once_until_an_image_changes(train, tmp_path, monkeypatch):
    images, computed, infer = make_photos(tmp_path / "images", each=6), [], finetune.infer
    monkeypatch.setattr(finetune, "infer", lambda *arguments: (computed.append(1), infer(*arguments))[1])
    first = train(Sources(images), "a", tune="head")
    assert train(Sources(images), "b", tune="head")["history"] == first["history"]
    assert len(computed) == 1
    shutil.copy(images / "soil" / "soil01.jpg", images / "soil" / "soil00.jpg")
    train(Sources(images), "c", tune="head")
    assert len(computed) == 2


@pytest.mark.parametrize("suffix, save", [(".safetensors", save_file), (".pth", torch.save)])
def test_weights_from_a_local_file(train, tmp_path, suffix, save):
    weights, file = timm.create_model("test_resnet", num_classes=7).state_dict(), tmp_path / f"weights{suffix}"
    save(weights, file)
    train(weights=str(file), tune="head", epochs=1)
    saved = load_file(tmp_path / "run" / "model.safetensors")
    assert all(saved[name].equal(weight) for name, weight in weights.items() if not name.startswith("fc."))
    with pytest.raises(UserError, match=r"Cannot load .* into resnet18"):
        train(out="other", weights=str(file), model="resnet18")


@pytest.mark.slow
@pytest.mark.parametrize(
    "tune, workers",
    [("all", 1), ("all", 2), ("head", 2)],
)
def test_resume_recalls_the_flags_and_ends_as_if_unbroken(train, photos, tmp_path, team_of, tune, workers):
    unbroken = train(out="unbroken", tune=tune, seed=5, epochs=3, workers=workers)
    train(tune=tune, seed=5, epochs=3, workers=workers, request={"max_steps": 6})
    with pytest.raises(UserError, match="started with --seed 5, not 6"):
        train(tune=tune, seed=6, epochs=3, request={"resume": True})
    with pytest.raises(UserError, match="were not these"):
        train(Sources(photos, val=photos), tune=tune, request={"resume": True})
    resumed = training.train(
        prepare(Sources(photos), {}, ClassifierOptions(tmp_path / "run", resume=True)), team_of(workers)
    )
    assert resumed["history"] == unbroken["history"]
    torch.testing.assert_close(*(load_file(tmp_path / out / "model.safetensors") for out in ("run", "unbroken")))


def test_a_tables_encoding_is_named_once_and_recalled_by_a_resume(photos, tmp_path, team_of):
    names, table, out = ["Łubin żółty", "Źdźbło"], tmp_path / "labels.csv", tmp_path / "run"
    rows = [f"{kind}0{at}.jpg,{code},{names[code]}" for code, kind in enumerate(("grass", "soil")) for at in range(4)]
    table.write_bytes("\n".join(["file,label,species", *rows]).encode("cp1250"))
    options = {"in_process": True, "team": team_of(1)}
    train = "train", photos, "--labels", table, "--out", out
    assert "'polish' is not a known text encoding" in refusal(*train, "--encoding", "polish", **options)

    tiny = "--model", "test_resnet", "--no-pretrained", "--image-size", 32, "--epochs", 2
    for flags in ((*tiny, "--encoding", "cp1250", "--max-steps", 1), ("--resume",)):
        assert "Unicode" not in succeed(*train, *flags, **options).stderr
        assert json.loads((out / "result.json").read_text("utf-8"))["classes"] == names

    table.write_bytes(f"file,label\ngrass00.jpg,{names[0]}".encode("cp1250"))
    evaluate = "evaluate", out, photos, "--labels", table, "--json"
    scored = json.loads(succeed(*evaluate, "--encoding", "cp1250", **options).stdout)
    assert [(each["name"], each["images"]) for each in scored["classes"]] == [(names[0], 1), (names[1], 0)]
    assert f"{table} is not Unicode" in refusal(*evaluate, **options)


def test_a_run_is_replaced_only_when_asked(train, tmp_path):
    train(epochs=2)
    (tmp_path / "run" / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds a run"):
        train(epochs=1)
    with pytest.raises(UserError, match=r"Unknown model 'resnet81'. Did you mean .*resnet18"):
        train(model="resnet81", request={"overwrite": True})
    assert len((tmp_path / "run" / "steps.jsonl").read_text().splitlines()) == 8
    assert train(epochs=1, request={"overwrite": True})["steps"] == 4
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_skipping_bad_images_gives_the_model_of_the_clean_folder(train, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "images")
    (tmp_path / "images" / "soil" / "=cut.jpg").write_bytes((photos / "soil" / "soil00.jpg").read_bytes()[:-300])
    train(Sources(tmp_path / "images"), skip_bad=True, request={"max_steps": 2}, epochs=1)
    summary = train(Sources(tmp_path / "images"), request={"resume": True}, epochs=1)
    assert summary["skipped"] == 1 and "=cut.jpg,truncated" in (tmp_path / "run" / "skipped.csv").read_text()
    assert summary["history"] == train(out="clean", epochs=1)["history"]


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["hsv", "exg"])
def test_a_mask_is_remembered_and_exported_with_the_model(train, unseen, tmp_path, mask):
    train(mask=mask, epochs=3)
    paths = sorted(unseen.rglob("*.jpg"))[::4]
    Image.open(paths[0]).resize((900, 700)).save(tmp_path / "large.jpg")
    for name, background in {"red": (200, 0, 0), "blue": (0, 0, 200)}.items():
        picture = Image.new("RGB", (32, 32), background)
        picture.paste((40, 170, 60), (8, 8, 24, 24))
        picture.save(tmp_path / f"{name}.png")
    paths += [tmp_path / name for name in ("large.jpg", "red.png", "blue.png")]
    names, confidences = zip(*prediction.predict(tmp_path / "run", paths, None, "cpu"), strict=True)
    assert confidences[-1] == pytest.approx(confidences[-2], abs=1e-6)
    assert len(set(confidences)) > 5

    export(tmp_path / "run", model := tmp_path / "model.onnx")
    assert b"site-packages" not in model.read_bytes()
    done = run([sys.executable, "-X", "importtime", EXAMPLES / "field_device.py", model, *paths])
    assert done.returncode == 0 and not re.search(r"\| +(torch|oxteam)$", done.stderr, re.MULTILINE)
    rows = list(csv.DictReader(done.stdout.splitlines()))
    assert tuple(row["label"] for row in rows) == names
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences, abs=2e-4)
    unresized = np.asarray(Image.open(paths[0]))[None]
    session = pytest.importorskip("onnxruntime").InferenceSession(model, providers=["CPUExecutionProvider"])
    assert session.run(None, {"images": unresized})[0].max() == pytest.approx(confidences[0], abs=0.03)


def test_an_image_size_that_the_network_cannot_take(train):
    with pytest.raises(UserError, match=r"inception_v3 cannot take images of 32 pixels.*299"):
        train(model="inception_v3")


def test_the_report_is_self_contained_and_keeps_names_as_text(train, tmp_path):
    for seed, part in enumerate(("train", "test")):
        make_photos(tmp_path / "images" / part, {"<script>a": (99, 99, 99), "$b_{": (99, 99, 99)}, each=8, seed=seed)
    train(Sources(tmp_path / "images"), epochs=1)
    page = (tmp_path / "run" / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;a" in page
    assert page.count('src="data:image/svg') == 2 and 'src="data:image/jpeg' in page
    assert page.count("src=") == page.count('src="data:') and "href=" not in page


def test_figures_agree_with_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    logits, targets = torch.randn(200, 5, generator=generator), torch.randint(3, (200,), generator=generator).tolist()
    logits[:, 4] = -9
    ours, answers = summarise(logits, targets, "abcde"), logits.argmax(1).tolist()
    assert ours["accuracy"] == metrics.accuracy_score(targets, answers)
    assert ours["macro_f1"] == pytest.approx(metrics.f1_score(targets, answers, average="macro"))
    assert ours["confusion"] == metrics.confusion_matrix(targets, answers, labels=range(5)).tolist()
    theirs = metrics.precision_recall_fscore_support(targets, answers, labels=range(5), zero_division=0)
    for key, values in zip(("precision", "recall", "f1", "images"), theirs, strict=True):
        assert [row[key] for row in ours["classes"]] == pytest.approx(values)


@pytest.mark.slow
def test_real_weeds_with_pretrained_weights(train, weeds):
    sources = Sources(weeds / "images", weeds / "fold0" / "train.csv", weeds / "fold0" / "val.csv")
    summary = train(
        sources, model="resnet18", pretrained=True, tune="head", image_size=96, batch_size=64, slice_size=32, workers=2
    )
    assert summary["val"]["images"] == 438
    assert summary["val"]["accuracy"] > 0.45  # always answering Negative gives 0.27
