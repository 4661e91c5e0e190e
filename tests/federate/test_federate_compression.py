"""Compression of what a federation sends, and parties with modules of their own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from federations import PowerCut, by_features, by_samples, central_objective, people, serving, standardised, train
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from oxteam import UserError, federate
from oxteam.codecs import delta, loss_aware
from oxteam.federate.job import FederationJob
from oxteam.federate.net.delta_streams import DeltaStreams
from oxteam.federate.net.wire import Malformed, Message


def chosen_by(rule, values, level, curvature=1.0, start=0.0):
    encoder = delta.DeltaEncoder(len(values), delta.new_rule(rule, level), "none")
    encoder.copy += np.float32(start)
    before = encoder.copy.copy()
    encoder.encode(np.array(values), np.array(curvature))
    return list(np.flatnonzero(encoder.copy != before))


def steps_sent(policy, sequence):
    encoder = delta.DeltaEncoder(len(sequence[0]), loss_aware.LossAwareRule(1, policy), "none")
    return [step for step, values in enumerate(sequence) if encoder.encode(values) is not None]


def test_the_baselines_pick_by_size():
    values, start = [109, 1.5, 0.01, 2.02], [100, 1, 0, 2]  # deltas of 9, 0.5, 0.01 and 0.02
    assert chosen_by("topk", values, 0.5, start=start) == [0, 1]
    assert chosen_by("significance", values, 0.2, start=start) == [1, 2]


def test_loss_aware_sends_small_steep_changes_and_withholds_large_flat_ones():
    values, curvature = np.repeat([0.02, 9], [100, 1900]), np.repeat([100, 1e-6], [100, 1900])
    assert chosen_by("loss-aware", values, 1, curvature) == list(range(100))


def test_a_few_noisy_rows_do_not_starve_the_others():
    random, steady = np.random.default_rng(0), np.linspace(1, 1.1, 1000, dtype=np.float32)
    encoder = delta.DeltaEncoder(1010, loss_aware.LossAwareRule(1, replace(loss_aware.ROWS, delays=False)), "none")
    for _ in range(12):
        encoder.encode(np.concatenate([steady, random.normal(0, 100, 10)]))
    assert (encoder.copy[:1000] == steady).all()


def test_rows_wait_until_their_cost_passes_a_shrinking_budget_or_for_the_most_delays():
    ones = np.ones(50)
    # Costs of 1, then 1 against 3 and 4 against 1.5.
    assert steps_sent(loss_aware.ROWS, [ones, 2 * ones, 3 * ones]) == [0, 2]
    # Then a cost of 0.49 against 3, 1.5, 0.75 and 0.375.
    assert steps_sent(loss_aware.ROWS, [ones] + [1.7 * ones] * 8) == [0, 4]
    assert steps_sent(loss_aware.ROWS, [ones] + [1.001 * ones] * 8) == [0, loss_aware.MAX_DELAYS + 1]
    assert steps_sent(loss_aware.RELAYED_ROWS, [ones, 1.001 * ones, 1.002 * ones]) == [0, 1, 2]
    assert steps_sent(loss_aware.WEIGHTS, [ones, 1.001 * ones, 1.002 * ones]) == [0, 1, 2]


@given(st.sampled_from(list(delta.LEVELS)), st.sampled_from(["none", "bf16", "int4"]), st.integers(1, 300))
def test_both_ends_agree_and_the_remainder_is_carried(rule, codec, length):
    random = np.random.default_rng(length)
    values, curvature = random.normal(size=length).astype(np.float32), 10 ** random.uniform(-9, 0, length)
    encoder, copy = delta.DeltaEncoder(length, delta.new_rule(rule), codec), np.zeros(length, np.float32)
    for _ in range(loss_aware.MAX_SKIPS + 1):
        if (packet := encoder.encode(values, curvature)) is not None:
            copy = delta.decode(copy, packet, codec)
        assert (copy == encoder.copy).all()
    np.testing.assert_allclose(copy, values, rtol=0.2, atol=0.15)


def test_an_entry_that_never_matters_is_sent_after_the_most_skips():
    encoder = delta.DeltaEncoder(200, delta.new_rule("loss-aware"), "none")
    for step in range(loss_aware.MAX_SKIPS + 1):
        assert encoder.copy[-1] == 0
        encoder.encode(np.append(np.full(199, step + 1), 5.0), np.append(np.ones(199), 0))
    assert encoder.copy[-1] == 5


def test_a_packet_that_is_cut_short_too_large_or_nan_is_malformed():
    job = FederationJob(("a",), compress="topk")
    packet, larger, bad = (
        DeltaStreams(job).pack("w", one, whole=True)["w"] for one in (np.ones(50), np.ones(900), np.full(50, np.nan))
    )
    for damaged in (packet[:2], packet[:-3], larger, bad):
        with pytest.raises(Malformed):
            DeltaStreams(job).unpack(Message("step", {}, {"w": damaged}), "w", (50,))


@pytest.mark.parametrize(("split", "algorithm"), [(by_features, "admm"), (by_features, "sgd"), (by_samples, "admm")])
def test_a_compressed_run_still_reaches_the_optimum(tmp_path, split, algorithm):
    table = people()
    result = train(split(table), tmp_path, algorithm=algorithm, compress="loss-aware", holdout=0)
    assert result["objective"] == pytest.approx(central_objective(standardised(table), table["y"])[0], abs=1e-4)


def test_far_fewer_bytes_go_both_ways_for_the_same_quality(tmp_path):
    table = people(12_000)
    data = {
        "bank": {name: table[name] for name in ("x0", "x1", "x2", "y")},
        "shop": {name: table[name] for name in ("x3", "x4")},
    }
    plain, small = (train(data, tmp_path / rule, compress=rule) for rule in ("none", "loss-aware"))
    assert small["figures"][0]["joint"]["auc"] == pytest.approx(plain["figures"][0]["joint"]["auc"], abs=0.002)
    for party, way in ((party, way) for party in data for way in ("sent", "received")):
        assert small["bytes"][party][way] < plain["bytes"][party][way] / 8


@pytest.mark.parametrize("setting", [{"compress": "topk"}, {"quantise": "bf16"}])
def test_secure_aggregation_refuses_compression(tmp_path, setting):
    with pytest.raises(UserError, match="cannot go with --compress"):
        train(by_samples(people()), tmp_path, secure_aggregation=True, **setting)


def squared_error(module, batch):
    return (module(batch[0]) - batch[1]).square().mean()


def regression(rows, seed):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x @ torch.tensor([[1.0], [-2], [0.5]]) + seed)


@pytest.mark.parametrize("secure", [False, True])
def test_one_step_of_own_modules_is_a_step_on_the_pooled_data(tmp_path, secure):
    datasets = [regression(rows, seed) for seed, rows in enumerate((10, 20, 30))]
    modules = [torch.nn.Linear(3, 1) for _ in datasets]
    reference = torch.nn.Linear(3, 1)
    reference.load_state_dict(modules[0].state_dict())
    parties = {
        f"p{at}": federate.OwnModel(
            module, list(data), step=squared_error, optimizer=torch.optim.SGD(module.parameters(), 0.1)
        )
        for at, (module, data) in enumerate(zip(modules, datasets, strict=True))
    }
    federate.run(parties, out=tmp_path, rounds=1, secure_aggregation=secure, progress=False)
    squared_error(
        reference, [torch.cat(side) for side in zip(*(one.tensors for one in datasets), strict=True)]
    ).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    for module in modules:
        torch.testing.assert_close(module.state_dict(), reference.state_dict())


def test_only_the_rows_of_ids_that_all_have_are_shared(tmp_path):
    def party(ids, value):
        module = torch.nn.Embedding.from_pretrained(torch.zeros(len(ids), 1), freeze=False)
        data = TensorDataset(torch.arange(len(ids)), value * torch.tensor([[float(ord(one))] for one in ids]))
        optimizer = torch.optim.SGD(module.parameters(), len(ids) / 2)  # which lands on the targets
        return federate.OwnModel(module, data, step=squared_error, optimizer=optimizer, ids=ids, by_id="weight")

    parties = {"one": party("abcd", 1), "two": party("edca", 3)}
    assert federate.run(parties, out=tmp_path, rounds=1, progress=False)["matches"][0]["rows"] == 3
    found = [
        [round(row.item() / ord(one), 4) for one, row in zip(own.ids, own.module.weight, strict=True)]
        for own in parties.values()
    ]
    assert found == [[2, 1, 2, 2], [3, 2, 2, 2]]


def test_asynchronous_parties_drop_out_and_return_with_their_personal_parts(tmp_path):
    lives = iter([True] * 8 + [False])

    def party(seed):
        def step(module, batch):
            if seed == 2 and not next(lives, True):
                raise PowerCut
            return squared_error(module, batch)

        module = torch.nn.Linear(3, 1)
        return federate.OwnModel(
            module,
            regression(64, seed),
            step=step,
            optimizer=torch.optim.SGD(module.parameters(), 0.2),
            personal="bias",
        )

    parties = {f"p{seed}": party(seed) for seed in range(3)}
    with serving(tmp_path, parties, algorithm="sgd", quorum=2, rounds=25, compress="loss-aware") as coordinator:
        assert "facts about samples: weight." in " ".join(
            federate.dry_run(coordinator.invites["p0"], parties["p0"])["statement"].split()
        )
        joined = [coordinator.join(name, own) for name, own in parties.items()]
        assert isinstance(joined[2].exception(), PowerCut)
        parties["p2"] = party(2)
        coordinator.join("p2", parties["p2"])
        assert coordinator.outcome.result()["absent"] == []
    for seed, own in enumerate(parties.values()):
        assert own.module.weight[0].tolist() == pytest.approx([1, -2, 0.5], abs=0.05)
        assert own.module.bias.item() == pytest.approx(seed, abs=0.5)


def test_modules_that_differ_are_refused_by_name(tmp_path):
    parties = {
        name: federate.OwnModel(torch.nn.Linear(3, size), regression(8, 0), step=squared_error)
        for size, name in enumerate("ab", 1)
    }
    with pytest.raises(UserError, match="a has 4 shared weights and b has 8"):
        federate.run(parties, out=tmp_path, progress=False)
    with pytest.raises(UserError, match="a and b differ"):
        train(parties | {"b": people()}, tmp_path)
