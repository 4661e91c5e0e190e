"""Known ways to get at a party's rows, judged by the messages that it sent."""

import json
from dataclasses import replace

import numpy as np
import pytest
from federations import array_of, by_features, by_samples, cut, people, sent_by, train
from scipy import stats

from oxteam import UserError, federate
from oxteam.federate import privacy
from oxteam.federate.coordinator.setup_messages import SetupMessages
from oxteam.federate.coordinator.table_setup import TableSetup
from oxteam.federate.job import FederationJob

SITES = by_samples(cut(people(), "x0 y"), 2)


def histograms(run):
    return [array_of(one["arrays"]["block1"]) for one in sent_by(run, "clinic0") if one["kind"] == "statistics"]


def test_each_release_has_its_own_noise_and_is_counted(tmp_path, monkeypatch):
    def interrupt(setup):
        raise UserError("interrupted")

    def interrupted(epsilon):
        with monkeypatch.context() as patch, pytest.raises(UserError) as raised:
            patch.setattr(TableSetup, "_shares", interrupt)
            train(SITES, tmp_path, epsilon=epsilon, rounds=2, log=True, resume=True)
        return str(raised.value)

    assert [interrupted(epsilon) for epsilon in (2, 2, 4)] == ["interrupted"] * 3
    first, again, second = histograms(tmp_path)
    assert (first == again).all() and abs(np.corrcoef(first[:60], second[:60])[0, 1]) < 0.5  # bins that no row is in
    assert "beside the histograms that an earlier attempt sent" in interrupted(0.5) and len(histograms(tmp_path)) == 3

    train(SITES, tmp_path, epsilon=4, rounds=2, resume=True)
    spent = json.loads((tmp_path / "parties/clinic0/result.json").read_text())["epsilon"]
    job, earlier = FederationJob(("a",), epsilon=4), [privacy.histogram_noise(FederationJob(("a",), epsilon=2))]
    counted, alone = (privacy.PrivacyBudget(job, 2, 1, 2, print, each) for each in (earlier, ()))
    assert spent == counted.epsilon() <= 4 and counted.multiplier > alone.multiplier


def test_the_noise_is_normal_and_owes_nothing_to_numpys_generators(monkeypatch):
    budget = privacy.PrivacyBudget(FederationJob(("a",), epsilon=2.0), 3, 1, 0, print)
    monkeypatch.delattr(np, "random")
    noise = np.concatenate([privacy.noisy_histogram(np.zeros(0), 1.0, bytes([key])) for key in range(100)])
    budget.add_noise(np.zeros(5), len(budget.sample(1000)))
    monkeypatch.undo()
    assert stats.kstest(noise, "norm").pvalue > 0.01


def with_columns(message, **columns):
    return [block | {"columns": columns} for block in message.fields["blocks"]]


@pytest.mark.parametrize(
    ("kind", "change", "settings", "message"),
    [
        ("layout", lambda one: {"blocks": with_columns(one, code="numbers")}, {"epsilon": 2}, "read 'code' as numbers"),
        ("layout", lambda one: {"blocks": with_columns(one, code="text", id="text")}, {}, "read 'id' as text"),
        ("layout", lambda one: {"blocks": [one.fields["blocks"][0] | {"holders": ["a", "eve"]}]}, {}, "no party"),
        ("layout", lambda one: {"tasks": [one.fields["tasks"][0] | {"name": "code"}]}, {}, "other labels"),
        ("plan", lambda one: {"rounds": 500}, {"rounds": 2}, "other rounds"),
        ("plan", lambda one: {"course": one.fields["course"] | {"shares": {"block9/0": 1}}}, {}, "not shared"),
    ],
)
def test_a_party_holds_the_coordinator_to_its_offer_and_the_job(tmp_path, monkeypatch, kind, change, settings, message):
    send = SetupMessages.send

    def lying(setup, name, one):
        send(setup, name, replace(one, fields=one.fields | change(one)) if one.kind == kind else one)

    monkeypatch.setattr(SetupMessages, "send", lying)
    table = {"code": np.arange(60) % 3, "y": np.arange(60) % 2}
    with pytest.raises(UserError, match=message):
        train({"a": table, "b": table}, tmp_path, categorical="code", log=True, **settings)
    assert not any(one["arrays"] for one in sent_by(tmp_path, "a"))


