"""Ordinary tables: how they are read and scored, how their people are matched, and sites that disagree."""

import json

import numpy as np
import pytest
from federations import by_samples, central_objective, cut, people, score, standardised, train, write_csv

from oxteam import UserError

TABLE = people(400)
LEAST = central_objective(standardised(TABLE), TABLE["y"])[0]
BANK, SHOP = cut(TABLE, "x0 x1 x2 y"), cut(TABLE, "x3 x4 x5")
ORDER = np.random.default_rng(1).permutation(400)
SEX = np.array(["F", "M"])[ORDER % 2]


def renamed(table, name, rows=slice(None)):
    return {name if key == "id" else key: values[rows] for key, values in table.items() if name or key != "id"}


def test_each_party_is_shown_its_readings_and_dates_and_words_are_learnt_from(tmp_path, capsys):
    joined = np.datetime64("2020-01-01T00:00:00") + (TABLE["x3"] * 1e4).astype("timedelta64[s]")
    notes = [f"seen {'twice with fever' if y else 'once and well'} visit{row}" for row, y in enumerate(TABLE["y"])]
    shop = {"id": TABLE["id"], "Joined": joined.astype(str), "email": np.char.add(TABLE["id"], "@example.org")}
    data = {"bank": cut(TABLE, "x0 y"), "shop": write_csv(tmp_path / "shop.csv", shop)}
    least = central_objective(standardised(TABLE, "x0 x3"), TABLE["y"])[0]
    assert train(data, tmp_path / "dates", holdout=0, progress=True)["objective"] == pytest.approx(least, abs=1e-4)
    said = capsys.readouterr().err
    assert said.index("shop: Joined: dates from 20") < said.index("Layout") and "shop: email: LEFT OUT" in said
    assert "bank: y: the label, the classes 0, 1" in said

    sites = by_samples(cut(TABLE, "x0 y") | {"notes": np.array(notes)}, 2)
    assert [entry["joint"]["auc"] for entry in train(sites, tmp_path / "words")["figures"]] == [1, 1]


def test_a_class_may_be_spelt_as_a_missing_value(tmp_path):
    for name, classes, settings in (("codes", ["EU", "NA"], {}), ("named", ["?", "Europe"], {"categorical": "y"})):
        result = train({"one": TABLE | {"y": np.array(classes)[TABLE["y"]]}}, tmp_path / name, holdout=0, **settings)
        assert f"({', '.join(classes)}): one (400 training rows)" in result["layout"]


def test_scoring_reads_as_training_did_and_counts_what_is_new(tmp_path, capsys):
    pay = (50_000 + 9_000 * standardised(TABLE, "x0")[:, 0]).round()
    pay[0] = 1_234_567
    german = {
        "pay": [f"{one:,.0f}".replace(",", ".") for one in pay],
        "zip": np.array(["01067", "80331"])[ORDER % 2],
        "y": TABLE["y"],
    }
    train({"one": write_csv(tmp_path / "one.csv", german, delimiter=";")}, tmp_path)
    new = {"pay": ["46.077", "46.077", "46.077", "9"], "zip": ["80331", "80331", "10115", "80331"]}
    plain = {"pay": [46077, 46077, 46077, 9], "zip": new["zip"]}
    found = score(tmp_path, {"one": write_csv(tmp_path / "new.csv", new, delimiter=";")})
    assert "zip has a category that is unseen, or was too rare to learn, in 1 row" in capsys.readouterr().err
    assert found == score(tmp_path, {"one": plain})
    score(tmp_path, {"one": plain | {"pay": [1, 2, 9e6, 9e7]}})
    assert "pay is far outside the training's range in 2 rows" in capsys.readouterr().err


def test_a_column_that_is_named_as_ids_are_is_matched_by(tmp_path):
    data = {"bank": renamed(BANK, "Patient_ID"), "shop": renamed(SHOP, "patient_id", ORDER)}
    result = train(data, tmp_path, holdout=0)
    assert result["matches"][0]["by"] == "id" and result["objective"] == pytest.approx(LEAST, abs=1e-4)
    with pytest.raises(UserError, match="matched by id, but bank, shop now has no column of ids"):
        score(tmp_path, {"bank": renamed(BANK, "who"), "shop": renamed(SHOP, "who", ORDER)})


