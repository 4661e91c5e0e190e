"""What leaves a party, as the coordinator reads it after TLS, and what keeps it from leaving."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from federations import (
    HERE,
    PowerCut,
    array_of,
    at_step,
    by_features,
    by_samples,
    central_objective,
    cut,
    cut_power,
    people,
    sent_by,
    serving,
    standardised,
    train,
    weights_of,
)

from oxteam import UserError, federate, tls
from oxteam.federate import Party, privacy, secure_aggregation
from oxteam.federate.job import FederationJob
from oxteam.federate.keys import KeyPair
from oxteam.federate.learn.mlp import NumpyMlp
from oxteam.federate.net import server, wire
from oxteam.federate.party.participant import Participant
from oxteam.federate.tasks import LabelTask
from oxteam.timeouts import TIMEOUTS


@pytest.fixture
def received_frames(monkeypatch):
    """The bytes of every frame that the coordinator receives."""
    frames = []

    def listening(incoming, limit):
        return wire.messages((frames.append(frame) or frame for frame in incoming), limit)

    monkeypatch.setattr(server, "messages", listening)
    return frames


def leaks(frames, table):
    """Cells that occur in the frames: as text, as a plain hash, or as numbers, raw or standardised."""
    everything, found = b"".join(frames), set()
    lowered = everything.lower()
    for name in ("id", "town"):
        for text in set(map(str, table[name])):
            digest = hashlib.sha256(text.encode())
            if (
                text.lower().encode() in lowered
                or digest.digest()[:8] in everything
                or digest.hexdigest()[:16].encode() in lowered
            ):
                found.add(text)
    for name in (f"x{at}" for at in range(6)):
        for values in (table[name], standardised(table, name)[:, 0]):
            singles = np.isin(values.astype("<f4").view("<u4"), words_of(everything, "<u4"))
            doubles = np.isin(values.view("<u8"), words_of(everything, "<u8"))
            printed = [repr(float(value))[:12].encode() in everything for value in values[:20]]
            if singles.sum() > 12 or doubles.any() or any(printed):  # four bytes can be equal by chance
                found.add(name)
    return found


def words_of(content, dtype):
    size = np.dtype(dtype).itemsize
    return np.concatenate([np.frombuffer(content, dtype, (len(content) - at) // size, at) for at in range(size)])


@pytest.mark.parametrize("planted", [False, True])
def test_no_cell_or_id_is_in_the_messages_unless_one_is_planted(tmp_path, monkeypatch, received_frames, planted):
    table = people(300)
    table |= {
        "id": np.array([f"person-{row:03}" for row in range(300)]),
        "town": np.array(["Kristiansand", "Hammerfest"] * 150),
    }
    data = {
        "north": cut(table, "x0 x1 x2 town y", slice(120)),
        "south": cut(table, "x0 x1 x2 town y", slice(120, 250)),
        "shop": cut(table, "x3 x4 x5", slice(50, None)),
    }
    if planted:
        leak = {"fields": {"note": str(table["id"][299])}, "arrays": {"extra": table["x4"][100:120].astype(np.float32)}}
        at_step(
            monkeypatch, "shop", 2, lambda reply: replace(reply, **{key: vars(reply)[key] | leak[key] for key in leak})
        )
    train(data, tmp_path, log=True, rounds=4)
    assert leaks(received_frames, table) == ({"person-299", "x4"} if planted else set())
    logged = [
        wire.Message(one["kind"], one["fields"], {name: array_of(array) for name, array in one["arrays"].items()})
        for party in data
        for one in sent_by(tmp_path, party)
    ]
    assert sorted(frame for message in logged for frame in wire.frames(message)) == sorted(received_frames)


def test_by_features_only_one_number_a_row_leaves_and_no_parameter(tmp_path):
    train(by_features(people()), tmp_path, log=True, holdout=0)
    sent = [one for one in sent_by(tmp_path, "shop") if not one["kind"].startswith("blind")]
    assert {(name, *array["shape"]) for one in sent for name, array in one["arrays"].items()} == {
        ("train/0/bank", 600, 1)
    }


def test_no_residual_leaves_until_label_protection_is_chosen(tmp_path):
    with pytest.raises(UserError, match=r"bank.*--label-epsilon"):
        train(by_features(people()), tmp_path, label_epsilon=None, log=True)
    assert "judge" not in [one["kind"] for one in sent_by(tmp_path, "bank")]
    assert train(by_samples(people()), tmp_path, label_epsilon=None, rounds=2)["rounds"] == 2


@pytest.mark.parametrize(("epsilon", "recovered"), [("off", 1), (1, np.e / (1 + np.e))])
def test_residuals_give_away_only_the_randomised_labels(tmp_path, epsilon, recovered):
    table = people(4000)
    data = {name: {key: one[key] for key in one if key != "id"} for name, one in by_features(table).items()}
    data["shop"] = {name: table[name] for name in data["shop"]}  # by position, so that the test knows the order
    (figures,) = train(data, tmp_path, label_epsilon=epsilon, log=True, holdout="last:1000")["figures"]
    sent = [
        array_of(array)[:, 0]
        for one in sent_by(tmp_path, "bank")
        if one["kind"] == "judge"
        for array in one["arrays"].values()
    ]
    for guess in (sent[0] < 0, sent[-1] < 0, np.mean(sent, axis=0) < 0):  # averaging over rounds gains nothing
        assert np.mean(guess == table["y"][:3000]) == pytest.approx(recovered, abs=0.04)
    assert figures["joint"]["auc"] > 0.83 > 0.76 > figures["alone"]["auc"]
    (told,) = json.loads((tmp_path / "result.json").read_text())["figures"]
    assert (told["joint"] == figures["joint"]) == bool(told["alone"]) == (epsilon == "off")
    assert told["joint"]["auc"] == pytest.approx(figures["joint"]["auc"], abs=0.13)


def test_protected_labels_are_unbiased_and_as_noisy_as_epsilon_says():
    targets = np.tile([0.0, 1, 0, 0], (100_000, 1))
    shown = privacy.protect_labels(LabelTask("t", tuple("abcd")), targets, 1.5, bytes(32))
    np.testing.assert_allclose(shown.mean(axis=0), targets[0], atol=0.015)
    chosen = np.bincount(shown.argmax(axis=1))
    assert np.log(chosen[1] / chosen[0]) == pytest.approx(1.5, abs=0.03)
    noise = (
        privacy.protect_labels(LabelTask("t"), np.full((100_000, 1), 7.0), 0.5, bytes(32)) - 1
    )  # clipped to the range
    assert np.abs(noise).mean() == pytest.approx(2 / 0.5, rel=0.02)


def test_secure_aggregation_gives_the_plain_result_from_noise(tmp_path):
    data, settings = by_samples(people()), {"rounds": 4, "staleness": 0, "log": True}
    train(data, tmp_path / "plain", **settings)
    train(data, tmp_path / "secure", secure_aggregation=True, **settings)
    plain, secure = (weights_of(tmp_path / run, "clinic0")["block1/0"] for run in ("plain", "secure"))
    np.testing.assert_allclose(secure, plain, atol=1e-5)
    words = np.concatenate(
        [array_of(array) for one in sent_by(tmp_path / "secure", "clinic1") for array in one["arrays"].values()]
    )
    assert words.dtype == np.uint64
    assert len(set(words)) == len(words) > 200
    assert np.unpackbits(words.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("phase", ["step", "reveal"])
def test_secure_aggregation_survives_a_dropout(tmp_path, monkeypatch, phase):
    data = by_samples(people(), 4)
    if phase == "step":  # its pair masks are in the others' terms, and its own term never comes
        at_step(monkeypatch, "clinic3", 3, cut_power)
    else:
        reveal = secure_aggregation.SecureSumParty.reveal

        def failing(secure_sum, answered):
            return (
                cut_power(None)
                if secure_sum._name == "clinic3"
                and "block1/0" in secure_sum._holders
                and len(secure_sum._held) == 4
                and next(turns) == 3
                else reveal(secure_sum, answered)
            )

        turns = iter(range(9))
        monkeypatch.setattr(secure_aggregation.SecureSumParty, "reveal", failing)
    monkeypatch.setattr(TIMEOUTS, "party_return", 0)
    sums, merge = [], secure_aggregation.from_words
    monkeypatch.setattr(secure_aggregation, "from_words", lambda *given: sums.append(merge(*given)) or sums[-1])
    terms, mask = [], Participant._masked
    monkeypatch.setattr(
        Participant,
        "_masked",
        lambda participant, *given: terms.append((participant._terms.name, given[1])) or mask(participant, *given),
    )
    with serving(tmp_path, data, secure_aggregation=True, quorum=3, rounds=5) as coordinator:
        parties = [coordinator.join(name, table) for name, table in data.items()]
        result = coordinator.outcome.result()
    assert isinstance(parties[3].exception(), PowerCut)
    assert (result["rounds"], result["absent"]) == (5, ["clinic3"])
    own = {name: [next(iter(one.values())) for who, one in terms if who == name] for name in data}
    counted = list(data)[: 3 if phase == "step" else 4]
    np.testing.assert_allclose(sums[4], sum(own[name][4] for name in counted), atol=1e-8)  # the third round


def test_a_party_gives_up_one_kind_of_share_once_and_only_among_enough():
    channels = {name: KeyPair(name.encode()) for name in "abc"}
    publics = {name: pair.public for name, pair in channels.items()}
    secure_sums = {
        name: secure_aggregation.SecureSumParty(name, channels[name], publics, list("abc")) for name in "abc"
    }
    deals = {name: secure_sum.deal().fields for name, secure_sum in secure_sums.items()}
    dealt = {name: (deal["key"], deal["shares"]["a"]) for name, deal in deals.items()}
    secure_sums["a"].mask({"w": np.zeros(3, np.uint64)}, {"w": list("abc")}, dealt)
    with pytest.raises(wire.Malformed, match="too few"):
        secure_sums["a"].reveal(["a"])
    secure_sums["a"].reveal(["a", "b"])
    with pytest.raises(wire.Malformed):
        secure_sums["a"].reveal(["a", "b", "c"])


def test_differential_privacy_learns_within_its_budget_and_sends_no_plain_statistic(tmp_path):
    table = people(6000) | {"town": np.array(["a", "b"] * 3000)}
    data = {f"c{at}": cut(table, "x0 x1 x3 x4 town y", slice(at, None, 2)) for at in range(2)}
    result = train(data, tmp_path, epsilon=4, rounds=8, lr=0.03, log=True)
    assert min(entry["joint"]["auc"] for entry in result["figures"]) > 0.8
    assert 3.8 < json.loads((tmp_path / "parties/c0/result.json").read_text())["epsilon"] <= 4
    sent = {one["kind"]: one for one in sent_by(tmp_path, "c0")}
    assert (sent["step"]["fields"], sent["assess"]["fields"], sent["survey"]["fields"]) == (
        {},
        {"figures": []},
        {"block1": {}},
    )
    assert (array_of(sent["statistics"]["arrays"]["block1"]) % 1 != 0).all()


def test_the_budget_agrees_with_an_independent_accountant_and_runs_out():
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, pld

    job, spent = FederationJob(("a",), epsilon=2.0, clip=0.5), []
    budget = privacy.PrivacyBudget(job, 3, 1, 1, spent.append)
    assert [budget.spend_round() for _ in range(3)] == [privacy.STEPS_PER_ROUND, privacy.STEPS_PER_ROUND, 0]
    assert spent == [2, 3]
    tight = pld.PLDAccountant(value_discretization_interval=2e-3).compose(GaussianDpEvent(privacy.histogram_noise(job)))
    tight.compose(
        PoissonSampledDpEvent(privacy.SAMPLING, GaussianDpEvent(budget.multiplier)), 3 * privacy.STEPS_PER_ROUND
    )
    assert 1.5 < tight.get_epsilon(job.delta) <= budget.epsilon() <= 2
    budget.add_noise(noise := np.zeros(20_000), 100)
    assert noise.std() * 100 * privacy.SAMPLING == pytest.approx(0.5 * budget.multiplier, rel=0.03)
    np.testing.assert_allclose(budget.clipping(np.array([0.01, 4]))[:, 0], [1, 0.25])


def test_the_mlp_s_gradient_and_each_row_s_norm_match_torch():
    random = np.random.default_rng(0)
    model, x, slopes = NumpyMlp(5, 4, 2, 0), random.normal(size=(3, 5)), random.normal(size=(3, 2))
    model.weights[:] = random.normal(size=len(model.weights))
    linear, hidden, output = layers = [
        torch.tensor(one, dtype=float, requires_grad=True) for one in model.state(model.weights).values()
    ]
    each = ((torch.tensor(x) @ linear + (torch.tensor(x) @ hidden).relu() @ output) * torch.tensor(slopes)).sum(1)
    rows = np.array(
        [torch.cat([one.flatten() for one in torch.autograd.grad(row, layers, retain_graph=True)]) for row in each]
    )
    model.forward(x, True)
    np.testing.assert_allclose(model.backward(slopes), rows.sum(axis=0), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(model.squared_norms(slopes), np.square(rows).sum(axis=1), rtol=1e-5)


def test_a_dry_run_sends_nothing_and_its_hash_approves_that_job_only(tmp_path, monkeypatch, received_frames):
    for variable in ("https_proxy", "grpc_proxy"):  # a proxy that does not answer is passed over
        monkeypatch.setenv(variable, "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    table = people()
    data = by_features(table)
    bank = Party(data["bank"], label_epsilon="off")
    with serving(tmp_path, data, holdout=0) as coordinator:
        disclosed = federate.dry_run(coordinator.invites["bank"], bank)
        words = " ".join(disclosed["statement"].split())
        assert all(part in words for part in ("x0, x1, x2", "shop", "GIVE AWAY THE LABELS", disclosed["hash"]))
        for changed in (replace(bank, columns="x0"), replace(bank, label_epsilon=1)):
            with pytest.raises(UserError, match="not those that were approved"):
                coordinator.join("bank", changed, approve=disclosed["hash"]).result()
        with pytest.raises(UserError, match=disclosed["hash"]):
            coordinator.join("bank", bank, approve=False).result()
        assert not received_frames
        coordinator.join("bank", bank, approve=disclosed["hash"])
        coordinator.join("shop", data["shop"])
        least = central_objective(standardised(table), table["y"])[0]
        assert coordinator.outcome.result()["objective"] == pytest.approx(least, abs=1e-4)


def test_a_dry_run_of_scoring_gives_the_hash_that_approves_it(tmp_path):
    data = by_features(people())
    train(data, tmp_path, rounds=2)
    with ThreadPoolExecutor() as pool, federate.serve(predict=tmp_path, to="bank", timeout=20, **HERE) as coordinator:
        scoring, joined = pool.submit(coordinator.wait), {}
        for name, invite in coordinator.invites.items():
            choices = {"approve": federate.dry_run(invite, data[name])["hash"], "run": tmp_path / "parties" / name}
            joined[name] = pool.submit(federate.join, invite, data[name], progress=False, **choices)
        assert joined["bank"].result()["rows"]["bank"]["complete"] == len(data["bank"]["y"])
        scoring.result()


def test_an_invite_works_only_with_its_secret_and_its_coordinator(tmp_path):
    with federate.serve(["a"], out=tmp_path, **HERE) as coordinator:
        invite = tls.Invite.find(coordinator.invites["a"])
        for token, message in (
            (replace(invite, secret=bytes(16)).token(), "does not know this invite"),
            (replace(invite, pin=bytes(20)).token(), "not the coordinator that made this invite"),
            (invite.token()[:-3], "not a whole invite"),
        ):
            with pytest.raises(UserError, match=message):
                federate.dry_run(token, people())


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (wire.Message("run", {"code": "print()"}), "no part of this job"),
        (wire.Message("judge", {"share": True}), "out of turn"),
        (wire.Message("layout", {"keys": {}, "blocks": [], "tasks": [], "matched": True}), "does not allow"),
    ],
)
def test_a_party_refuses_what_the_approved_job_does_not_cover(tmp_path, request_, message):
    with serving(tmp_path, "ab", split="samples") as coordinator:
        coordinator._server.admit = lambda link: link.send(request_) or True
        with pytest.raises(UserError, match=message):
            coordinator.join("a", people()).result()
        with pytest.raises(UserError, match="a cannot go on"):
            coordinator.outcome.result()
