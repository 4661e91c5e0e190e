"""Every layout and optimiser against scikit-learn on the pooled table."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from federations import by_features, by_samples, central_objective, cut, people, score, standardised, train, weights_of
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import log_loss, roc_auc_score

from oxteam import federate
from oxteam.federate import Party


def by_labels(table):
    """Both have columns, and a third of the labels are at both."""
    third = np.arange(len(table["y"])) % 3
    bank, shop = cut(table, "x0 x1 x2"), cut(table, "x3 x4 x5")
    return {
        "bank": bank | {"y": np.where(third != 0, table["y"], np.nan)},
        "shop": shop | {"y": np.where(third != 1, table["y"], np.nan)},
    }


def mixed(table):
    """Two banks, two shops whose customers overlap, and a registry that has nothing but some of the labels."""
    south = cut(table, "x0 x1 x2", slice(250, None)) | {"y": np.append(table["y"][250:500], [np.nan] * 100)}
    return {
        "north": cut(table, "x0 x1 x2 y", slice(250)),
        "south": south,
        "east": cut(table, "x3 x4 x5", slice(300)),
        "west": cut(table, "x3 x4 x5", slice(300, None)),
        "registry": cut(table, "y", slice(450, None)),
    }


@pytest.mark.parametrize(
    ("split", "algorithm", "kind", "l1"),
    [
        (by_features, "admm", "two", 0),
        (by_features, "admm", "many", 0.03),
        (by_features, "admm", "number", 0.8),
        (by_features, "sgd", "two", 0),
        (by_features, "sgd", "many", 0),
        (by_features, "prox", "two", 0.03),
        (by_samples, "admm", "two", 0.03),
        (by_samples, "admm", "many", 0),
        (by_samples, "prox", "number", 0.8),
        (by_samples, "sgd", "two", 0),
        (by_samples, "fedavg", "number", 0),
        (by_labels, "admm", "two", 0),
        (by_labels, "prox", "two", 0.03),
        (mixed, "admm", "two", 0.03),
        (mixed, "sgd", "two", 0),
    ],
)
def test_a_convex_problem_reaches_the_central_optimum(tmp_path, split, algorithm, kind, l1):
    table = people(kind=kind)
    least, central = central_objective(standardised(table), table["y"], l1)
    result = train(data := split(table), tmp_path, algorithm=algorithm, l1=l1, holdout=0)
    assert result["converged"]
    assert result["objective"] == pytest.approx(least, abs=1e-4)
    blocks = {name: values for party in data for name, values in weights_of(tmp_path, party).items()}
    weights = np.vstack([blocks[name][:-1] for name in sorted(blocks)]).T
    expected = np.atleast_2d(central.coef_) / (table["y"].std() if kind == "number" else 1)
    np.testing.assert_allclose(weights, expected, atol=0.04)
    assert ((weights == 0) == (expected == 0)).all()
    assert (weights == 0).any() == bool(l1)


def test_new_rows_are_scored_as_the_pooled_model_would_and_partial_ones_are_marked(tmp_path):
    table = people()
    result = train(by_features(table), tmp_path, holdout=0)
    assert "split by features" in result["layout"]
    assert result["matches"] == [{"parties": ["bank", "shop"], "rows": 600, "by": "id"}]
    x = standardised(table)
    central = central_objective(x, table["y"])[1]
    new = {"bank_june": cut(table, "x0 x1 x2", slice(50)), "shop_june": cut(table, "x5 x4 x3", slice(99, 9, -1))}
    rows = score(tmp_path, new)
    assert list(rows[0]) == ["id", "status", "prediction", "p_0", "p_1"]
    assert [row["id"] for row in rows] == list(table["id"][:50])
    assert [row["status"] for row in rows] == ["partial"] * 10 + ["complete"] * 40
    x[:10, 3:] = 0  # the shop's average customer
    np.testing.assert_allclose([float(row["p_1"]) for row in rows], central.predict_proba(x[:50])[:, 1], atol=3e-3)
    assert [int(row["prediction"]) for row in rows] == [float(row["p_1"]) > 0.5 for row in rows]


def test_rows_that_lack_a_block_train_too_unless_only_complete_ones_are_wanted(tmp_path):
    table = people()
    data = {"bank": cut(table, "x0 x1 x2 y", slice(500)), "shop": cut(table, "x3 x4 x5", slice(100, None))}
    x = np.zeros((600, 7))
    x[:500, :3], x[100:, 3:6] = standardised(data["bank"], "x0 x1 x2"), standardised(data["shop"], "x3 x4 x5")
    x[100:, 6] = 1000  # so large that the penalty spares it, as it does the shop's intercept
    for name, rows, flag in (("all", slice(500), False), ("complete", slice(100, 500), True)):
        result = train(data, tmp_path / name, holdout=0, complete_rows=flag)
        assert result["matches"][0]["rows"] == 400
        assert result["objective"] == pytest.approx(central_objective(x[rows], table["y"][rows])[0], abs=1e-4)


def test_owners_of_different_label_columns_each_get_their_task(tmp_path):
    table, amount = people(), people(kind="number")["y"]
    data = {"bank": cut(table, "x0 x1 x2 y"), "shop": cut(table, "x3 x4 x5") | {"spend": amount}}
    result = train(data, tmp_path, label_column=["y", "spend"], holdout=0)
    (first, _), (second, line) = (central_objective(standardised(table), y) for y in (table["y"], amount))
    assert "features and labels" in result["layout"]
    assert result["objective"] == pytest.approx(first + second, abs=1e-4)
    rows = score(tmp_path, data)
    assert list(rows[0]) == ["id", "status", "y_prediction", "y_p_0", "y_p_1", "spend_prediction"]
    found = [float(row["spend_prediction"]) for row in rows]
    np.testing.assert_allclose(found, line.predict(standardised(table)), atol=0.1)


def test_categories_and_gaps_are_prepared_alike_by_parties_that_share_columns(tmp_path):
    table, random = people(), np.random.default_rng(0)
    town = np.where(table["x0"] > 1, "Oslo", random.choice(["Bergen", "Tromsø", "?"], 600))  # one clinic has no Oslo
    age = np.where((table["x0"] > 0) & (random.random(600) < 0.3), np.nan, table["x3"])  # and no gap
    table = {"id": table["id"], "x0": table["x0"], "age": age, "town": town, "y": np.array(["no", "yes"])[table["y"]]}
    data = by_samples(table)
    data["clinic1"] = {
        name.upper(): np.char.upper(one) if name in "town y" else one for name, one in data["clinic1"].items()
    }
    result = train(data, tmp_path, holdout=0)
    filled = np.nan_to_num((age - np.nanmean(age)) / np.nanstd(age))
    x = np.column_stack([standardised(table, "x0"), filled, np.isnan(age), pd.get_dummies(town)]).astype(float)
    least, central = central_objective(x, table["y"])
    assert result["objective"] == pytest.approx(least, abs=1e-4)
    found = [float(row["p_yes"]) for row in score(tmp_path, {"clinic0": table})]
    np.testing.assert_allclose(found, central.predict_proba(x)[:, 1], atol=0.01)


@pytest.mark.parametrize("width", [10_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_sparse_features_stay_sparse(tmp_path, width):
    """Both are too wide to form the Hessian. Dense, the wider would take 5 GB."""
    random = np.random.default_rng(0)
    columns = np.column_stack(
        [
            random.integers(0, 20, (3000, 2)),
            random.integers(20, width, (3000, 4)),
            width - 20 + random.integers(0, 20, 3000),
        ]
    )
    x = sparse.csr_matrix((np.ones(columns.size), columns.ravel(), np.arange(0, columns.size + 1, 7)))
    x.sum_duplicates()
    y = (x @ random.normal(size=x.shape[1]) > 0).astype(int)
    dump_svmlight_file(x, 2 * y - 1, str(tmp_path / "rows"), zero_based=False)
    halves = {"a": f"1-{width // 2}", "b": f"{width // 2 + 1}-{width}"}
    data = {name: Party(tmp_path / "rows", columns=half) for name, half in halves.items()}
    result = train(data, tmp_path / "run", holdout=0, l2=0.01)
    used = x[:, x.getnnz(axis=0) > 0]  # the other columns' weights are zero
    assert result["objective"] == pytest.approx(central_objective(used, y, l2=0.01)[0], abs=1e-4)


def test_the_report_compares_alone_with_joint_on_held_out_rows(tmp_path):
    table = people(1000)
    table["<b>x3</b>"] = table["x3"]
    data = {"bank": cut(table, "x0 x1 x2 y"), "shop": cut(table, "<b>x3</b> x4 x5")}
    (figures,) = train(data, tmp_path, holdout="last:300")["figures"]
    for side, x in (("alone", standardised(table, "x0 x1 x2")), ("joint", standardised(table))):
        chances = central_objective(x[:700], table["y"][:700])[1].predict_proba(x[700:])[:, 1]
        assert figures[side]["auc"] == pytest.approx(roc_auc_score(table["y"][700:], chances), abs=1e-3)
        assert figures[side]["log_loss"] == pytest.approx(log_loss(table["y"][700:], chances), abs=1e-3)
    page = (tmp_path / "parties/shop/report.html").read_text()
    assert f"{figures['alone']['auc']:.4f}" in page
    assert f"{figures['joint']['auc']:.4f}" in page
    assert "<b>x3" not in page
    assert "&lt;b&gt;x3" in page


def crossed(rows=1500):
    """No line can see the product of x3 and x4."""
    table, random = people(rows), np.random.default_rng(3)
    table["x3"], table["x4"] = random.normal(size=(2, rows))
    return table | {"y": (4 * table["x3"] * table["x4"] + table["x0"] + random.logistic(size=rows) > 0).astype(int)}


def network(inputs, outputs):
    nn = torch.nn
    return nn.Sequential(nn.Linear(inputs, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, outputs))


@pytest.mark.parametrize("model", ["mlp", network])
def test_parties_may_have_different_sub_models(tmp_path, model):
    table = crossed()
    data = by_features(table)
    data["shop"] = Party(data["shop"], model=model)
    (figures,) = train(data, tmp_path, holdout="last:500", rounds=12, staleness=0)["figures"]
    assert figures["alone"]["auc"] < 0.72 < 0.86 < figures["joint"]["auc"]
    chances = [float(row["p_1"]) for row in score(tmp_path, data)]
    assert log_loss(table["y"][1000:], chances[1000:]) == pytest.approx(figures["joint"]["log_loss"], abs=1e-4)


@pytest.mark.parametrize("algorithm", ["fedavg", "sgd"])
def test_a_shared_mlp_learns_from_all_its_holders(tmp_path, algorithm):
    table = crossed()
    data = {f"c{at}": cut(table, "x0 x3 x4 y", slice(at, 900, 3)) for at in range(3)}
    train(data, tmp_path, model="mlp", algorithm=algorithm, holdout=0, rounds=10)
    np.testing.assert_equal(weights_of(tmp_path, "c0"), weights_of(tmp_path, "c2"))
    chances = [float(row["p_1"]) for row in score(tmp_path, {"c1": cut(table, "x0 x3 x4", slice(900, None))})]
    assert roc_auc_score(table["y"][900:], chances) > 0.86


def test_shared_modules_begin_alike_and_keep_their_personal_parts(tmp_path):
    def unlike(inputs, outputs):
        module = network(inputs, outputs)
        torch.nn.init.normal_(module[0].weight)
        return module

    first, second = by_samples(crossed(300), 2).values()
    data = {"a": Party(first, model=network, personal="3"), "b": Party(second, model=unlike, personal="3")}
    train(data, tmp_path, holdout=0, rounds=2)
    ours, theirs = weights_of(tmp_path, "a"), weights_of(tmp_path, "b")
    assert (ours["block1/weights/0.weight"] == theirs["block1/weights/0.weight"]).all()
    assert (ours["block1/weights/0.weight"] != ours["block1/origin"][:192].reshape(32, 6)).any()
    assert (ours["block1/weights/3.weight"] != theirs["block1/weights/3.weight"]).any()


@pytest.mark.slow
def test_a9a_split_66_and_57_matches_the_pooled_model(tmp_path):
    folder = Path(os.environ.get("OXTEAM_DATA", "unset")) / "adult"
    if not folder.is_dir():
        pytest.skip("OXTEAM_DATA does not name a folder with adult/ in it")
    (rows := tmp_path / "rows").write_bytes((folder / "a9a").read_bytes() + (folder / "a9a.t").read_bytes())
    data = {"a": Party(rows, columns="1-66"), "b": Party(rows, columns="67-123")}
    (figures,) = federate.run(data, out=tmp_path / "run", holdout="last:16281", label_epsilon="off")["figures"]
    assert figures["alone"]["auc"] == pytest.approx(0.8854, abs=2e-4)
    assert figures["joint"]["auc"] == pytest.approx(0.9022, abs=2e-4)
    assert figures["joint"]["log_loss"] == pytest.approx(0.3242, abs=2e-4)
