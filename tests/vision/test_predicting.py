"""`oxteam predict` with its flags, weed maps, and `oxteam.vision.load`."""

import csv
import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from commands import refusal, run, succeed
from photos import COLOURS, make_photos
from PIL import Image

import oxteam
from oxteam.vision.calibration import Calibration
from oxteam.vision.classifier import Classifier
from oxteam.vision.maps.overlay import colour_of
from oxteam.vision.scores import Scores

NAMES = list(COLOURS)
STRIPES = np.broadcast_to((np.arange(44) // 4 % 2 * 255).astype(np.uint8)[:, None, None], (44, 44, 3)) * np.uint8(
    [1, 0, 1]
)


@pytest.fixture(scope="module")
def trained(photos, team_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    tiny = "--model", "test_resnet", "--no-pretrained", "--image-size", 32, "--batch-size", 16, "--epochs", 10
    val = make_photos(folder / "val", each=40, seed=1)
    succeed("train", photos, "--val", val, *tiny, "--out", folder / "run", in_process=True, team=team_of(1))
    return folder / "run"


def predict(*words, **options):
    done = succeed("predict", *words, in_process=True, **options)
    return list(csv.DictReader(done.stdout.splitlines())), done.stderr


def plain_logits(run, paths):
    network = timm.create_model(f"local-dir:{run}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        return network(torch.stack([transform(Image.open(path)) for path in paths]))


def test_top_gives_calibrated_probabilities_and_a_run_without_calibration_its_own(trained, photos, tmp_path):
    paths = sorted(photos.rglob("*00.jpg"))
    temperature = json.loads((trained / "result.json").read_text())["calibration"]["temperature"]
    assert abs(temperature - 1) > 0.1
    shutil.copytree(trained, tmp_path / "old", ignore=shutil.ignore_patterns("calibration.*"))
    for folder, divisor in ((trained, temperature), (tmp_path / "old", 1)):
        rows, notes = predict(folder, *paths, "--top", 9)
        assert ("no calibration" in notes) == (divisor == 1)
        chances, order = (plain_logits(folder, paths) / divisor).softmax(1).sort(descending=True)
        for row, expected, ranks in zip(rows, chances.tolist(), order, strict=True):
            assert len(row) == 8
            assert [row[f"label{end}"] for end in ("", "_2", "_3")] == [NAMES[at] for at in ranks]
            assert [float(row[f"confidence{end}"]) for end in ("", "_2", "_3")] == pytest.approx(expected, abs=2e-4)


def test_flags_are_counted_and_have_a_column_only_with_top(trained, photos, tmp_path, team_of):
    Image.fromarray(STRIPES).save(strange := tmp_path / "stripes.png")
    rows, notes = predict(trained, strange)
    assert list(rows[0]) == ["file", "label", "confidence"]
    assert "1 unfamiliar" in notes and "--top 1" in notes and "--tile" not in notes
    rows, _ = predict(trained, strange, photos, "--top", 1, "--team", "lab", team=team_of(2))
    assert rows[0]["flag"] == "unfamiliar" and sum(row["flag"] == "" for row in rows[1:]) >= 54

    shutil.copytree(trained, tmp_path / "run")
    threshold = float(np.median([float(row["confidence"]) for row in rows]))
    replace(Calibration.load(trained), unsure_below=threshold + 5e-5, familiarity=None).save(tmp_path / "run")
    rows, notes = predict(tmp_path / "run", photos, "--top", 1)
    assert [row["flag"] for row in rows] == ["unsure" * (float(row["confidence"]) <= threshold) for row in rows]
    assert f"{sum(row['flag'] == 'unsure' for row in rows)} unsure" in notes


def test_a_folder_of_unread_pictures_is_reported(trained, photos, tmp_path, capsys):
    shutil.copy(photos / "soil" / "soil00.jpg", tmp_path)
    (tmp_path / "camera").mkdir()
    (tmp_path / "camera" / "a.cr2").touch()
    oxteam.vision.load(trained).predict(tmp_path)
    for notes in (capsys.readouterr().err, predict(trained, tmp_path)[1], predict(trained, tmp_path, "--tile", 40)[1]):
        assert "camera (1 file with .cr2)" in notes
    assert "is not a folder" in refusal(
        "predict", tmp_path / "no run", tmp_path, "--map", tmp_path / "maps", in_process=True
    )
    assert not (tmp_path / "maps").exists()


def test_a_model_of_several_labels(trained, photos, tmp_path):
    classifier, paths = Classifier.load(trained), sorted(photos.rglob("*00.jpg"))
    classifier.config = replace(classifier.config, multi_label=True)
    head = classifier.network.get_classifier()
    with torch.no_grad():
        head.bias -= plain_logits(trained, paths).sort(0).values[1:].mean(0)  # each class is in its own image alone
        head.weight[1], head.bias[1] = head.weight[0], head.bias[0] + 0.01  # soil goes with grass
    classifier.save(tmp_path)
    logits = plain_logits(tmp_path, paths)
    Calibration.fit(Scores(logits, logits), (logits > 0).float()).save(tmp_path)
    chances = (logits / Calibration.load(tmp_path).temperature).sigmoid()
    rows, _ = predict(tmp_path, *paths, "--top", 1)
    assert [(row["label"], row["label_1"]) for row in rows[::2]] == [("grass;soil", "soil"), ("water", "water")]
    assert rows[1]["label"] == ""
    assert [float(row["confidence_1"]) for row in rows] == pytest.approx(chances.amax(1).tolist(), abs=2e-4)

    (tmp_path / "labels.csv").write_text("file,label\ngrass00.jpg,soil;grass\nwater00.jpg,water\nsoil00.jpg,soil\n")
    done = succeed("evaluate", tmp_path, photos, "--labels", tmp_path / "labels.csv", "--json", in_process=True)
    assert json.loads(done.stdout)["accuracy"] == 2 / 3


@pytest.fixture
def field(photos, tmp_path):
    """Two rows of five tiles of 44 pixels, a part row below them, and the classes of the first eight tiles."""
    layout = [*NAMES, "water", "grass", "soil", "soil", "grass"]
    parts = [
        np.asarray(Image.open(photos / name / f"{name}0{at}.jpg").resize((44, 44))) for at, name in enumerate(layout)
    ]
    picture = Image.new("RGBA", (220, 98))
    for at, part in enumerate([*parts, STRIPES]):
        picture.paste(Image.fromarray(part), (at % 5 * 44, at // 5 * 44))
    (tmp_path / "in").mkdir()
    picture.crop((0, 0, 220, 88)).save(tmp_path / "in" / "field.png")
    return tmp_path / "in" / "field.png", layout


def test_a_map_has_a_table_an_overlay_and_each_labels_share(trained, field, monkeypatch, capsys):
    (path, layout), folder = field, field[0].parent
    monkeypatch.setattr("oxteam.vision.prediction._IMAGES_AT_ONCE", 4)
    assert "--tile 44 --map" in predict(trained, path)[1]  # the photographs have 48 x 40 pixels
    oxteam.vision.load(trained).predict(path)
    assert "--tile 44 --map" in capsys.readouterr().err

    shares, notes = predict(trained, path, "--map", folder)
    assert "tiles of 44 pixels" in notes and "left out 1 of 10 tiles" in notes
    rows = list(csv.DictReader((folder / "field-tiles.csv").read_text().splitlines()))
    assert [row["label"] for row in rows[:8]] == layout
    assert [row["flag"] for row in rows] == [""] * 8 + ["unfamiliar"]
    expected = {name: layout.count(name) / 9 for name in NAMES} | {"(unfamiliar)": 1 / 9}
    assert {row["label"]: float(row["share"]) for row in shares} == pytest.approx(expected, abs=1e-4)

    original, overlay = Image.open(path).convert("RGB"), Image.open(folder / "field-map.png")
    legend = {colour for _, colour in overlay.crop((220, 0, *overlay.size)).getcolors(9999)}
    for row in rows[:8]:
        box, colour = (x := int(row["x"]), y := int(row["y"]), x + 44, y + 44), colour_of(NAMES.index(row["label"]))
        np.testing.assert_allclose(overlay.crop(box), (np.asarray(original.crop(box), float) + colour) / 2, atol=1)
        assert colour in legend
        [alone] = oxteam.vision.load(trained).predict(original.crop(box))
        assert alone.confidence == pytest.approx(float(row["confidence"]), abs=1e-4)
    assert predict(trained, folder, "--tile", 44)[0] == rows  # and the overlay is not taken for a field


def test_pictures_of_one_name_get_a_map_each_and_bad_ones_are_skipped(trained, field, tmp_path, team_of):
    path, _ = field
    Image.open(path).save(path.with_suffix(".tif"))
    path.with_name("cut.png").write_bytes(path.read_bytes()[:2000])
    words = trained, path.parent, "--tile", 50, "--map", tmp_path / "maps", "--out", tmp_path / "all.csv"
    assert "cut.png" in refusal("predict", *words, in_process=True)
    assert "Skipping" in predict(*words, "--skip-bad", "--team", "lab", team=team_of(2))[1]
    first, second = ((tmp_path / "maps" / f"{stem}-tiles.csv").read_text() for stem in ("field", "field-2"))
    assert first.replace("field.png", "field.tif") == second
    assert (tmp_path / "all.csv").read_text() == first + second.partition("\n")[2]


def test_a_loaded_model_takes_paths_folders_images_and_arrays(trained, photos):
    model, path = oxteam.vision.load(str(trained)), photos / "soil" / "soil00.jpg"
    assert model.classes == NAMES and "test_resnet" in repr(model) and "grass, soil, water" in repr(model)
    image, array = Image.open(path), np.array(Image.open(path))
    same = [image, str(path), array, array / 255, np.stack([array] * 2), torch.tensor(array).permute(2, 0, 1)]
    answers = model.predict([*same, photos / "water"], top=2)
    assert [answer.label for answer in answers] == ["soil"] * 7 + ["water"] * 20
    assert [answer.file for answer in answers[:3]] == [None, str(path), None]
    [row], _ = predict(trained, path, "--top", 2)
    for answer in answers[:7]:
        expected = {row["label"]: float(row["confidence"]), row["label_2"]: float(row["confidence_2"])}
        assert dict(answer.top) == pytest.approx(expected, abs=1e-4)
    assert pd.DataFrame(answers)["label"].tolist() == ["soil"] * 7 + ["water"] * 20
    assert sum(dict(model.predict(path, top=None)[0].top).values()) == pytest.approx(1)
    with pytest.raises(oxteam.UserError, match="team must be"):
        model.predict(path, team=3)
    assert model.predict([]) == [] and model.predict(STRIPES)[0].unfamiliar
    for wrong, top in ((3, 1), (b"a", 1), ("", 1), ("absent.jpg", 1), (np.zeros((9, 9, 9)), 1), (path, 0)):
        with pytest.raises(oxteam.UserError):
            model.predict(wrong, top)


def test_the_package_and_the_checks_before_a_map_import_no_torch():
    code = "import sys, oxteam.vision.recipe, oxteam.vision.maps.files, oxteam.vision.saved_classes"
    assert run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"]).returncode == 0
