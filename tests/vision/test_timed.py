"""`--time` from end to end, on tiny networks. No test depends on how fast the machine is."""

import csv
import json
import math
import shutil

import numpy as np
import pytest
import timm
import torch
from photos import COLOURS, make_photos
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from workloads import arm, inject_fault

import oxteam
from oxteam import UserError
from oxteam.report import plots
from oxteam.train.inference import Inference
from oxteam.vision import backbones, linear_probe
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import Classes
from oxteam.vision.recipe import ClassifierRecipe
from oxteam.vision.run_setup import ClassifierOptions, prepare
from oxteam.vision.timed import backbone, planner, schedule

TINY_VIT = {"architecture": "test_vit", "pretrained_cfg": {"input_size": [3, 48, 48]}, "model_args": {"img_size": 48}}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "line_plot", lambda *_: "")


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A model's folder, as the hub has them."""
    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", img_size=48).state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(TINY_VIT))
    return folder


@pytest.fixture
def train(team_of, photos, tmp_path, vit):
    def train(out="run", images=photos, workers=1, **flags):
        recipe = (
            {} if flags.keys() & {"repeat", "resume"} else {"model": vit, "time": "1h", "epochs": 2, "precision": 32}
        )
        oxteam.vision.train(images, out=tmp_path / out, team=team_of(workers), **recipe | flags)
        return json.loads((tmp_path / out / "result.json").read_text())

    return train


def assert_same_model(one, other):
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (one, other)), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_a_head_comes_first_and_a_pause_or_another_team_ends_with_the_same_model(train, tmp_path, photos, capsys):
    whole = train("whole", test=make_photos(tmp_path / "test", seed=1), tune="last:2")
    assert [entry["stage"] for entry in whole["timeline"]] == ["head on frozen features", "tuning", "tuning"]
    assert whole["test"]["accuracy"] > 0.9 and whole["best_epoch"] == 2 and not whole["paused"]
    assert "the last 2 of its 6 blocks" in whole["plan"]["text"] and whole["plan"]["text"] in capsys.readouterr().err
    assert whole["label_audit"]["images"] == whole["training_images"]

    assert train("paused", tune="last:2", max_steps=5)["paused"]
    resumed = train("paused", resume=True)
    assert not resumed["paused"] and resumed["recipe"] == whole["recipe"] and resumed["label_audit"]
    assert_same_model(tmp_path / "whole", tmp_path / "paused")

    assert train("again", repeat=tmp_path / "whole", workers=2)["steps"] == whole["steps"]
    assert_same_model(tmp_path / "whole", tmp_path / "again")
    with pytest.raises(UserError, match="Leave out --seed"):
        train("other", repeat=tmp_path / "whole", seed=1)
    with pytest.raises(UserError, match="were not these"):
        train("other", make_photos(tmp_path / "others", each=7), repeat=tmp_path / "whole")


@pytest.mark.slow
def test_tuning_ends_on_whole_images_wherever_it_was_paused(train, tmp_path, monkeypatch):
    build, log = backbone.build, tmp_path / "tokens"

    def note_tokens(block, inputs):
        if block.training:
            with log.open("a") as file:
                print(inputs[0].shape[1], file=file)

    def watched(*arguments):
        classifier = build(*arguments)
        classifier.network.blocks[0].register_forward_pre_hook(note_tokens)
        return classifier

    monkeypatch.setattr(backbone, "build", watched)
    flags = {"tune": "all", "epochs": 5, "batch_size": 16, "slice_size": 16, "lr": 0.001}
    whole = train("whole", **flags)
    steps, tokens = whole["steps"], [int(line) for line in log.read_text().split()]
    on_part = math.ceil(0.8 * steps) + 1
    assert on_part < steps
    assert tokens[-steps:] == [1 + int(9 * whole["plan"]["patches"])] * on_part + [1 + 9] * (steps - on_part)
    for pause in (on_part - 1, on_part):
        train(f"paused{pause}", max_steps=pause, **flags)
        train(f"paused{pause}", resume=True)
        assert_same_model(tmp_path / "whole", tmp_path / f"paused{pause}")


