"""Micro-batches, their assignment to workers, and the number of processes on one machine."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oxteam import UserError
from oxteam.train.core.batches import Batches, cut
from oxteam.train.planner import local_sizing
from oxteam.train.planner.load_balance import Balancer, Throughput, share_out, share_out_in_turn


def throughputs(*seconds_per_sample):
    made = {str(at): Throughput() for at in range(len(seconds_per_sample))}
    for throughput, seconds in zip(made.values(), seconds_per_sample, strict=True):
        throughput.record(1, seconds, 0.0)
    return made


def counts(shares):
    return [len(share) for share in shares.values()]


@given(st.integers(1, 200), st.integers(1, 50), st.integers(1, 20), st.integers(), st.booleans())
def test_an_epoch_holds_each_row_once_and_any_step_can_be_asked_for_first(rows, batch, size, seed, join_lone):
    batches = Batches(rows, batch, size, seed, True, join_lone=join_lone)
    second = range(batches.steps_per_epoch + 1, 2 * batches.steps_per_epoch + 1)
    micro_batches = [micro_batch for step in second for micro_batch in batches.micro_batches(step)]
    assert sorted(row for micro_batch in micro_batches for row in micro_batch.rows) == list(range(rows))
    assert max(len(micro_batch.rows) for micro_batch in micro_batches) <= size + join_lone
    assert Batches(rows, batch, size, seed, True, join_lone=join_lone).micro_batches(
        second[-1]
    ) == batches.micro_batches(second[-1])


def test_a_lone_row_joins_the_micro_batch_before_it():
    assert [len(micro_batch.rows) for micro_batch in cut(range(65), 32, join_lone=True)] == [32, 33]
    assert [len(micro_batch.rows) for micro_batch in cut(range(65), 32)] == [32, 32, 1]


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=4), st.integers(4, 9))
def test_no_assignment_that_gives_everyone_a_micro_batch_is_faster(seconds, micro_batches):
    def duration(shares):
        return max(share * each for share, each in zip(shares, seconds, strict=True))

    shares = share_out(cut(range(micro_batches), 1), throughputs(*seconds))
    every = (c for c in itertools.product(range(1, micro_batches + 1), repeat=len(seconds)) if sum(c) == micro_batches)
    assert sorted(micro_batch.index for share in shares.values() for micro_batch in share) == list(range(micro_batches))
    assert duration(counts(shares)) == pytest.approx(min(map(duration, every)))


@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=4), st.integers(4, 14), st.integers(1, 5))
def test_a_cut_by_sample_is_the_fastest_and_holds_each_row_once_even_after_a_loss(seconds, rows, slice_size):
    def duration(sizes):
        return max(size * each for size, each in zip(sizes, seconds, strict=True))

    batch = Batches(rows, rows, slice_size, 0, True, by_sample=True).to_share_out(1)
    balancer, team = Balancer(slice_size), throughputs(*seconds)
    shares = balancer.share_out(batch, team)
    cuts = (sorted((0, *ends, rows)) for ends in itertools.combinations(range(1, rows), len(seconds) - 1))
    best = min(duration([stop - start for start, stop in itertools.pairwise(ends)]) for ends in cuts)
    assert duration([sum(len(each.rows) for each in share) for share in shares.values()]) == pytest.approx(best)
    del team["1"]
    for found in (shares, balancer.share_out(batch, team, held=shares)):
        slices = sorted(itertools.chain(*found.values()), key=lambda each: each.index)
        assert sum((each.rows for each in slices), ()) == batch[0].rows
        assert max(len(each.rows) for each in slices) <= slice_size


def test_shares_ignore_an_outlier_and_follow_a_change():
    team, micro_batches, seen = throughputs(1, 1), cut(range(8), 1), []
    for seconds in (1, 1, 9, 1, 1, 3, 3):
        team["1"].record(1, seconds, 0.0)
        seen.append(counts(share_out(micro_batches, team)))
    assert seen == [[4, 4]] * 6 + [[6, 2]]


def test_local_sgd_is_balanced_as_a_whole_and_a_slow_workers_micro_batches_are_spread():
    shares = share_out_in_turn(cut(range(40), 1), throughputs(1, 4))
    assert counts(shares) == [32, 8]
    assert len({micro_batch.index // 4 for micro_batch in shares["1"]}) == 8


def test_survivors_keep_their_micro_batches_and_take_the_lost_ones():
    micro_batches, team = cut(range(6), 1), throughputs(1, 1, 1)
    before = share_out(micro_batches, team)
    del team["1"]
    after = share_out(micro_batches, team, held=before)
    assert counts(after) == [3, 3] and all(after[name][:2] == before[name] for name in team)


def test_processes_are_limited_by_cores_micro_batches_and_memory():
    work, need = local_sizing.RunSize(192, 32, 100, 0), local_sizing.Footprint(68, 1)
    assert local_sizing.process_counts(16, work, need, 10_000) == [1, 2, 4, 6]
    assert local_sizing.process_counts(2, work, need, 10_000) == [1, 2]
    assert local_sizing.process_counts(16, work, need, 350) == [1, 2, 3]


def test_more_processes_are_chosen_only_where_they_pay():
    poorly_threaded = {1: 0.8, 2: 1.0}
    assert local_sizing.fastest_count(poorly_threaded, local_sizing.RunSize(64, 32, 100, 45_000_000)) == 2
    assert local_sizing.fastest_count(poorly_threaded, local_sizing.RunSize(64, 32, 100, 540_000_000)) == 1
    assert local_sizing.fastest_count({1: 0.5, 2: 1.0}, local_sizing.RunSize(64, 32, 100, 45_000_000)) == 1


def test_the_remedies_that_are_offered_do_fit():
    need = local_sizing.Footprint(10**9, 10**8)
    with pytest.raises(UserError, match=r"slice size of 15 or less.*at most 2 workers"):
        local_sizing.check_fit(need, 32, 4, 10**10, "this machine")
    local_sizing.check_fit(need, 15, 4, 10**10, "this machine")
    local_sizing.check_fit(need, 32, 2, 10**10, "this machine")
