"""The ranking of training labels, on made-up features."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import normalize

from oxteam.vision.data.splits import Split
from oxteam.vision.label_audit import audit, leave_one_out


def ranked(features, targets, names):
    images = Split([Path(str(row)) for row in range(len(targets))], targets)
    return audit(torch.tensor(features), images, names)


@pytest.mark.parametrize("width", [5, 60], ids=["narrow", "wider than it is long"])
def test_the_closed_form_is_refitting_without_each_row(width):
    draws = np.random.default_rng(0)
    features, wanted = draws.normal(3, size=(25, width)), np.eye(3)[draws.integers(3, size=25)]
    theirs = cross_val_predict(Ridge(0.1), normalize(features - features.mean(0)), wanted, cv=LeaveOneOut())
    ours = leave_one_out(torch.tensor(features), torch.tensor(wanted).float(), [0.1])
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_flipped_labels_come_first_though_the_features_could_memorise_them():
    draws = np.random.default_rng(0)
    true = draws.choice(4, 200, p=[0.55, 0.15, 0.15, 0.15])
    given = np.concatenate([(true[:10] + draws.integers(1, 4, 10)) % 4, true[10:]])
    first = ranked(draws.normal(size=(200, 256)) + 0.4 * draws.normal(size=(4, 256))[true], given.tolist(), "abcd")[:10]
    assert {int(each.path.name): each.suggested for each in first} == {row: "abcd"[true[row]] for row in range(10)}


def test_a_missing_and_a_spare_label_among_several():
    draws = np.random.default_rng(0)
    true = (draws.random((200, 3)) < 0.4).astype(float)
    true[:2] = [1, 1, 0]
    given = [(1.0, 0.0, 0.0), (1.0, 1.0, 1.0), *map(tuple, true[2:].tolist())]
    first = ranked(draws.normal(size=(200, 64)) + true @ draws.normal(size=(3, 64)), given, "abc")[:2]
    assert {(each.given, each.suggested) for each in first} == {("a", "a;b"), ("a;b;c", "a;b")}


def test_features_that_say_nothing():
    assert ranked(np.ones((1, 4)), [0], "ab") == ranked(np.full((4, 4), np.nan), [0, 0, 1, 1], "ab") == []
    assert np.isfinite([each.score for each in ranked(np.ones((4, 4)), [0, 0, 1, 1], "ab")]).all()