@pytest.mark.slow
@pytest.mark.parametrize("owner, method", [(Inference, "outputs"), (schedule.DeadlineSchedule, "on_step")])
def test_a_worker_that_dies_in_either_stage_changes_nothing(train, tmp_path, monkeypatch, capsys, owner, method):
    train("alone", tune="all")
    build, original, calls = backbone.build, getattr(owner, method), []

    def with_a_fault(*arguments):
        classifier = build(*arguments)
        classifier.register_forward_pre_hook(lambda *_: inject_fault(tmp_path, "forward"))
        return classifier

    def arming_once(*arguments):
        if not calls:
            arm(tmp_path, "forward", "os.kill(os.getpid(), signal.SIGKILL)")
        calls.append(1)
        return original(*arguments)

    monkeypatch.setattr(backbone, "build", with_a_fault)
    monkeypatch.setattr(owner, method, arming_once)
    train(tune="all", workers=2)
    assert "The others take over its work" in capsys.readouterr().err
    assert_same_model(tmp_path / "alone", tmp_path / "run")


@pytest.mark.parametrize("route", [{}, {"time": None}], ids=["timed", "by epochs"])
def test_only_the_last_blocks_change(train, tmp_path, vit, route):
    train(tune="last:1", lr=0.001, **route)
    before, after = load_file(vit / "model.safetensors"), load_file(tmp_path / "run" / "model.safetensors")
    changed = {
        name.rsplit(".", 1)[0] for name in after if not name.startswith("head") and not before[name].equal(after[name])
    }
    assert "blocks.5.attn.qkv" in changed and all(name.startswith(("blocks.5.", "norm")) for name in changed)


@pytest.mark.slow
def test_with_no_time_at_all_there_is_still_a_model_and_every_shortcut_is_told(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(planner, "FEWEST_SCORED", 16)
    result = train(time="0.001s", test=make_photos(tmp_path / "test", seed=1))
    assert (result["steps"], result["best_epoch"], result["recipe"]["tune"]) == (0, None, "head")
    assert result["recipe"]["image_size"] < 48
    assert result["test"]["images"] == 16 and result["unscored"]["test"] == 20 * len(COLOURS) - 16
    told = capsys.readouterr().err
    assert "test figures are of 16 images" in told and "took longer than --time" in told
    assert "drawn at random" in (tmp_path / "run" / "report.html").read_text()
    assert oxteam.vision.load(tmp_path / "run").classes == sorted(COLOURS)
    assert train(resume=True)["val"] == result["val"]


def test_a_command_that_names_no_recipe_is_timed_and_any_other_is_not(photos, tmp_path):
    def time_of(max_steps=None, **choices):
        return prepare(Sources(photos), choices, ClassifierOptions(tmp_path, max_steps=max_steps)).recipe.time

    assert time_of() == time_of(seed=1, batch_size=8, pretrained=True) == "2m"
    named = {
        "model": "resnet18",
        "weights": "w",
        "pretrained": False,
        "tune": "all",
        "epochs": 1,
        "image_size": 8,
        "lr": 1,
    }
    assert {time_of(**{name: value}) for name, value in named.items()} == {time_of(max_steps=1)} == {None}


def test_offline_it_uses_what_is_cached_and_says_so(photos, tmp_path, vit, team_of, monkeypatch, capsys):
    def offline(name):
        raise UserError(f"Cannot download {name}.")

    monkeypatch.setattr(backbones, "download", offline)
    monkeypatch.setattr(planner, "STAND_INS", ("nobody/has-this", str(vit)))
    monkeypatch.setitem(planner.MOST_EPOCHS, True, 1)
    oxteam.vision.train(photos, out=tmp_path / "run", team=team_of(1))
    told = capsys.readouterr().err
    assert "Training for up to 2m" in told and f"uses {vit}, which is cached" in told
    assert json.loads((tmp_path / "run" / "result.json").read_text())["recipe"]["model"] == str(vit)


@pytest.mark.slow
def test_photographs_with_a_right_way_up_are_not_turned(train, tmp_path):
    draws = np.random.default_rng(0)
    for name, number in ((name, number) for name in ("stripes", "bars") for number in range(60)):
        pixels = draws.integers(0, 60, (48, 48, 3), dtype=np.uint8)
        (pixels if name == "stripes" else pixels.swapaxes(0, 1))[::4] += 180
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "images" / name / f"{number}.png")
    assert train("upright", tmp_path / "images", epochs=1)["recipe"]["augment"] == "upright"
    assert train("overhead", epochs=1)["recipe"]["augment"] == "overhead"


