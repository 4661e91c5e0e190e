"""The choices and the schedule of a timed run, on a simulated clock."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from oxteam.train.core.slice_size import AtMost
from oxteam.train.planner.cost_model import Candidate, StepSpec, choose
from oxteam.vision.data.splits import Split
from oxteam.vision.optimization import PatchAdamW
from oxteam.vision.timed import deadline, planner, schedule
from oxteam.vision.timed.frozen import shuffled_rows
from oxteam.vision.timed.keep_latest import KeepLatest
from oxteam.vision.timed.plan import Plan

WEEDS = planner.Workload(train=10_000, scored=7_000, classes=9, photo_side=256)


def first_network(passes, work=WEEDS, model=None, size=None):
    return planner.networks(model, size, 224, 14, work, passes)[0]


def test_the_network_grows_with_the_time():
    chosen = [first_network(passes) for passes in (100, 5_000, 50_000, 10**8)]
    assert chosen == [(None, 112), (None, 168), (None, 224), (planner.BASE, 224)]
    assert first_network(10**8, planner.Workload(10_000, 7_000, 9, photo_side=3000)) == (planner.BASE, 336)


def test_the_users_model_and_size_are_kept():
    assert first_network(10**8, model="resnet18") == (None, 224)
    assert first_network(100, size=280) == (None, 280)


def test_more_time_never_tunes_less_and_every_tuning_fits_its_time():
    budgets = [1000 * 1.3**power for power in range(30)]
    tunings = [planner.tuning(passes, 10_000, 600, 12, True, None) for passes in budgets]
    assert all(a.blocks <= b.blocks and a.patches <= b.patches for a, b in itertools.pairwise(tunings))
    assert (tunings[0].blocks, tunings[-1].blocks) == (4, 12)
    for passes, (blocks, patches, epochs, _) in zip(budgets, tunings, strict=True):
        assert epochs * (10_000 * patches * (12 + 2 * blocks) / 12 + 600) == pytest.approx(passes)
    assert planner.tuning(10**9, 100, 10, 12, False, 3)[:2] == (3, 1)


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("workers", [1, 2, 8])
@pytest.mark.parametrize("images", [100, 20_000, 10**7])
def test_every_worker_has_a_slice_of_each_batch(images, workers, batch_norm):
    batch, slice_size = planner.batch_and_slice(images, workers, batch_norm)
    assert batch // slice_size >= workers
    assert slice_size >= (32 if batch_norm else 8)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_on_a_network_the_batch_uses_every_machine(batch_norm):
    team = [Candidate(str(at), str(at), 0.1 * slowness, 0.0, 1e9 / 8, 1e9) for at, slowness in enumerate((1, 1, 2, 3))]
    batch, slice_size = planner.batch_and_slice_on_a_network(50_000, team, 1.0, 88_000_000, batch_norm)
    assert not choose(team, StepSpec(batch, slice_size, 88e6, by_sample=not batch_norm)).left_out
    assert slice_size == 32 if batch_norm else isinstance(slice_size, AtMost)


def test_any_beginning_of_the_order_has_every_class():
    split = Split([None] * 1003, [0] * 1000 + [1, 1, 2])
    rows = shuffled_rows(split, 0)
    assert sorted(rows) == list(range(1003))
    assert {split.targets[row] for row in rows[:5]} == {0, 1, 2}


def simulate(monkeypatch, plan, seconds, pace_at):
    """Returns each step's rate, and when each ended with its share of the patches."""
    seen = []
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(deadline, "monotonic", lambda: clock.now)
    callback = schedule.DeadlineSchedule(plan, deadline.Deadline(seconds, 0), 10**6, None, 1000, 0)
    optimizer, rates, stopped = PatchAdamW([{"params": [torch.zeros(1)], "patches": plan.patches}], 1.0), [], []
    run = SimpleNamespace(step=0, optimizer=optimizer, end_at=lambda step: None, stop=lambda: stopped.append(1))
    schedule.set_rates(optimizer, plan.ends, 0)
    while not stopped:
        rates.append(optimizer.param_groups[0]["lr"])
        clock.now += pace_at(clock.now) * optimizer.patches() / plan.patches
        seen.append((clock.now, optimizer.patches()))
        optimizer.step()
        run.step += 1
        callback.on_step(run)
    return rates, seen


PACES = {
    "as forecast": lambda now: 1.0,
    "slower than forecast": lambda now: 2.5,
    "two machines in three leave": lambda now: 1.0 if now < 1500 else 3.0,
    "they leave near the end": lambda now: 1.0 if now < 2700 else 3.0,
    "machines join": lambda now: 1.0 if now < 800 else 0.25,
}


@pytest.mark.parametrize("pace_at", PACES.values(), ids=PACES)
def test_the_rate_reaches_zero_with_time_left_to_score_and_a_repeat_takes_the_same_rates(monkeypatch, pace_at):
    plan = Plan(100, 0.1, 0.5, images_per_second=20, ends=[(0, 2900)])
    rates, seen = simulate(monkeypatch, plan, 3000, pace_at)
    ended = seen[-1][0]
    scoring = 1000 / 20 * max(1, pace_at(ended) / pace_at(0))
    assert 0.97 * 3000 < ended + scoring < 3000
    peak = rates.index(max(rates))
    assert rates[: peak + 1] == sorted(rates[: peak + 1]) and rates[peak:] == sorted(rates[peak:], reverse=True)
    assert rates[0] < 0.01 and max(rates) > 0.99 and rates[-1] < 0.01
    plan.is_repeat = True
    assert simulate(monkeypatch, plan, float("inf"), lambda now: 7.0)[0] == rates


@pytest.mark.parametrize("patches", [0.35, 0.7])
def test_the_last_fifth_of_the_time_is_spent_on_whole_images(monkeypatch, patches):
    _, seen = simulate(monkeypatch, Plan(100, 0.1, patches, 20, ends=[(0, 2900)]), 3000, PACES["as forecast"])
    shares = [share for _, share in seen]
    assert shares == sorted(shares) and {*shares} == {patches, 1}
    assert seen[shares.index(1)][0] / seen[-1][0] == pytest.approx(0.8, abs=0.02)


def test_downloads_do_not_count(monkeypatch):
    clock = SimpleNamespace(now=5.0)
    monkeypatch.setattr(deadline, "monotonic", lambda: clock.now)
    limit = deadline.Deadline(60, started=0)
    with limit.paused():
        clock.now += 1000
    assert limit.used == 5


@pytest.mark.parametrize("accuracies, kept", [([0.9, 0.95, 0.94], 2), ([0.9, 0.95, 0.8], 1), ([0.9, 0.5, 0.6], None)])
def test_the_latest_model_is_kept_unless_it_is_clearly_worse(accuracies, kept):
    keeper = KeepLatest(lambda: None, 200, None, deadline.Deadline(60, 0))
    for epoch, accuracy in enumerate(accuracies):
        keeper.consider(accuracy, epoch or None)
    assert keeper.epoch == kept
