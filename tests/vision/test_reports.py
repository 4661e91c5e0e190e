"""What a run writes beside its model, from scores that the tests choose."""

import csv
import json
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from browsers import chromium
from PIL import Image
from sklearn import metrics as reference

from oxteam.report import plots
from oxteam.train.result import Result
from oxteam.vision import report
from oxteam.vision.calibration import Calibration
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import Classes, DataSplits, Split
from oxteam.vision.outcome import Outcome
from oxteam.vision.recipe import ClassifierRecipe
from oxteam.vision.results import write_results
from oxteam.vision.run_setup import ClassifierOptions, prepare, prepare_folder
from oxteam.vision.scores import Scores

NAMES = ["=1+1", "<i>lantana</i>", "Ziziphus_mauritiana_(Chinee_apple)_seedlings", *"defghijk", "untested"]
TINY = ClassifierRecipe("test_resnet", pretrained=False, image_size=32, lr=0.01)


def table(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def text_of(out):
    return " ".join(re.sub(r"<[^>]*>", " ", (out / "report.html").read_text("utf-8")).split())


def pictures(folder, targets):
    folder.mkdir()
    paths = [folder / f"{folder.name}{at}.png" for at in range(len(targets))]
    for path in paths:
        Image.new("RGB", (4, 4), (40, 170, 60)).save(path)
    return Split(paths, targets)


def write(out, splits, outcome):
    recipe = replace(TINY, multi_label=splits.classes.multi_label)
    classifier = Classifier.build(recipe, splits.classes, load_weights=False)
    classifier.config = replace(classifier.config, scale=splits.scale)
    classifier.save(out)
    summary = write_results(out, classifier, recipe, splits, outcome)
    assert json.loads((out / "result.json").read_text("utf-8")) == summary
    return summary


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A model four times too sure of itself. The commonest class is 1 in training, and 0 in the test."""
    folder, draws = tmp_path_factory.mktemp("scored"), torch.Generator().manual_seed(0)

    def part(name):
        logits = 3 * torch.randn(400, len(NAMES), generator=draws) + torch.tensor([3, *[0] * 10, -99])
        targets = torch.multinomial(logits.softmax(1), 1, generator=draws)[:, 0].tolist()
        return pictures(folder / name, targets), Scores(4 * logits, logits)

    (val, of_val), (test, of_test) = part("val"), part("test")
    train = pictures(folder / "train", [*range(len(NAMES))] * 8 + [1] * 4)
    return DataSplits(Classes(NAMES, NAMES), train, val, test), Outcome(Result(), None, of_val, of_test)


@pytest.fixture(scope="module")
def finished(scored, tmp_path_factory):
    """No step was taken. Training image 3 was not audited, and image 5 looks like class 1."""
    (splits, outcome), out = scored, tmp_path_factory.mktemp("finished")
    features = F.one_hot(torch.tensor(splits.train.targets)).float()
    features[5] = features[1]
    rows = [row for row in reversed(range(len(features))) if row != 3]
    return out, write(out, splits, replace(outcome, frozen_features=features[rows], frozen_rows=rows))


def test_calibration_is_saved_and_changes_only_the_calibration_error(scored, finished):
    (splits, outcome), (out, summary) = scored, finished
    assert Calibration.load(out).temperature == summary["calibration"]["temperature"] == pytest.approx(4, rel=0.15)
    logits, targets = outcome.test.logits, torch.tensor(splits.test.targets)
    assert logits.softmax(1).amax(1).mean() - summary["test"]["accuracy"] > 0.2
    assert summary["ece"]["test"] < 0.08 and summary["ece"]["val"] < 0.08
    assert summary["test"]["log_loss"] == pytest.approx(float(F.cross_entropy(logits, targets)))


def test_every_mistake_is_in_the_table_and_the_page(scored, finished):
    (splits, outcome), (out, _) = scored, finished
    rows, page = table(out / "mistakes.csv"), (out / "report.html").read_text("utf-8")
    cells = ["'=1+1", *NAMES[1:]]
    for kind, split, scores in (("test", splits.test, outcome.test), ("validation", splits.val, outcome.val)):
        answers = zip(split.paths, split.targets, scores.logits.argmax(1).tolist(), strict=True)
        wrong = {str(path): (cells[label], cells[answer]) for path, label, answer in answers if label != answer}
        ours = [row for row in rows if row["split"] == kind]
        assert {row["file"]: (row["true_label"], row["predicted_label"]) for row in ours} == wrong
        assert len(ours) == len(wrong) > 100
        assert ours == sorted(ours, key=lambda row: -float(row["confidence"]))
        assert [f"/{path.name}</td>" in page for path in split.paths] == [str(path) in wrong for path in split.paths]
    assert page.count("data:image/jpeg") == report.MOST_PICTURES + 1  # and one suspect
    assert "<i>" not in page


def test_the_baseline_guesses_the_commonest_class_of_training(scored, finished):
    (splits, _), (out, summary) = scored, finished
    share = splits.test.targets.count(1) / 400
    assert summary["baseline"]["test"] == share < splits.test.targets.count(0) / 400
    assert f"{share:.1%} test accuracy of always guessing the commonest class, &lt;i&gt;lantana" in text_of(out)


def test_a_class_with_no_test_images_gets_dashes(finished):
    assert "untested 0 - - -" in text_of(finished[0])


def test_suspect_labels_name_the_right_files(scored, finished):
    (splits, _), (out, summary) = scored, finished
    first, *others = rows = table(out / "suspect_labels.csv")
    assert [*first.values()][:3] == [str(splits.train.paths[5]), NAMES[5], NAMES[1]]
    assert all(row["given_label"] == row["suggested_label"] for row in others)
    assert {row["file"] for row in rows} == {str(path) for path in splits.train.paths} - {str(splits.train.paths[3])}
    assert summary["label_audit"] == {"images": 99, "suspects": 1}
    assert "labelled f looks like &lt;i&gt;lantana&lt;/i&gt; train5.png" in text_of(out)
    assert "Of the 100 training images, 99 were checked" in text_of(out)


def test_on_a_phone_the_matrix_keeps_its_row_names(finished):
    with chromium() as browser, browser.new_page(viewport={"width": 375, "height": 667}) as page:
        page.goto((finished[0] / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert page.locator(".matrix").evaluate("it => (it.parentNode.scrollLeft = 9999, it.parentNode.scrollLeft)") > 0
        on_top = """it => {
            it.scrollIntoView({block: "center", inline: "nearest"});
            it.closest(".wide").scrollLeft = 9999;
            const box = it.getBoundingClientRect();
            return document.elementFromPoint(box.left + 2, box.top + 9) === it && box.right < innerWidth / 2;
        }"""
        assert [name.evaluate(on_top) for name in page.locator(".matrix tbody th div").all()] == [True] * len(NAMES)


def test_a_paused_run_with_a_plan(scored, finished, tmp_path, monkeypatch):
    drawn, line_plot = [], plots.line_plot
    monkeypatch.setattr(plots, "line_plot", lambda *arguments: (drawn.append(arguments), line_plot(*arguments))[1])
    points = (120, "head", 0.5), (240, "tuning", 0.6), (300, "tuning", 0.7)
    record = {
        "plan": {"seconds": 600, "text": "Tuning <b>4</b> blocks.", "repeat": "--tune last:4 --epochs 3"},
        "timeline": [dict(zip(("seconds", "stage", "val_accuracy"), point, strict=True)) for point in points],
        "seconds": 301,
    }
    (tmp_path / "suspect_labels.csv").write_text("of an earlier command")
    summary = write(tmp_path, scored[0], replace(scored[1], test=None, paused=True, record=record))
    assert summary["paused"] and summary["test"] is None and summary["plan"] == record["plan"]
    page = text_of(tmp_path)
    for words in ("is paused", "--resume", "Tuning &lt;b&gt;4", "--tune last:4 --epochs 3", "did not check"):
        assert words in page and words not in text_of(finished[0])
    [(curves, unit, _)] = drawn
    assert (curves[0].x, curves[0].y, unit) == ([2, 4, 5], [0.5, 0.6, 0.7], "minutes")
    assert 'alt="Accuracy against time"' in (tmp_path / "report.html").read_text("utf-8")
    assert not (tmp_path / "suspect_labels.csv").exists()


def test_several_labels(tmp_path):
    train = pictures(tmp_path / "train", [(0.0, 0.0)] * 9 + [(1.0, 0.0), (0.0, 1.0), (1.0, 1.0)] * 6)
    val = pictures(tmp_path / "val", [(1.0, 1.0), (0.0, 0.0), (1.0, 0.0), (0.0, 1.0)])
    logits, features = torch.tensor([[5.0, -5], [-1, 1], [3, -3], [-3, 3]]), torch.tensor(train.targets)
    features[0] = 1
    splits = DataSplits(Classes(["a", "b"], ["a", "b"], True), train, val, Split([], []))
    outcome = Outcome(Result(), None, Scores(logits, logits), None, False, features, [*range(len(train))])
    summary = write(tmp_path, splits, outcome)
    figures = summary["val"]
    assert (figures["accuracy"], summary["baseline"]["val"]) == (0.5, 0.25)
    assert figures["macro_f1"] == pytest.approx(reference.f1_score(val.targets, logits > 0, average="macro"))
    wrong = [(row["true_label"], row["predicted_label"]) for row in table(tmp_path / "mistakes.csv")]
    assert wrong == [("a;b", "a"), ("", "b")]
    assert [*table(tmp_path / "suspect_labels.csv")[0].values()][:3] == [str(train.paths[0]), "", "a;b"]
    assert "average precision" in text_of(tmp_path) and "Confusion" not in text_of(tmp_path)


def test_overwrite_discards_the_tables(photos, tmp_path):
    for name in ("mistakes.csv", "suspect_labels.csv"):
        (tmp_path / name).write_text("file")
    prepare_folder(prepare(Sources(photos), {}, ClassifierOptions(tmp_path, overwrite=True)).options)
    assert not list(tmp_path.glob("*.csv"))
