"""The all-reduce itself, with its messages delivered in a random order, and the trees that they follow."""

import pickle
import random
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oxteam.train.allreduce import buckets, topology
from oxteam.train.allreduce.tls import Round, TlsAllReduce

SHAPES = [(7,), (90, 120), (3, 5), (80, 4, 5, 5)]


class Team:
    def __init__(self, machines, compression=None, blocked=frozenset()):
        self.members = {str(rank): str(rank) for rank in range(len(machines))}
        self.settings, self.number = (tuple(machines), blocked, compression), 0
        self.queues, self.sent, self.done = defaultdict(deque), Counter(), []
        self.gradients = [
            buckets.Gradients([torch.zeros(shape, requires_grad=True) for shape in SHAPES], torch.device("cpu"), False)
            for _ in machines
        ]
        self.exchanges = [
            TlsAllReduce(SimpleNamespace(dial=partial(self.dial, rank)), own, str(rank), lambda *_: self.done.append(1))
            for rank, own in enumerate(self.gradients)
        ]

    def dial(self, rank, address):
        def send(shard):
            self.sent[rank, int(address)] += shard.values.nbytes
            self.queues[rank, int(address)].append(
                partial(self.exchanges[int(address)].receive, pickle.loads(pickle.dumps(shard)))
            )

        return SimpleNamespace(send=send)

    def sum(self, values, commit=True):
        self.number, self.done = self.number + 1, []
        draws, now = random.Random(self.number), Round(self.number, 1, self.members, *self.settings)
        for rank, (own, exchange) in enumerate(zip(self.gradients, self.exchanges, strict=True)):
            own.hold(values[rank])
            contributions = [partial(exchange.contribute, bucket) for bucket in range(len(own.buckets))]
            self.queues[rank].extend([partial(exchange.begin, now), *contributions])
        while waiting := [queue for queue in self.queues.values() if queue]:
            draws.choice(waiting).popleft()()
        assert len(self.done) == len(self.members)
        for exchange in self.exchanges * commit:
            exchange.commit()
        first, *others = ([each.clone() for each in own.summed(1, exchanged=True)] for own in self.gradients)
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
        return first


@pytest.fixture(autouse=True)
def several_buckets(monkeypatch, one_thread):
    monkeypatch.setattr(buckets, "_BUCKET_BYTES", 20_000)


def noise(workers, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [[torch.randn(shape, generator=generator) for shape in SHAPES] for _ in range(workers)]


def added(values):
    return [sum(parts) for parts in zip(*values, strict=True)]


@pytest.mark.parametrize("machines", ["aa", "abc", "aaabbc", "a" * 33, "abcdefghijkk"])
def test_everyone_gets_the_sum_and_no_machine_sends_over_twice_the_gradient(machines):
    team, values = Team(machines), noise(len(machines))
    torch.testing.assert_close(team.sum(values), added(values))
    places = list(machines) if len(set(machines)) > 1 else range(len(machines))
    crossing = Counter()
    for (source, target), size in team.sent.items():
        crossing[places[source]] += size * (places[source] != places[target])
    assert max(crossing.values()) <= 2 * team.gradients[0].own.nbytes
    assert max(Counter(source for source, _ in team.sent).values()) <= 7


def test_two_machines_that_cannot_connect_sum_through_a_third():
    team, values = Team("abc", blocked=frozenset([frozenset("ab")])), noise(3)
    torch.testing.assert_close(team.sum(values), added(values))
    assert not {(0, 1), (1, 0)} & team.sent.keys()


@pytest.mark.parametrize("compression, steps, bound", [("bf16", 3, 0.005), ("int4", 10, 0.04), ("low-rank", 60, 0.15)])
@pytest.mark.parametrize("machines", ["ab", "aabcdefghi"])
def test_what_compression_drops_is_sent_later(machines, compression, steps, bound):
    team, values = Team(machines, compression), noise(len(machines))
    for sent, true in zip(added([team.sum(values) for _ in range(steps)]), added(values), strict=True):
        assert (sent / steps - true).norm() < bound * true.norm()


def test_low_rank_is_a_step_of_power_iteration_from_the_last_that_was_committed():
    team, values = Team("abc", "low-rank"), [noise(3, seed) for seed in range(3)]
    right, error = np.random.RandomState(0).standard_normal((220, 16))[100:], 0  # the last matrix draws first
    for step in values:
        team.sum(noise(3, seed=9), commit=False)
        matrix = added(step)[1].double().numpy() + error
        left = np.linalg.qr(matrix @ right)[0]
        right = matrix.T @ left
        error = matrix - left @ right.T
        summed = team.sum(step)
        np.testing.assert_allclose(summed[1], left @ right.T, atol=1e-3)
        torch.testing.assert_close([summed[0], summed[2]], [added(step)[0], added(step)[2]])


@given(st.integers(2, 12), st.randoms(), st.booleans(), st.booleans())
def test_the_machines_that_stay_have_trees_that_avoid_blocked_pairs(size, draws, can_relay, is_small):
    speeds = {f"m{at}": draws.uniform(1, 2) for at in range(size)}
    blocked = frozenset(frozenset(pair) for pair in combinations(speeds, 2) if draws.random() < 0.25)
    kept = sorted(speeds.keys() - topology.cut_off(speeds, blocked, can_relay))
    assert kept and (can_relay or not any(pair <= set(kept) for pair in blocked))
    for parents in topology.trees(kept, blocked, is_small):
        assert parents.count(None) == 1
        assert not any(parent is not None and {kept[at], kept[parent]} in blocked for at, parent in enumerate(parents))


def test_a_machine_that_accuses_everyone_is_the_one_that_goes():
    blocked = frozenset(frozenset(("a", other)) for other in "bcd")
    assert topology.cut_off({"a": 2, "b": 1, "c": 1, "d": 1, "e": 1}, blocked, can_relay=True) == {"a"}
