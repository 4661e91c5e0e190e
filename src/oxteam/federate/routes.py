"""Which party computes which block for each labelled row. Pure functions of the matches.

A route is one label owner's training rows, or held-out rows, for one task. Rows are indexed in a party's own secret
order. Values for a set of rows always travel in that order, so a bitmap describes the set.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from oxteam.federate.layout import ColumnBlock
from oxteam.federate.net.wire import Array

Matches = Mapping[tuple[str, str], Array]  # by (a, b): for each of a's rows, its index at b, or -1
TRAIN, HELD_OUT = "train", "held-out"
STATUSES = ("unmatched", "partial", "complete")  # of a scored row: it has none, some or all of the blocks


@dataclass(frozen=True)
class PassiveRows:
    """What a passive party, one without these rows' labels, computes for their owner."""

    serves: Array  # (its blocks, its rows), true where it computes that block
    slots: Array  # for each row that it serves, the index among the owner's linked rows


@dataclass(frozen=True)
class Route:
    owner: str
    rows: Array  # of the owner's, true where it is used
    linked_rows: Array  # likewise, true where a passive party adds outputs to it
    sources: Array  # (all blocks, the owner's rows): the index in `block.holders` of the party that computes it, or -1
    passive_parties: dict[str, PassiveRows]
    max_summands: int  # the most parties whose outputs are added for one row


def route_name(part: str, task: int, owner: str) -> str:
    return f"{part}/{task}/{owner}"


def count_statuses(statuses: Array) -> dict[str, int]:
    return dict(zip(STATUSES, np.bincount(statuses, minlength=len(STATUSES)).tolist(), strict=True))


def match_tags(ours: Array, theirs: Array) -> Array:
    """For each row of `ours`, the place of the equal row of `theirs`, or -1."""
    ours, theirs = (np.ascontiguousarray(tags).view(f"S{tags.shape[1]}")[:, 0] for tags in (ours, theirs))
    order = np.argsort(theirs)
    nearest = order[np.minimum(np.searchsorted(theirs[order], ours), len(order) - 1)]
    return np.where(theirs[nearest] == ours, nearest, -1)


def claim_once(labelled: Mapping[str, Array], matches: Matches) -> dict[str, Array]:
    """A row that several owners have labelled goes to the first. Each has (parts, rows) flags."""
    claimed: dict[str, Array] = {}
    for owner, flags in labelled.items():
        for earlier in claimed:
            if (places := matches.get((owner, earlier))) is not None:
                flags = flags & ~((places >= 0) & labelled[earlier].any(axis=0)[places])
        claimed[owner] = flags
    return claimed


def find_route(owner: str, wanted: Array, blocks: list[ColumnBlock], matches: Matches, complete: bool) -> Route:
    """The owner computes its own blocks. Any other goes to the first holder that has the row."""
    sources = np.full((len(blocks), len(wanted)), -1)
    for source, block in zip(sources, blocks, strict=True):
        if owner in block.holders:
            source[:] = block.holders.index(owner)
            continue
        for at, holder in reversed(list(enumerate(block.holders))):
            if (owner, holder) in matches:
                source[matches[owner, holder] >= 0] = at
    present = sources >= 0
    rows = wanted & (present.all(axis=0) if complete else present.any(axis=0))
    served = {}
    for holder in dict.fromkeys(holder for block in blocks for holder in block.holders):
        own = [sources[at] == block.holders.index(holder) for at, block in enumerate(blocks) if holder in block.holders]
        if (mask := np.array(own) & rows).any():
            served[holder] = mask
    terms = sum((mask.any(axis=0) for mask in served.values()), np.zeros(len(rows), int))
    linked_rows = terms > served.pop(owner, np.zeros((1, len(rows)), bool)).any(axis=0)
    slots, passive_parties = np.cumsum(linked_rows) - 1, {}
    for holder, mask in served.items():
        places = matches[holder, owner]
        serves = mask[:, places] & (places >= 0)
        passive_parties[holder] = PassiveRows(serves, slots[places[serves.any(axis=0)]])
    return Route(owner, rows, linked_rows, np.where(rows, sources, -1), passive_parties, int(terms.max(initial=1)))
