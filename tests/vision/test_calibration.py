"""Calibrated probabilities, and the thresholds of the two flags."""

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar

from oxteam import storage
from oxteam.vision.calibration import Calibration
from oxteam.vision.familiarity import Familiarity
from oxteam.vision.scores import Scores


def fit(logits, targets):
    return Calibration.fit(Scores(logits, logits), targets)


def drawn(images, multi_label):
    """True logits, and targets drawn from them."""
    torch.manual_seed(0)
    logits = 4 * torch.randn(images, 6)
    return logits, logits.sigmoid().bernoulli() if multi_label else logits.softmax(1).multinomial(1)[:, 0]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("factor", [0.1, 0.6, 5])
def test_the_temperature_is_the_one_of_least_log_loss(factor, multi_label):
    logits, targets = drawn(4000, multi_label)
    loss = F.binary_cross_entropy_with_logits if multi_label else F.cross_entropy
    best = minimize_scalar(lambda t: float(loss(logits.double() * factor / t, targets)), bounds=(0.01, 20)).x
    calibration = fit(logits * factor, targets)
    assert calibration.temperature == pytest.approx(best, rel=0.01)
    truth = logits.sigmoid() if multi_label else logits.softmax(1)
    assert (calibration.probabilities(logits * factor) - truth).abs().max() < 0.03


@pytest.mark.parametrize("images", [1, 4, 40, 400])
def test_a_perfect_validation_gives_laplaces_rule_and_not_certainty(images):
    targets = torch.arange(images) % 3
    logits = 3.0 * F.one_hot(targets, 3)
    calibration = fit(logits, targets)
    confidence = calibration.confidence(logits)
    assert 1 - float(confidence[0]) == pytest.approx(1 / (images + 2), rel=0.35)
    assert (confidence >= calibration.unsure_below).all()


def test_unsure_covers_three_in_four_validation_mistakes():
    logits, targets = drawn(2000, False)
    calibration = fit(logits, targets)
    unsure = calibration.confidence(logits) < calibration.unsure_below
    assert float(unsure[logits.argmax(1) != targets].float().mean()) == pytest.approx(0.75, abs=0.01)


def test_a_calibration_is_only_applied_to_the_weights_it_was_fitted_for(tmp_path, capsys):
    def save_model(value):
        header = {"version": 1, "multi_label": True}
        storage.write_tensors(tmp_path / "model.safetensors", {"weight": torch.tensor([value])}, header)

    logits, targets = drawn(100, True)
    save_model(1.0)
    assert torch.equal(Calibration.load(tmp_path).probabilities(logits), logits.sigmoid())
    calibration = fit(logits / 3, targets)
    calibration.save(tmp_path)
    save_model(1.0)
    assert Calibration.load(tmp_path).describe() == calibration.describe()
    assert not capsys.readouterr().err
    save_model(2.0)
    assert torch.equal(Calibration.load(tmp_path).probabilities(logits), logits.sigmoid())
    assert "belongs to other weights" in capsys.readouterr().err


def clusters(images, centres):
    targets = torch.arange(images) % len(centres)
    return centres[targets] + 0.3 * torch.randn(images, centres.shape[1]), targets


@pytest.mark.parametrize("copies", [1, 2])
def test_features_far_from_every_class_are_unfamiliar_and_one_in_a_hundred_others(copies):
    torch.manual_seed(0)
    known, unknown = torch.randn(2, 5, 32)
    features, targets = clusters(1500, known)
    familiarity = Familiarity.fit(features.repeat(copies, 1), targets.repeat(copies))
    assert familiarity.unfamiliar(clusters(500, unknown)[0]).all()
    assert 0.003 < familiarity.unfamiliar(clusters(3000, known)[0]).float().mean() < 0.02
    assert Familiarity.fit(features[:19].repeat(copies, 1), targets[:19].repeat(copies)) is None


def test_the_references_are_bounded_and_keep_a_rare_class(monkeypatch):
    monkeypatch.setattr("oxteam.vision.familiarity._MOST_IMAGES", 30)
    torch.manual_seed(0)
    common, rare = torch.randn(2, 1, 32)
    features = torch.cat([clusters(2000, common)[0], clusters(5, rare)[0]])
    familiarity = Familiarity.fit(features, (torch.arange(2005) >= 2000).long())
    assert len(familiarity.references) == 30
    assert familiarity.unfamiliar(clusters(100, rare)[0]).float().mean() < 0.3
