"""Which jobs start, as a function of numbers."""

import math
import random

import pytest

from oxteam.team.jobs.placement import Usage, decide, left_of
from oxteam.team.jobs.records import ResourceRequest, Resources

TEAM = {"a": Resources(4, 8 * 10**9), "b": Resources(4, 16 * 10**9, ("cuda:0", "cuda:1"))}


def test_a_short_job_fills_a_gap_and_a_long_one_does_not():
    uses = [Usage("a", Resources(3), until=100), Usage("b", Resources(4), until=60)]
    decision = decide(
        [
            (1, ResourceRequest(2, 4)),
            (2, ResourceRequest(seconds=500)),
            (3, ResourceRequest()),
            (4, ResourceRequest(seconds=90)),
        ],
        TEAM,
        uses,
        (),
        0,
    )
    assert decision.starts == {4: {"a": Resources(1)}}
    assert decision.waits[2] == decision.waits[3] == "waits its turn, after job 1"


def test_gpus_are_given_out_once_and_their_machine_is_spared():
    decision = decide([(1, ResourceRequest()), *((job, ResourceRequest(gpus=1)) for job in (2, 3, 4))], TEAM, [], (), 0)
    assert decision.starts == {
        1: {"a": Resources(1)},
        2: {"b": Resources(1, 0, ("cuda:0",))},
        3: {"b": Resources(1, 0, ("cuda:1",))},
    }
    assert decision.waits == {4: "waits for 1 machine with 1 core and 1 GPU to come free"}


@pytest.mark.parametrize(
    "wanted, reason",
    [
        (ResourceRequest(cores=9), "9 cores, and the team has none; the most on one is 4 cores, 16.0 GB and 2 GPUs"),
        (ResourceRequest(nodes=3), "3 machines with 1 core, and the team has 2"),
        (ResourceRequest(memory=10**12), "1,000.0 GB of memory"),
        (ResourceRequest(gpus=1), "the owner to finish using b"),
    ],
)
def test_a_job_that_cannot_fit_says_why_and_holds_nobody_up(wanted, reason):
    decision = decide([(1, wanted), (2, ResourceRequest(cores=4))], TEAM, [], {"b"}, 0)
    assert reason in decision.waits[1] and [*decision.starts] == [2]


@pytest.mark.parametrize("seed", range(20))
def test_an_endless_stream_of_small_jobs_neither_overfills_nor_starves(seed):
    draws = random.Random(seed)
    large = ResourceRequest(draws.choice([1, 2]), draws.choice([3, 4, None]))
    running, waiting = [], []
    for now in range(200):
        running = [(ends, use) for ends, use in running if ends > now]
        if now == 30:
            waiting.insert(0, (0, large))
        waiting += [
            (3 * now + at, ResourceRequest(1, draws.randint(1, 2), seconds=draws.choice([None, 10]))) for at in (1, 2)
        ]
        starts = decide(waiting, TEAM, [use for _, use in running], (), now).starts
        for job, request in waiting:
            for name, resources in starts.get(job, {}).items():
                running.append(
                    (now + draws.randint(1, 10), Usage(name, resources, now + (request.seconds or math.inf)))
                )
        waiting = [entry for entry in waiting if entry[0] not in starts]
        assert all(left_of(TEAM[name], [u for _, u in running if u.machine == name]).cores >= 0 for name in TEAM)
        if 0 in starts:
            break
    assert 30 <= now <= 30 + 10 + 10  # what ran when it came, and one job that filled a gap


def test_a_job_that_needs_open_ports_avoids_closed_machines_and_holds_up_nobody():
    pair, machines = ResourceRequest(nodes=2), dict.fromkeys("abc", Resources(1))
    assert set(decide([(1, pair)], machines, [], (), 0, {1: {"a": "closed"}}).starts[1]) == {"b", "c"}
    decision = decide([(1, pair), (2, pair)], machines, [], (), 0, {1: dict.fromkeys("ab", "closed")})
    assert decision.waits[1] == "waits, as closed" and list(decision.starts) == [2]
