"""Cross-validation's division of the images, and what it writes. test_team.py covers it on several machines."""

import csv
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

from oxteam.vision import training
from oxteam.vision.data.sources import Sources
from oxteam.vision.folds import held_out_rows
from oxteam.vision.run_setup import ClassifierOptions, prepare

TINY = {"model": "test_resnet", "pretrained": False, "image_size": 32, "tune": "head", "epochs": 1, "folds": 2}


def test_a_rare_label_is_in_every_fold_whatever_it_comes_with():
    common = [tuple(float(at >> bit & 1) for bit in range(4)) for at in range(16)]
    targets = [(*labels, 0.0) for labels in common * 5] + [(*labels, 1.0) for labels in common[:5]]
    folds = held_out_rows(targets, None, 5, seed=0)
    assert sorted(row for rows in folds for row in rows) == list(range(85))
    assert [sum(targets[row][4] for row in rows) for rows in folds] == [1] * 5


@pytest.mark.parametrize("multi_label", [False])
def test_the_figures_agree_with_the_table_of_predictions(tmp_path, team_of, multi_label):
    labels = ["a"] * 10 + ["b"] * 4 + ["a;b" if multi_label else "c"] * 6
    noise, out = np.random.default_rng(0), tmp_path / "run"
    (images := tmp_path / "images").mkdir()
    for at in range(len(labels)):
        Image.fromarray(noise.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(images / f"p{at}.png")
    (tmp_path / "t.csv").write_text("file,label\n" + "".join(f"p{at}.png,{text}\n" for at, text in enumerate(labels)))
    setup = prepare(Sources(images, tmp_path / "t.csv"), TINY | {"multi_label": multi_label}, ClassifierOptions(out))
    summary = training.train(setup, team_of(1))

    rows, mistakes = (
        [*csv.DictReader((out / name).read_text().splitlines())] for name in ("predictions.csv", "mistakes.csv")
    )
    assert Counter(row["true_label"] for row in rows) == Counter(labels)
    wrong = {row["file"] for row in rows if row["label"] != row["true_label"]}
    assert wrong and wrong == {row["file"] for row in mistakes}
    assert summary["out_of_fold"]["accuracy"] == pytest.approx(1 - len(wrong) / 20)
    true, predicted = (
        [[name in row[column].split(";") for name in summary["classes"]] for row in rows]
        for column in ("true_label", "label")
    )
    assert summary["out_of_fold"]["macro_f1"] == pytest.approx(f1_score(true, predicted, average="macro"))
    assert summary["baseline"]["out_of_fold"] == 0.5
    assert "<b>50.0%</b>accuracy of always guessing" in (out / "report.html").read_text()