@pytest.mark.parametrize("route", [{}, {"time": None, "tune": "head", "epochs": 20, "lr": 0.05}], ids=["timed", "head"])
def test_several_labels_a_photograph(train, tmp_path, route):
    draws, rows = np.random.default_rng(0), [("file", "label")]
    (tmp_path / "images").mkdir()
    for number in range(80):
        present = [number % 2, number // 2 % 2, 0]
        pixels = draws.integers(0, 40, (48, 48, 3)) + 40 + 150 * np.array(present)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "images" / f"{number}.png")
        rows.append((f"{number}.png", ";".join(name for name, is_in in zip("rgb", present, strict=True) if is_in)))
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    result = train(images=tmp_path / "images", labels=tmp_path / "labels.csv", multi_label=True, **route)
    assert result["classes"] == ["g", "r"] and result["val"]["accuracy"] > 0.9


@pytest.mark.slow
def test_an_earlier_run_keeps_what_it_learnt_when_a_species_is_added(train, tmp_path, photos):
    shutil.copytree(photos, tmp_path / "fewer", ignore=shutil.ignore_patterns(sorted(COLOURS)[0]))
    train("first", tmp_path / "fewer", tune="all")
    result = train("second", model=tmp_path / "first", tune="head")
    assert result["classes"] == sorted(COLOURS) and result["val"]["accuracy"] == 1
    first, second = (load_file(tmp_path / run / "model.safetensors") for run in ("first", "second"))
    assert all(first[name].equal(second[name]) for name in first if not name.startswith("head"))


@pytest.mark.slow
def test_folds_share_the_time_and_the_recipe(train, tmp_path):
    result = train(folds=2, epochs=1)
    assert result["out_of_fold"]["images"] == 20 * len(COLOURS) and result["accuracy"]["mean"] > 0.9
    assert result["recipe"]["image_size"] == 48 and not [each for each in (tmp_path / "run").iterdir() if each.is_dir()]


def test_the_head_is_the_logistic_regression_of_scikit_learn(vit):
    classifier = Classifier.build(ClassifierRecipe(model=str(vit)), Classes([*"abc"], [*"abc"]), True)
    draws = torch.Generator().manual_seed(0)
    targets = torch.arange(300) % 3
    features = 5 + 3 * (torch.randn(300, 64, generator=draws) + 0.3 * torch.randn(3, 64, generator=draws)[targets])
    linear_probe.fit_last_layer(classifier, (features, targets), (features, targets), torch.nn.CrossEntropyLoss(), 0.01)
    scaled = ((features - features.mean(0)) / features.std(0, correction=0).mean()).numpy()
    expected = (
        LogisticRegression(C=1 / (0.01 * 300), tol=1e-8, max_iter=1000).fit(scaled, targets).predict_proba(scaled)
    )
    np.testing.assert_allclose(linear_probe.logits(classifier, features).softmax(1), expected, atol=3e-3)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ({"time": "8"}, "not a time limit"),
        ({"tune": "last:0"}, "--tune must be"),
        ({"tune": "last:7"}, "has 6"),
        ({"tune": "last:7", "time": None}, "has 6"),
        ({"augment": "sideways"}, "augment must be one of"),
        ({"epoch": 3}, "no keyword"),
        ({"lr": -1}, "above 0"),
    ],
)
def test_mistakes_are_named_before_the_folder_is_made(train, tmp_path, flags, cause):
    with pytest.raises(UserError, match=cause):
        train(**flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_pretrained_transformer_learns_the_weeds(weeds, tmp_path):
    """It downloads the model."""
    lines = (weeds / "fold0" / "train.csv").read_text().splitlines()
    (tmp_path / "few.csv").write_text("\n".join(lines[:1] + lines[1::4]))
    flags = {"model": planner.SMALL, "time": "1h", "tune": "head", "image_size": 168}
    model = oxteam.vision.train(weeds / "images", labels=tmp_path / "few.csv", out=tmp_path / "run", **flags)
    assert len(model.classes) == 9
    assert json.loads((tmp_path / "run" / "result.json").read_text())["val"]["accuracy"] > 0.6


def test_plain_attention_gives_the_fused_gradient_and_is_used_only_where_it_is_faster():
    torch.manual_seed(0)
    network, images = timm.create_model("test_vit", img_size=48), torch.randn(4, 3, 48, 48)
    attention = network.blocks[0].attn

    def gradient(in_16_bits):
        with torch.autocast("cpu", torch.bfloat16, enabled=in_16_bits):
            return torch.autograd.grad(network(images).float().square().sum(), attention.qkv.weight)[0]

    with backbones.fastest_attention(network):
        exact = gradient(False)
        assert attention.fused_attn
        assert (gradient(True) - exact).norm() < 0.03 * exact.norm() and not attention.fused_attn
    assert attention.fused_attn and not attention._forward_pre_hooks