def test_ids_that_only_one_table_seems_to_have_leave_the_match_to_position(tmp_path):
    result = train({"bank": renamed(BANK, "patient_id"), "shop": renamed(SHOP, None)}, tmp_path, holdout=0)
    assert (
        result["objective"] == pytest.approx(LEAST, abs=1e-4) and "matched by their position" in result["warnings"][0]
    )


def test_a_composite_key_matches_across_case_accents_spaces_and_date_spellings(tmp_path):
    born = (np.datetime64("1950-01-01") + 37 * (np.arange(400) // 2)).astype(object)
    bank = renamed(BANK, None) | {"name": np.array(["José Müller", "Anne-Marie Strøm"] * 200), "born": born.astype(str)}
    shop = renamed(SHOP, None) | {"name": np.array([" JOSE  MULLER", "annemarie strom"] * 200)}
    shop["born"] = np.array([f"{day.month}/{day.day}/{day.year}" for day in born])
    data = {"bank": bank, "shop": renamed(shop, None, ORDER)}
    assert train(data, tmp_path, id_column=["name", "born"], holdout=0)["objective"] == pytest.approx(LEAST, abs=1e-4)
    assert score(tmp_path, data)[0]["id"] == "José Müller | 1950-01-01"


OTHERS = people(400, seed=1)


@pytest.mark.parametrize(
    ("one", "two", "message"),
    [
        (
            cut(TABLE, "x0 x1 x2 y"),
            cut(OTHERS, "x0 x1 x3 y"),
            "match by id do not seem to be the same people.*--split samples",
        ),
        (cut(TABLE, "x0 y"), cut(OTHERS, "x3 y"), "no better than by chance in y"),
        (
            renamed(BANK, None) | {"sex": SEX},
            renamed(SHOP | {"sex": SEX}, None, ORDER),
            "match by position .* in sex. Give --id-column",
        ),
        (
            renamed(BANK, None) | {"who": np.arange(400)},
            renamed(SHOP, None, ORDER) | {"who": ORDER},
            "in who. Give --id-column",
        ),
        (renamed(BANK, "account_id"), renamed(SHOP, "order_id"), "ids in 'account_id', and two in 'order_id'"),
    ],
)
def test_an_implausible_match_stops_the_run(tmp_path, one, two, message):
    with pytest.raises(UserError, match=message):
        train({"one": one, "two": two}, tmp_path)


def test_hospitals_that_number_their_patients_alike_both_train_when_kept_apart(tmp_path):
    result = train({"one": cut(TABLE, "x0 x1 y"), "two": cut(OTHERS, "x0 x3 y")}, tmp_path, split="samples", holdout=0)
    assert "one (400 training rows), two (400 training rows)" in result["layout"]


def test_only_a_shared_column_that_differs_on_matched_rows_is_warned_of(tmp_path):
    both = {"sex": SEX, "age": 20.0 + ORDER % 60}
    data = {
        "bank": BANK | both | {"score": TABLE["x0"]},
        "shop": renamed(SHOP | both | {"score": TABLE["x3"]}, "id", ORDER),
    }
    warnings = train(data, tmp_path, rounds=2)["warnings"]
    assert [warning.split("'")[1] for warning in warnings if "matched rows" in warning] == ["score"]


@pytest.mark.parametrize("secure", [False, True])
def test_sites_with_other_units_or_spellings_are_warned_of(tmp_path, capsys, secure):
    glucose = 100 + 20 * standardised(TABLE, "x1")[:, 0]
    sites = by_samples(cut(TABLE, "x0 x3 y") | {"glucose": glucose, "sex": SEX})
    assert not train(sites, tmp_path / "alike", rounds=2, secure_aggregation=secure)["warnings"]
    odd = sites["clinic1"]
    odd |= {"glucose": odd["glucose"] / 18, "sex": np.where(odd["sex"] == "F", "female", "male")}
    warnings = train(sites, tmp_path / "unlike", rounds=2, secure_aggregation=secure)["warnings"]
    assert {warning.split("'")[1] for warning in warnings} == {
        "glucose",
        "sex",
    } and "glucose" in capsys.readouterr().err
    assert len(json.loads((tmp_path / "unlike/parties/clinic1/result.json").read_text())["warnings"]) == 2
