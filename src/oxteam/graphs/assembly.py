"""From scored triplets to tracks, each hit in at most one. The best chains go first, with hits that fit them."""

from collections import defaultdict
from itertools import combinations

import numpy as np

from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Integers
from oxteam.graphs.triplets import Triplets

_ROUNDS = 4
_LIKELY = 0.5
_WEAK_LINK = 0.2  # of the threshold: the least probability of a triplet in a chain that is good on the whole


def assemble(triplets: Triplets, probabilities: Floats, hit_count: int, threshold: float) -> Integers:
    """Each hit's track, from 1, or 0. A track's triplets have a mean probability of at least `threshold`."""
    owner, tracks, least = [0] * hit_count, 0, _WEAK_LINK * threshold
    partners = _partners(triplets.hits[:, probabilities >= max(threshold, _LIKELY)])
    for _ in range(_ROUNDS):
        free = np.flatnonzero((probabilities >= least) & ~np.array(owner, bool)[triplets.hits].any(0))
        worth, following = _best_chains(triplets.pairs[:, free], probabilities[free] - least)
        members, chances = triplets.hits[:, free].T.tolist(), probabilities[free].tolist()
        for at in np.argsort(-worth, kind="stable").tolist():
            chain = []
            while at >= 0 and not any(owner[hit] for hit in members[at]):
                chain.append(at)
                at = following[at]
            if at < 0 and sum(chances[link] for link in chain) >= threshold * len(chain):
                tracks += 1
                hits = {hit for link in chain for hit in members[link]}
                # Modules overlap, so a particle may leave two hits on one layer. Left free, they would make a clone.
                for _ in range(2):
                    hits |= {hit for pair in combinations(sorted(hits), 2) for hit in partners[pair] if not owner[hit]}
                for hit in hits:
                    owner[hit] = tracks
    return np.array(owner, np.int64)


def best_of(groups: Integers, values: Floats, count: int) -> Integers:
    """For each of `count` groups, which of `values` is its greatest, or -1."""
    best, order = np.full(count, -1), values.argsort(kind="stable")
    rank = np.full(count, -1)
    np.maximum.at(rank, groups[order], np.arange(len(order)))
    best[rank >= 0] = order[rank[rank >= 0]]
    return best


def _best_chains(pairs: Integers, weights: Floats) -> tuple[Floats, list[int]]:
    """The weight of the heaviest chain that starts with each triplet, and the next triplet in that chain, or -1."""
    worth = weights
    while True:  # it ends, as every chain runs outwards
        following = best_of(pairs[0], worth, pairs.max(initial=0) + 1)[pairs[1]]
        if np.array_equal(longer := weights + np.append(worth, 0)[following], worth):
            return worth, following.tolist()
        worth = longer


def _partners(hits: Integers) -> defaultdict[tuple[int, int], list[int]]:
    """For two hits, in the order of their numbers, the third of each of those triplets that they are in."""
    partners = defaultdict[tuple[int, int], list[int]](list)
    for a, b, c in np.sort(hits, 0).T.tolist():
        for pair, third in ((a, b), c), ((a, c), b), ((b, c), a):
            partners[pair].append(third)
    return partners
