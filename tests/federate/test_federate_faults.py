"""Bad ids, settings that disagree, bad updates, and parties and coordinators that die."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from commands import wait_until
from federations import (
    PowerCut,
    at_step,
    by_features,
    by_samples,
    central_objective,
    cut,
    cut_power,
    people,
    score,
    serving,
    standardised,
    train,
    weights_of,
)
from hypothesis import given
from hypothesis import strategies as st

from oxteam import UserError, federate
from oxteam.federate import Party
from oxteam.federate.coordinator.rounds import RoundLoop
from oxteam.federate.learn.linear import LinearLearner
from oxteam.federate.net import client, server, wire
from oxteam.federate.party.participant import Participant
from oxteam.federate.party.psi import PsiParty

TABLE = people(300)
BANK, SHOP = cut(TABLE, "x0 x1 x2 y"), cut(TABLE, "x3 x4 x5")
NORTH, SOUTH = by_samples(TABLE, 2).values()
NUMBERED, PADDED = (np.array([form.format(row) for row in range(300)]) for form in ("{}", "{:05}"))


def without(table, name):
    return {key: values for key, values in table.items() if key != name}


@pytest.mark.parametrize(
    ("first", "second", "settings", "message"),
    [
        (BANK, SHOP | {"id": np.append(SHOP["id"][1:], "p7")}, {}, r"^two: .*repeats 1 id.*p7"),
        (BANK, SHOP | {"id": NUMBERED}, {}, r"No row of one .* matches one of two"),
        (BANK | {"id": PADDED}, SHOP | {"id": NUMBERED}, {}, r"ids of one have leading zeros and those of two"),
        (BANK, SHOP | {"id": np.append(SHOP["id"][1:], "")}, {}, r"^two: .*row 300 has no id"),
        (BANK, without(SHOP, "id"), {}, r"one has ids and two has none"),
        (without(BANK, "id"), without(cut(TABLE, "x3", slice(9)), "id"), {}, r"one has 300 and two 9"),
        (BANK, SHOP, {"label_column": "why"}, r"No party has labels in a column 'why'"),
        (BANK, Party(SHOP, columns="x9"), {}, r"^two: .*no column 'x9'"),
        (BANK, SHOP, {"split": "samples"}, r"one and two hold different columns"),
        (BANK, SHOP, {"epsilon": 1}, r"one and two hold different columns"),
        (BANK, SHOP, {"algorithm": "fedavg"}, r"nothing to average"),
        (BANK, Party(SHOP, model="mlp"), {"algorithm": "admm"}, r"that of two is not"),
        (BANK | {"y": TABLE["x0"]}, SHOP, {"label_epsilon": 1}, r"^one: .*--label-range"),
        (NORTH, Party(SOUTH, model="mlp"), {}, r"one chose linear and two chose mlp"),
        (NORTH, SOUTH | {"x1": np.array(["low", "high"] * 75)}, {}, r"'x1' holds numbers at one but text at two"),
        (NORTH, SOUTH | {"y": np.array(["no", "yes"] * 75)}, {}, r"0 or 1 at one, but no or yes at two"),
        (NORTH, without(SOUTH, "y"), {}, r"two has no labelled rows"),
        (NORTH, SOUTH, {"split": "features"}, r"one, two share the columns"),
        (NORTH, SOUTH, {"secure_aggregation": True}, r"three or more"),
        (NORTH, SOUTH, {"l1": 0.1, "algorithm": "sgd"}, r"use prox or admm"),
        (NORTH, SOUTH, {"l2": float("nan")}, r"--l2 must be"),
        (NORTH, SOUTH, {"epochs": 3}, r"no setting 'epochs'"),
    ],
)
def test_a_mistake_is_refused_with_the_party_s_name(tmp_path, first, second, settings, message):
    with pytest.raises(UserError, match=message):
        train({"one": first, "two": second}, tmp_path, **settings)


def test_leading_zeros_count_unless_ids_are_numbers(tmp_path):
    both = np.append(PADDED[:150], NUMBERED[:150])  # 00007 and 7 are two people
    least = central_objective(standardised(TABLE), TABLE["y"])[0]
    for name, ours, theirs, settings in (("text", both, both, {}), ("numbers", PADDED, NUMBERED, {"ids": "numbers"})):
        data = {"bank": BANK | {"id": ours}, "shop": cut(SHOP | {"id": theirs}, "x3 x4 x5", slice(None, None, -1))}
        assert train(data, tmp_path / name, holdout=0, **settings)["objective"] == pytest.approx(least, abs=1e-4)
        assert [row["id"] for row in score(tmp_path / name, data)] == list(ours)


def changed(change):
    return lambda reply: replace(reply, arrays={name: change(values) for name, values in reply.arrays.items()})


CORRUPTIONS = {
    "NaN": changed(lambda values: values * np.nan),
    "over 1e.09": changed(lambda values: values + 1e20),
    "shape": changed(lambda values: values[1:]),
    "oversized": changed(lambda values: np.zeros(600_000, np.float32)),
    "nobody asked": lambda reply: replace(reply, kind="judge"),
    "cannot be decoded": lambda reply: replace(reply, kind="garbage"),
}


@pytest.mark.parametrize(
    ("split", "fault"),
    [*((by_features, fault) for fault in CORRUPTIONS), (by_samples, "NaN"), (by_samples, "oversized")],
)
def test_a_bad_update_names_its_party_and_the_last_good_model_is_kept(tmp_path, monkeypatch, split, fault):
    data = split(TABLE)
    culprit, frames = list(data)[1], wire.frames
    monkeypatch.setattr(
        client, "frames", lambda one: [b"\4\0\0\0\0\0\0\0oops"] if one.kind == "garbage" else frames(one)
    )
    at_step(monkeypatch, culprit, 6, CORRUPTIONS[fault])
    with pytest.raises(UserError, match=f"^{culprit} sent .*{fault}.*last good model is kept"):
        train(data, tmp_path, holdout=0, staleness=0)
    assert (
        np.mean(
            [int(row["prediction"]) for row in score(tmp_path, dict.fromkeys(list(data)[:2], TABLE))][:300]
            == TABLE["y"]
        )
        > 0.72
    )
    if fault == "NaN":
        result = train(data, tmp_path, holdout=0, staleness=0, resume=True)
        assert result["objective"] == pytest.approx(central_objective(standardised(TABLE), TABLE["y"])[0], abs=1e-4)


def test_a_party_keeps_its_own_nan_out_of_a_secure_sum_and_out_of_its_model(tmp_path, monkeypatch):
    local_step = LinearLearner.local_step

    def diverging(learner, losses, round_number, rounds):
        bad = round_number == 2 and len(losses[0].targets) == 50
        return {
            param: values * (np.nan if bad else 1)
            for param, values in local_step(learner, losses, round_number, rounds).items()
        }

    monkeypatch.setattr(LinearLearner, "local_step", diverging)
    data = {
        "a": cut(TABLE, "x0 y", slice(50)),
        "b": cut(TABLE, "x0 y", slice(50, 150)),
        "c": cut(TABLE, "x0 y", slice(150, None)),
    }
    with pytest.raises(UserError, match=r"^a: Its update holds NaN"):
        train(data, tmp_path, holdout=0, secure_aggregation=True)
    assert 0 < weights_of(tmp_path, "a")["block1/0"][0, 0] < 3


@given(st.binary(max_size=40), st.integers(0, 120))
def test_any_damage_to_a_message_is_malformed_or_harmless(noise, at):
    (frame,) = wire.frames(wire.Message("step", {"loss": 0.5}, {"w": np.ones(4, np.float32)}))
    try:
        found = list(wire.messages(iter([frame[:at] + noise + frame[at + len(noise) :]]), lambda: 1000))
    except wire.Malformed:
        return
    assert all(isinstance(one.fields, dict) and isinstance(one.kind, str) for one, _ in found)


@pytest.mark.parametrize(("split", "algorithm"), [(by_features, "admm"), (by_features, "sgd"), (by_samples, "admm")])
def test_each_party_and_the_coordinator_can_die_and_resume(tmp_path, monkeypatch, capsys, split, algorithm):
    data, run_round = split(TABLE), RoundLoop.run_round
    first, second = list(data)[:2]
    monkeypatch.setattr(server, "_FIRST_NOTICE", 0)
    at_step(monkeypatch, first, 3, cut_power)
    at_step(monkeypatch, second, 5, cut_power)
    monkeypatch.setattr(
        RoundLoop,
        "run_round",
        lambda rounds, round_number: cut_power(0) if round_number == 7 else run_round(rounds, round_number),
    )
    with serving(tmp_path, data, algorithm=algorithm, holdout=0, staleness=0, progress=True) as coordinator:
        parties = {name: coordinator.join(name, table, timeout=30) for name, table in data.items()}
        assert isinstance(parties[first].exception(), PowerCut)
        if algorithm == "sgd":
            wait_until(
                lambda: f"Waiting for {first} (not connected)." in capsys.readouterr().err.rpartition("has left")[2]
            )
        with pytest.raises(UserError, match="came back with other data"):
            coordinator.join(first, data[first] | {"x0": data[first]["x0"] + 1}).result()
        parties[first] = coordinator.join(first, data[first], timeout=30)
        assert isinstance(parties[second].exception(), PowerCut)
        parties[second] = coordinator.join(second, data[second], timeout=30)
        assert isinstance(coordinator.outcome.exception(), PowerCut)
        monkeypatch.setattr(RoundLoop, "run_round", run_round)
        with pytest.raises(UserError, match="holds a run already"):
            federate.serve(list(data), out=tmp_path)
        with pytest.raises(UserError, match="began with seed 0, not 1"):
            federate.serve(out=tmp_path, resume=True, seed=1)
        result = federate.serve(out=tmp_path, resume=True, timeout=30).wait()
        assert [party.result()["objective"] for party in parties.values()] == [result["objective"]] * len(data)
    assert result["objective"] == pytest.approx(central_objective(standardised(TABLE), TABLE["y"])[0], abs=1e-4)
    logged = [json.loads(one)["round"] for one in (tmp_path / "rounds.jsonl").read_text().splitlines()]
    assert logged == list(range(1, result["rounds"] + 1))


def test_a_party_that_dies_while_ids_are_matched_can_join_again(tmp_path, monkeypatch):
    answer, lives = PsiParty.answer, iter([False])

    def failing(psi, request):
        return cut_power(0) if "bank" in request.arrays and not next(lives, True) else answer(psi, request)

    monkeypatch.setattr(PsiParty, "answer", failing)
    with serving(tmp_path, ["bank", "shop"], rounds=2) as coordinator:
        coordinator.join("bank", BANK)
        assert isinstance(coordinator.join("shop", SHOP).exception(), PowerCut)
        assert coordinator.join("shop", SHOP).result()["matches"][0]["rows"] == 300


@pytest.mark.parametrize(("split", "staleness"), [(by_samples, 0), (by_samples, 3), (by_features, 3)])
def test_others_run_ahead_of_a_stalled_party_by_the_staleness_and_no_more(tmp_path, monkeypatch, split, staleness):
    data, steps, release, step = split(TABLE), [], threading.Event(), Participant._step
    fast, slow = list(data)[:2]

    def counting(participant, request):
        steps.append(participant._terms.name)
        assert participant._terms.name != slow or release.wait(30)
        return step(participant, request)

    monkeypatch.setattr(Participant, "_step", counting)
    monkeypatch.setattr(server, "_FIRST_NOTICE", 0)
    with serving(tmp_path, data, algorithm="sgd", staleness=staleness, rounds=2) as coordinator:
        coordinator._server.say = (said := []).append
        for name, table in data.items():
            coordinator.join(name, table)
        wait_until(lambda: slow in steps and f"Waiting for {slow} (at work)." in said[-1:])
        ahead = steps.count(fast)
        release.set()
        assert coordinator.outcome.result()["rounds"] == 2
    assert ahead == staleness + 1


def test_a_coordinator_with_a_timeout_says_whom_it_gave_up_on(tmp_path):
    with (
        serving(tmp_path, ["bank", "shop"], timeout=0.2) as coordinator,
        pytest.raises(UserError, match=r"for bank .*shop"),
    ):
        coordinator.outcome.result()
