"""Who sends gradients to whom: a tree for each shard. Pure functions of names."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

Pairs = frozenset[frozenset[str]]  # of machines that cannot connect to each other

_MOST_ALL_TO_ALL = 8
_SMALL_BYTES, _SMALL_FAN_OUT = 16_384, 6
_CUT_OFF_AT = 3  # machines that one cannot reach, after which no others are tried, as each try stalls the team


class Place(NamedTuple):
    """A member's, in one tree. Members are known by their ranks."""

    parent: int | None
    children: tuple[int, ...]

    @property
    def neighbours(self) -> tuple[int, ...]:
        return self.children if self.parent is None else (self.parent, *self.children)


@lru_cache(maxsize=4)
def places(machines: tuple[str, ...], blocked: Pairs, gradient_bytes: int, rank: int) -> list[Place]:
    return [
        Place(parents[rank], tuple(child for child, parent in enumerate(parents) if parent == rank))
        for parents in trees(machines, blocked, gradient_bytes <= _SMALL_BYTES)
    ]


def trees(machines: Sequence[str], blocked: Pairs, is_small: bool) -> list[list[int | None]]:
    """For each shard, each member's parent. The members of a machine sum first, so a shard leaves it only once.

    In a small team, each machine is the root of one shard, and the others send straight to it. A large team has two
    binary trees, in which the leaves of one are the branches of the other. Either way, a machine sends and receives
    at most twice the gradient's size. A gradient that `is_small` has one tree, as only its messages' number matters.
    """
    if len(set(machines)) == 1:
        machines = [str(rank) for rank in range(len(machines))]
        blocked = frozenset()
    names = list(dict.fromkeys(machines))
    ranks = {name: [rank for rank, machine in enumerate(machines) if machine == name] for name in names}
    if is_small:
        orders, fan_out = [names], _SMALL_FAN_OUT
    elif len(names) <= _MOST_ALL_TO_ALL:
        orders, fan_out = [names[at:] + names[:at] for at in range(len(names))], len(names)
    else:
        orders, fan_out = [names, names[::-1]], 2
    found: list[list[int | None]] = []
    for shard, order in enumerate(orders):
        delegates = {name: own[shard % len(own)] for name, own in ranks.items()}
        above = {delegates[name]: delegates[parent] for name, parent in _tree(order, fan_out, blocked).items()}
        found.append([above.get(at) if at == delegates[name] else delegates[name] for at, name in enumerate(machines)])
    return found


def cut_off(speeds: Mapping[str, float], blocked: Pairs, can_relay: bool, holding: Collection[str] = ()) -> set[str]:
    """The machines to leave out, so that the rest can sum. The fastest group stays, of those with any `holding`."""
    rest, groups = set(speeds), []
    while failures := Counter(name for pair in blocked if pair <= rest for name in pair):
        worst = max(sorted(failures), key=lambda name: (failures[name], -speeds[name]))
        if can_relay and failures[worst] < _CUT_OFF_AT:
            break
        rest.remove(worst)
        groups.append({worst})
    while rest:
        order = sorted(rest)
        groups.append({order[0], *_tree(order, len(order), blocked)})
        rest -= groups[-1]
    best = max(groups, key=lambda group: (not group.isdisjoint(holding), sum(map(speeds.__getitem__, group))))
    return set(speeds) - best


def _tree(order: Sequence[str], fan_out: int, blocked: Pairs) -> dict[str, str]:
    """Parents as in a heap. A machine that cannot reach its parent gets another, if any leads to the root."""
    parents: dict[str, str] = {}
    joined, size = [order[0]], 0
    while size < (size := len(joined)):
        for at, name in enumerate(order):
            if at and name not in parents:
                usual = order[(at - 1) // fan_out]
                options = [usual] * (usual in joined) + joined[::-1]
                if parent := next((each for each in options if frozenset((name, each)) not in blocked), None):
                    parents[name] = parent
                    joined.append(name)
    return parents
