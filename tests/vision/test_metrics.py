"""A classifier's figures, against scikit-learn's."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier

from oxteam.vision import metrics


def reference_ece(right, confidence):
    accuracies, confidences = calibration_curve(right, confidence, n_bins=15)
    counts = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    return np.average(abs(accuracies - confidences), weights=counts[counts > 0])


def test_calibration_error_and_baseline_of_one_label():
    draws = np.random.default_rng(0)
    targets = draws.choice(4, 500, p=[0.1, 0.6, 0.2, 0.1])
    logits = torch.tensor(2 * draws.normal(size=(500, 5)) + 2 * np.eye(5)[targets], dtype=torch.float32)
    confidence, answers = (values.numpy() for values in logits.softmax(1).max(1))
    assert metrics.ece(logits, torch.tensor(targets)) == pytest.approx(
        reference_ece(answers == targets, confidence), abs=1e-6
    )
    training = [0, 2, 2, 1]  # not the commonest of `targets`
    assert metrics.baseline(training, targets.tolist()) == DummyClassifier().fit(training, training).score(
        logits, targets
    )


def test_several_labels_with_tied_scores_and_an_absent_class():
    draws = np.random.default_rng(0)
    targets = (draws.random((300, 4)) < [0.7, 0.3, 0.1, 0]).astype(np.float32)
    logits = torch.tensor(np.round(draws.normal(size=(300, 4)) + 3 * targets - 1.5, 1) + 0.05, dtype=torch.float32)
    ours = metrics.summarise(logits, [tuple(row) for row in targets.tolist()], "abcd")
    chances = logits.sigmoid().numpy()
    answers = chances > 0.5
    assert ours["accuracy"] == reference.accuracy_score(targets, answers)
    assert ours["macro_f1"] == pytest.approx(reference.f1_score(targets, answers, average="macro"))
    assert ours["log_loss"] == pytest.approx(reference.log_loss(targets.ravel(), chances.ravel()), abs=1e-6)
    rows = [tuple(row) for row in targets.tolist()]
    assert metrics.baseline(rows, rows) == reference.accuracy_score(targets, np.tile([1, 0, 0, 0], (300, 1)))
    right, confidence = (answers == targets).ravel(), np.maximum(chances, 1 - chances).ravel()
    assert metrics.ece(logits, torch.tensor(targets)) == pytest.approx(reference_ece(right, confidence), abs=1e-6)
    theirs = reference.precision_recall_fscore_support(targets, answers, zero_division=0)
    for key, values in zip(("precision", "recall", "f1", "images"), theirs, strict=True):
        assert [each[key] for each in ours["classes"]] == pytest.approx(values)
    areas = reference.average_precision_score(targets[:, :3], logits[:, :3], average=None)
    assert [each["average_precision"] for each in ours["classes"]] == pytest.approx([*areas, 0])
    assert ours["mean_average_precision"] == pytest.approx(areas.mean())
    assert "confusion" not in ours
    assert json.loads(json.dumps(ours, allow_nan=False)) == ours


def test_no_labels_and_no_answers_still_give_numbers():
    ours = metrics.summarise(-torch.ones(2, 2), [(0.0, 0.0)] * 2, "ab")
    assert (ours["accuracy"], ours["macro_f1"], ours["mean_average_precision"]) == (1, 0, 0)


def test_a_class_with_no_images_is_a_dash_in_text_and_a_number_in_json():
    right, missed, absent = metrics.summarise(torch.eye(3)[[0, 2]], [0, 1], "abc")["classes"]
    assert absent == {"name": "c", "images": 0, "precision": 0, "recall": 0, "f1": 0}
    cells = [list(metrics.class_cells(each).values()) for each in (right, missed, absent)]
    assert cells == [["1.000"] * 3, ["0.000"] * 3, ["-"] * 3]
