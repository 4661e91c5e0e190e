"""Coefficients against statsmodels, descriptions against pandas, and the figures of a report."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from commands import invoke
from federations import (
    by_features,
    by_samples,
    cut,
    people,
    read_csv,
    sent_by,
    serving,
    train,
    write_csv,
)
from scipy.special import expit

from oxteam.federate import figures
from oxteam.federate.tasks import LabelTask

FORMULA = "y ~ x0 + x1 + x3 + town"
NAMES = {"Intercept": ("(intercept)", ""), "town[T.Oslo]": ("town", "oslo"), "town[T.Tromsø]": ("town", "tromsø")}


def towns(kind):
    """Only one of the sites has Oslo."""
    table, random = people(900, kind), np.random.default_rng(0)
    town = np.where((table["x0"] > 0.9) & (random.random(900) < 0.5), "Oslo", random.choice(["Bergen", "Tromsø"], 900))
    return cut(table, "x0 x1 x3 y") | {"town": town}


def coefficients(run, party):
    table = pd.read_csv(run / "parties" / party / "coefficients.csv", dtype={"class": str, "level": str})
    return table.assign(level=table.level.fillna("").str.lower()).set_index(["column", "level"])


@pytest.mark.parametrize(
    ("kind", "sites", "settings"),
    [
        ("two", 3, {}),
        ("number", 3, {}),
        ("two", 3, {"secure_aggregation": True}),
        ("number", 1, {}),
        ("two", 2, {"algorithm": "fedavg"}),
    ],
)
def test_by_samples_every_figure_equals_pooled_statsmodels(tmp_path, kind, sites, settings):
    train(by_samples(table := towns(kind), sites), tmp_path, l2=0, holdout=0, **settings)
    pooled = (
        smf.logit(FORMULA, pd.DataFrame(table)).fit(disp=0)
        if kind == "two"
        else smf.ols(FORMULA, pd.DataFrame(table)).fit()
    )
    found = coefficients(tmp_path, "clinic0")
    assert list(found) == ["task", "class", "estimate", "std_error", "low", "high", "p"]
    expected = pd.concat([pooled.params, pooled.bse, pooled.conf_int(), pooled.pvalues], axis=1)
    ours = found.loc[[NAMES.get(name, (name, "")) for name in expected.index]].iloc[:, 2:]
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-9)
    assert found.loc["town", "bergen"].estimate == 0 and len(found) == 7
    assert "standard error</th>" in (tmp_path / "parties/clinic0/report.html").read_text()


def test_several_classes_are_each_against_the_first(tmp_path):
    train(by_samples(table := cut(people(900, "many"), "x0 x1 y")), tmp_path, l2=0, holdout=0)
    pooled, found = smf.mnlogit("y ~ x0 + x1", pd.DataFrame(table)).fit(disp=0), coefficients(tmp_path, "clinic1")
    assert list(found["class"]) == [*"111222"]
    np.testing.assert_allclose(
        found[["estimate", "std_error"]].T, [pooled.params.T.stack(), pooled.bse.T.stack()], rtol=1e-5
    )


def test_collinear_columns_get_no_estimate_and_the_others_keep_theirs(tmp_path):
    table = cut(people(), "x0 x1 y")
    train(by_samples(table | {"twice": 2 * table["x1"]}), tmp_path, l2=0, holdout=0)
    found = coefficients(tmp_path, "clinic0").droplevel("level")
    assert found.estimate.isna().to_dict() == {"(intercept)": False, "twice": True, "x0": False, "x1": True}
    assert found.std_error["x0"] == pytest.approx(
        smf.logit("y ~ x0 + x1", pd.DataFrame(table)).fit(disp=0).bse["x0"], rel=1e-5
    )


def test_by_features_the_coefficients_are_in_own_units_and_the_report_says_why_they_have_no_errors(tmp_path):
    train(by_features(table := people()), tmp_path, l2=0, holdout=0)
    pooled = smf.logit("y ~ x0 + x1 + x2 + x3 + x4 + x5", pd.DataFrame(table)).fit(disp=0)
    bank, shop = (coefficients(tmp_path, party) for party in ("bank", "shop"))
    assert (abs(np.append(bank.estimate, shop.estimate[1:]) - pooled.params) < 0.05 * pooled.bse).all()
    assert bank.estimate.iloc[0] == shop.estimate.iloc[0] and bank.std_error.isna().all()
    assert "products of different parties" in (tmp_path / "parties/shop/report.html").read_text()


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        ({}, {}, "give --l2 0"),
        (
            {"town": np.array(["Oslo"] * 2 + ["Bergen"] * 598)},
            {"l2": 0, "log": True},
            "fewer than 5 rows in a level of 'town'",
        ),
        ({"y": (people()["x1"] > 0).astype(int)}, {"l2": 0, "rounds": 20}, "separate the classes"),
    ],
)
def test_standard_errors_are_left_out_with_the_reason(tmp_path, change, settings, reason):
    train(by_samples(cut(people(), "x0 x1 y") | change), tmp_path, holdout=0, **settings)
    assert reason in json.loads((tmp_path / "parties/clinic0/result.json").read_text())["no_standard_errors"]
    assert coefficients(tmp_path, "clinic0").std_error.isna().all()
    assert "log" not in settings or "derivatives" not in [
        one["kind"] for at in "012" for one in sent_by(tmp_path, f"clinic{at}")
    ]


def test_describe_equals_pandas_and_holds_back_what_few_rows_have(tmp_path):
    table = pd.DataFrame(towns("two")).assign(site=np.arange(900) % 2, rare=np.nan)
    table.loc[::7, "x1"], table.loc[0, ["rare", "town"]] = np.nan, (187.0, "Kirkenes")
    files = [
        write_csv(tmp_path / f"s{site}.csv", own.drop(columns="site").to_dict("list"))
        for site, own in table.groupby("site")
    ]
    printed = invoke("federate", "describe", *files, "--out", tmp_path / "out", "--log")
    found = {(row["column"], row["level"], row["site"]): row for row in read_csv(tmp_path / "out/description.csv")}
    for site, own in {"s0": table[table.site == 0], "s1": table[table.site == 1], "(pooled)": table}.items():
        figures = [float(found["x1", "", site][key]) for key in ("count", "missing_share", "mean", "sd")]
        np.testing.assert_allclose(figures, [own.x1.count(), own.x1.isna().mean(), own.x1.mean(), own.x1.std()])
        assert int(found["town", "oslo", site]["count"]) == (own.town == "Oslo").sum()
    assert ("rare", "(too few rows)", "s0") in found and "(pooled)" in printed
    (told,) = (one["fields"]["columns"] for one in sent_by(tmp_path / "out", "s0") if one["kind"] == "describe")
    assert told["rare"] == {} and "kirkenes" not in told["town"]["levels"] and "id" not in told


def test_a_served_description_reaches_each_party(tmp_path):
    sites = by_samples(people(), 2)
    with serving(tmp_path, sites, describe=True) as coordinator:
        joined = [coordinator.join(name, table) for name, table in sites.items()]
        assert [party.result() for party in joined] == [coordinator.outcome.result()] * 2
    assert read_csv(tmp_path / "parties/clinic0/description.csv") == read_csv(tmp_path / "description.csv")


def test_the_interval_of_auc_covers_and_calibration_is_a_logistic_regression():
    random, task, covered = np.random.default_rng(0), LabelTask("y", ("0", "1")), 0
    for _ in range(400):
        events = 1.0 * (np.arange(120) < 25)[:, None]
        found = figures.full(task, outputs := random.normal(size=(120, 1)) + 1.5 * events, events, 5)
        covered += found["auc_low"] < 0.85558 < found["auc_high"]  # the normal distribution at 1.5 / sqrt(2)
    assert 370 <= covered <= 392
    slope = smf.logit("y ~ z", pd.DataFrame({"y": events[:, 0], "z": outputs[:, 0]})).fit(disp=0).params["z"]
    assert (found["calibration_slope"], found["observed_over_expected"]) == pytest.approx(
        (slope, 25 / expit(outputs).sum())
    )


def test_no_auc_is_reported_from_one_event(tmp_path):
    table = people()
    table["y"][500:] = [1] + [0] * 99
    (own,) = train(by_features(table), tmp_path, holdout="last:100", log=True)["figures"]
    assert own["events"] == {"0": 99, "1": 1} and "auc" not in own["joint"] | own["alone"]
    (told,) = sent_by(tmp_path, "bank")[-2]["fields"]["figures"]
    assert told == {"party": "bank", "task": "y", "rows": 100, "alone": {}, "joint": {}, "note": "too few rows"}
    assert "too few rows" in (tmp_path / "parties/shop/report.html").read_text()


@pytest.mark.parametrize("algorithm", ["admm", "sgd"])
def test_protected_labels_give_calibrated_probabilities_and_figures_in_range(tmp_path, monkeypatch, algorithm):
    """Few rows and many columns that nearly separate the classes, where unbiased targets drive the weights up."""
    random = np.random.default_rng(0)
    x = random.normal(size=(2400, 30)) + random.normal(size=(2400, 1))
    y = (x.sum(axis=1) / 8 + random.logistic(size=2400) > 0).astype(int)
    columns = {"id": np.arange(2400)} | {f"x{at}": x[:, at] for at in range(30)}
    bank, shop = cut(columns, " ".join(list(columns)[1:16])) | {"y": y}, cut(columns, " ".join(list(columns)[16:]))
    monkeypatch.setattr("oxteam.federate.party.training.derive", lambda *_: bytes(32))  # the same noise in every run
    (own,) = train({"bank": bank, "shop": shop}, tmp_path, label_epsilon=1, holdout="last:2000", algorithm=algorithm)[
        "figures"
    ]
    assert own["joint"]["log_loss"] < 0.4 and 0.6 < own["joint"]["calibration_slope"] < 1.7
    (told,) = json.loads((tmp_path / "result.json").read_text())["figures"]
    assert figures.in_range(told["joint"]) and bool(told["joint"]) != ("note" in told)
