"""`team.client()` beside Dask's own cluster of this machine, and beside `team.map`. Run nothing else."""

import time
from statistics import median

import distributed

import oxteam

ITEMS, ROUNDS = 5000, 3


def square(number):
    return number * number


def seconds(work):
    started = time.perf_counter()
    assert work() == [number * number for number in range(ITEMS)]
    return time.perf_counter() - started


def by_tasks(client):
    with client:
        return seconds(lambda: client.gather(client.map(square, range(ITEMS))))


def main():
    plain = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with oxteam.Team.local(2, threads=1) as team:
        ways = {
            "`team.map`, with its start": lambda: seconds(lambda: team.map(square, range(ITEMS))),
            "`team.client()`": lambda: by_tasks(team.client()),
            "Dask's `LocalCluster`, not encrypted": lambda: by_tasks(distributed.Client(**plain)),
        }
        rounds = [[way() for way in ways.values()] for _ in range(ROUNDS)]
    for name, each in zip(ways, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {median(each):.2f} ({min(each):.2f} to {max(each):.2f}) |")


if __name__ == "__main__":
    main()
