"""Boosted trees in each layout, against scikit-learn's on the pooled table."""

import numpy as np
import pandas as pd
import pytest
from federations import PowerCut, by_samples, cut, cut_power, people, score, sent_by, serving, train
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss

from oxteam import UserError, federate
from oxteam.federate import Party
from oxteam.federate.coordinator.boosting import BoostingLoop
from oxteam.federate.party.participant import Participant

COLUMNS, TRAINING = "x0 x1 x3 x4 town", 2400


def curved(kind="two"):
    """No line fits: a product, a step in a heavy tail, a gap that tells, and categories."""
    table, random = people(3600), np.random.default_rng(3)
    x3, x4, tail = random.normal(size=(3, 3600))
    town, is_gap = random.integers(12, size=3600), random.random(3600) < 0.1
    signal = 2 * x3 * x4 + 2 * (abs(tail) < 0.5) + 1.5 * (town % 3 == 0) - 3 * is_gap - 1
    y = {
        "two": (signal + random.logistic(size=3600) > 0).astype(int),
        "many": np.digitize(signal + random.logistic(size=3600), [-1, 1]),
        "number": 50 + 10 * signal + 3 * random.normal(size=3600),
    }[kind]
    x0 = table["x0"]
    return {
        "id": table["id"],
        "x0": x0,
        "x1": np.where(is_gap, np.nan, np.exp(4 * tail)),
        "x3": x3,
        "x4": x4,
        "town": np.array([*"abcdefghijkl"])[town],
        "y": y,
    }


def losses(table, rows):
    """Of the scored test rows, and of the pooled model on them."""
    x, y = pd.DataFrame(table)[COLUMNS.split()].astype({"town": "category"}), table["y"]
    if y.dtype.kind == "f":
        pooled = (
            HistGradientBoostingRegressor(categorical_features=["town"])
            .fit(x[:TRAINING], y[:TRAINING])
            .predict(x[TRAINING:])
        )
        return [
            np.sqrt(np.mean((np.array(each, float) - y[TRAINING:]) ** 2))
            for each in ([row["prediction"] for row in rows], pooled)
        ]
    pooled = HistGradientBoostingClassifier(max_iter=40, categorical_features=["town"]).fit(x[:TRAINING], y[:TRAINING])
    ours = np.array([[row[f"p_{one}"] for one in np.unique(y)] for row in rows], float)
    return [
        log_loss(y[TRAINING:], each / each.sum(1, keepdims=True)) for each in (ours, pooled.predict_proba(x[TRAINING:]))
    ]


@pytest.mark.parametrize("kind", ["two", "many", "number"])
def test_by_samples_trees_are_as_good_as_pooled_ones(tmp_path, kind):
    table = curved(kind)
    result = train(by_samples(cut(table, f"{COLUMNS} y", slice(TRAINING))), tmp_path, model="trees", holdout=0)
    assert result["algorithm"] == "boosting"
    ours, pooled = losses(table, score(tmp_path, {"clinic2": cut(table, COLUMNS, slice(TRAINING, None))}))
    assert ours < 1.05 * pooled


def test_by_features_trees_add_up_beside_a_linear_party(tmp_path):
    table = curved()
    data = {
        "bank": Party(cut(table, "x0 town y"), model="linear"),
        "shop": cut(table, "x3 x4", slice(None, None, -1)),
        "lab": cut(table, "x1"),
    }
    (figures,) = train(data, tmp_path, model="trees", holdout="last:1200", log=True)["figures"]
    ours, pooled = losses(table, score(tmp_path, data)[TRAINING:])
    assert ours < 1.02 * pooled and ours == pytest.approx(figures["joint"]["log_loss"], abs=1e-4)
    arrays = {
        name for one in sent_by(tmp_path, "shop") if not one["kind"].startswith("blind") for name in one["arrays"]
    }
    assert arrays == {"train/0/bank", "held-out/0/bank"}


def test_secure_aggregation_and_crashes_change_no_tree(tmp_path, monkeypatch):
    sites, settings = by_samples(curved()), {"model": "trees", "rounds": 6}
    train(sites, tmp_path / "plain", **settings)
    train(sites, tmp_path / "secure", secure_aggregation=True, log=True, **settings)
    assert {array["dtype"] for one in sent_by(tmp_path / "secure", "clinic0") for array in one["arrays"].values()} == {
        "uint64"
    }

    histograms, run_round, turns = Participant._histograms, BoostingLoop.run_round, iter(range(999))

    def failing(party, request):
        return cut_power(0) if party._terms.name == "clinic1" and next(turns) == 12 else histograms(party, request)

    monkeypatch.setattr(Participant, "_histograms", failing)
    monkeypatch.setattr(BoostingLoop, "run_round", lambda loop, at: cut_power(0) if at == 4 else run_round(loop, at))
    with serving(tmp_path / "broken", sites, **settings) as coordinator:
        parties = {name: coordinator.join(name, table, timeout=30) for name, table in sites.items()}
        assert isinstance(parties["clinic1"].exception(), PowerCut)
        parties["clinic1"] = coordinator.join("clinic1", sites["clinic1"], timeout=30)
        assert isinstance(coordinator.outcome.exception(), PowerCut)
        monkeypatch.setattr(BoostingLoop, "run_round", run_round)
        federate.serve(out=tmp_path / "broken", resume=True, timeout=30, progress=False).wait()
        assert [party.result()["rounds"] for party in parties.values()] == [6] * 3
    plain, secure, broken = (
        [float(row["p_1"]) for row in score(tmp_path / run, {"clinic1": sites["clinic0"]})]
        for run in ("plain", "secure", "broken")
    )
    assert plain == broken and np.std(plain) > 0.02
    np.testing.assert_allclose(secure, plain, atol=1e-5)


@pytest.mark.parametrize(
    ("more", "settings", "message"),
    [
        ({"shop": cut(people(), "x5")}, {}, "Trees can be shared only if every party has the same columns"),
        ({}, {"epsilon": 1}, "not with trees"),
        ({}, {"quorum": 2}, "Leave out --quorum"),
        ({}, {"compress": "topk"}, "Leave out --compress"),
    ],
)
def test_what_trees_cannot_do_is_refused(tmp_path, more, settings, message):
    with pytest.raises(UserError, match=message):
        train(by_samples(cut(people(), "x0 x1 y")) | more, tmp_path, model="trees", **settings)