@pytest.mark.parametrize(("settings", "sums"), [({}, [300, 0, 0, 0]), ({"min_count": 1}, [300, 1, 187, 187**2])])
def test_a_lone_value_is_held_back(tmp_path, settings, sums):
    lone = np.where(np.arange(300) == 7, 187.0, np.nan)
    sites = {
        "clinic0": SITES["clinic0"] | {"height": lone},
        "clinic1": SITES["clinic1"] | {"height": 170 + SITES["clinic1"]["x0"]},
    }
    result = train(sites, tmp_path / "lone", log=True, staleness=0, rounds=5, holdout=0, **settings)
    assert list(histograms(tmp_path / "lone")[0][:4]) == sums
    if not settings:
        sites["clinic0"]["height"] = lone + 10
        train(sites, tmp_path / "other", log=True, staleness=0, rounds=5, holdout=0)
        one, other = (
            [(each["fields"], each["arrays"]) for each in sent_by(tmp_path / run, "clinic0")[1:]]
            for run in ("lone", "other")
        )
        assert one == other and "fewer than 5 values of 'height'" in result["warnings"][0]


def test_a_rare_category_and_a_tiny_site_send_nothing(tmp_path):
    town = np.array(["Oslo"] * 296 + ["Vardø"] * 4)
    train({name: site | {"town": town} for name, site in SITES.items()}, tmp_path, log=True, rounds=2)
    (survey,) = (one["fields"] for one in sent_by(tmp_path, "clinic0") if one["kind"] == "survey")
    assert len(survey["block1"]["town"]) == 1 and b"oslo" not in bytes.fromhex(survey["block1"]["town"][0])
    with pytest.raises(UserError, match=r"clinic0: It has fewer than 5 rows"):
        train(SITES | {"clinic0": cut(people(), "x0 y", slice(4))}, tmp_path / "tiny", log=True, holdout=0)
    assert "step" not in [one["kind"] for one in sent_by(tmp_path / "tiny", "clinic0")]


@pytest.mark.parametrize("kind", ["two", "number"])
def test_few_protected_rows_give_others_no_figure(tmp_path, kind):
    settings = {"label_range": (0, 100)} if kind == "number" else {}
    train(by_features(people(kind=kind)), tmp_path, label_epsilon=0.5, rounds=20, log=True, **settings)
    (told,) = sent_by(tmp_path, "bank")[-2]["fields"]["figures"]
    assert (told["joint"], told["note"]) == ({}, "too few rows") and "events" not in told


@pytest.mark.parametrize(
    ("settings", "present", "absent"),
    [
        ({"split": "samples", "epsilon": 2}, "for adding or removing one row", "score for each person"),
        ({"split": "samples", "model": "trees"}, "a group may be a single person", "differentially"),
        ({"split": "features"}, "High for people who are matched", "totals of each column"),
    ],
)
def test_a_dry_run_opens_with_a_summary_of_this_job_alone(tmp_path, settings, present, absent):
    with federate.serve(list(SITES), out=tmp_path, label_column="y", listen="127.0.0.1:0", **settings) as coordinator:
        statement = " ".join(federate.dry_run(coordinator.invites["clinic0"], SITES["clinic0"])["statement"].split())
    summary = statement.partition("The job:")[0]
    assert (
        summary.index("WHAT LEAVES") < summary.index("WHO SEES IT") < summary.index("THE RISK") < summary.index(present)
    )
    assert absent not in statement and "x0: numbers from" in statement
