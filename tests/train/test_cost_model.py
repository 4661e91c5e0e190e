from dataclasses import replace

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from oxteam.team.system.resources import WorkerSpec, worker_specs
from oxteam.train.core.spec import TrainSpec
from oxteam.train.planner.compression import Compressions
from oxteam.train.planner.cost_model import (
    Candidate,
    StepSpec,
    batch_for_everyone,
    choose,
    efficient_batch,
    local_steps,
    predict,
)
from oxteam.train.planner.what_if import outline

GIGABIT, RESNET = 1e9 / 8, StepSpec(128, 32, 45e6)


def pair(link, slowness=3):
    return [Candidate("fast", "a", 0.03, 0.0, link), Candidate("slow", "b", 0.03 * slowness, 0.0, link)]


def test_a_fast_link_shares_by_speed():
    best = choose(pair(GIGABIT), RESNET)
    assert best.shares == {"fast": 96, "slow": 32} and not best.left_out
    assert best.step_seconds == pytest.approx(96 * 0.03, rel=0.01)


def test_a_slow_link_leaves_a_machine_out_until_steps_are_local():
    best = choose(pair(GIGABIT / 10), RESNET)
    assert best.shares == {"fast": 128} and best.link_bound
    assert "because of the link" in best.left_out["slow"] and "100 Mbit/s" in best.left_out["slow"]
    every = local_steps(pair(GIGABIT / 10), RESNET)
    assert choose(pair(GIGABIT / 10), StepSpec(128, 32, 45e6, every)).step_seconds < 1.15 * 96 * 0.03
    assert local_steps(pair(GIGABIT), RESNET) == 1


@pytest.mark.parametrize(
    "other, reason",
    [
        (Candidate("x", "b", 1.0, 0.0, GIGABIT), "the others would wait for it"),
        (Candidate("x", "b", 0.001, 0.0, GIGABIT, fits=False), "does not fit"),
        (Candidate("x", "b", 0.04, 0.0, 0.0), "firewall"),
    ],
)
def test_a_worker_that_is_left_out_is_given_the_reason(other, reason):
    assert reason in choose([pair(GIGABIT)[0], other], RESNET).left_out["x"]


def test_too_few_micro_batches_suggest_a_batch_size():
    four, step = [Candidate(name, name, 0.03, 0.0, GIGABIT) for name in "abcd"], StepSpec(64, 32, 1e3)
    assert len(choose(four, step).left_out) == 2 and batch_for_everyone(four, step) == 128
    assert batch_for_everyone(pair(GIGABIT), StepSpec(32, 32, 1e3)) == 128  # with fewer, the fast one would wait
    assert batch_for_everyone(pair(0.1), RESNET) is None


def test_a_cut_by_sample_uses_every_machine_and_each_adds_its_part():
    team = [Candidate(str(slowness), str(slowness), 0.02 * slowness, 0.0, GIGABIT) for slowness in (1, 2, 3, 5)]
    step = StepSpec(64, 32, 1e3, by_sample=True)
    assert choose(team, step).shares == {"1": 32, "2": 16, "3": 10, "5": 6}
    found = outline(resnet_compressions(), team, step)
    assert [worker["adds"] for worker in found["workers"]] == pytest.approx([50, 25, 16, 9.4], rel=0.05)


def resnet_compressions():
    with torch.device("meta"):
        model = torchvision.models.resnet18()
    return Compressions(TrainSpec(model, {}, torch.optim.SGD(model.parameters())))


@pytest.mark.parametrize("link, expected", [(10 * GIGABIT, None), (GIGABIT / 4, "int4"), (GIGABIT / 20, "low-rank")])
def test_auto_compresses_no_more_than_pays(link, expected):
    assert resnet_compressions().best(pair(link, slowness=1), RESNET) == expected


def test_a_batch_grows_only_as_far_as_the_team_gains():
    step, larger = StepSpec(16, 16, 88e6, by_sample=True), range(32, 257, 16)
    size = efficient_batch(pair(GIGABIT), step, larger)
    speed, summed = choose(pair(GIGABIT), replace(step, batch_size=size)).samples_per_second, 4 / 0.09
    assert 16 < size < 256 and speed > 0.85 * summed
    assert efficient_batch(pair(GIGABIT / 10), step, larger) == 16


@given(
    st.lists(
        st.tuples(st.floats(1e-4, 1), st.floats(0, 0.5), st.floats(1e6, 1e9), st.integers(0, 3)), min_size=1, max_size=6
    ),
    st.integers(1, 300),
    st.floats(1e3, 1e9),
    st.booleans(),
)
def test_a_team_is_never_slower_than_its_best_machine(figures, batch_size, wire_bytes, by_sample):
    team = [Candidate(str(at), str(machine), *measured) for at, (*measured, machine) in enumerate(figures)]
    step_spec = StepSpec(batch_size, 32, wire_bytes, by_sample=by_sample)
    best = choose(team, step_spec)
    assert best.step_seconds <= min(predict([one], step_spec).step_seconds for one in team)
    assert sum(best.shares.values()) == batch_size
    assert sorted([*best.shares, *best.left_out]) == [one.name for one in team]


def test_a_gpu_and_the_spare_cores_both_work():
    assert worker_specs("m", None, None, ["cuda:0"], 8) == [
        WorkerSpec("m-cuda0", "cuda:0", 2, "cuda:0"),
        WorkerSpec("m-cpu", "cpu", 6),
    ]
    assert worker_specs("m", None, None, ["cuda:0"], 2) == [WorkerSpec("m-cuda0", "cuda:0", 2, "cuda:0")]
    assert worker_specs("m", 3, None, ["cuda:0"], 8) == [WorkerSpec("m", None, 3, "cuda:0")]
    assert worker_specs("m", None, None, [], 8) == [WorkerSpec("m", None, 8)]


def test_the_leaders_link_carries_all_that_closed_machines_exchange():
    def seconds(closed, leads=""):
        team = [Candidate(name, name, 1e-9, 0.0, 1e6, is_closed=name in closed, leads=name == leads) for name in "abc"]
        return predict(team, StepSpec(96, 32, 3e6)).step_seconds

    # Each sends 2 MB to each other, at 1 MB/s.
    expected = {("",): 4, ("a",): 4, ("ab", "a"): 4, ("ab",): 4, ("abc", "c"): 8, ("abc",): 12}
    assert {case: seconds(*case) for case in expected} == pytest.approx(expected, abs=0.01)


def test_local_steps_are_forecast_to_end_with_each_epoch():
    def seconds(every, epoch_steps):
        return predict(pair(GIGABIT / 10), replace(RESNET, sync_every=every, epoch_steps=epoch_steps)).step_seconds

    assert seconds(24, epoch_steps=11) == seconds(11, None) > seconds(24, None)
