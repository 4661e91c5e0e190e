"""A party's half of checking a match: blinded lists in which the coordinator can only count agreements."""

import os

import numpy as np

from oxteam.federate.keys import POINT_BYTES, KeyPair
from oxteam.federate.net.wire import Array, Message
from oxteam.federate.party.dataset import PartyDataset
from oxteam.federate.party.requests import require


class AgreementParty:
    """Each check has a key of its own, and sorted lists, so that no entry can be traced to a row."""

    def __init__(self, dataset: PartyDataset, order: Array, comparable: set[str], min_count: int) -> None:
        self._dataset, self._order, self._comparable, self._min_count = dataset, order, comparable, min_count
        self._keys = KeyPair(os.urandom(32))

    def blind(self, request: Message) -> Message:
        """For each column, three lists: each row with its cell, with the next row's, and with whether it has one."""
        rows = self._order[request.bits("rows", 1, len(self._order))[0]]
        columns, ids = request.get("columns", list), self._dataset.ids
        require(len(rows) >= self._min_count and set(columns) <= self._comparable, "compare cells that it may not")
        self._keys, lists = KeyPair(os.urandom(32)), []
        names = [str(row) if ids is None else ids[row] for row in rows]
        for column in columns:
            known = [
                (name, cell) for name, cell in zip(names, self._dataset.comparable(column, rows), strict=True) if cell
            ]
            known = known if len(known) >= self._min_count else []
            shift = int(request.get("shifts", bool))
            for kind, cells in enumerate(
                (
                    known,
                    [(name, known[at - shift][1]) for at, (name, _) in enumerate(known)],
                    [(name, "") for name, _ in known],
                )
            ):
                entries = [f"{column}\0{kind}\0{name}\0{cell}" for name, cell in cells]
                entries += [os.urandom(16).hex() for _ in range(len(rows) - len(entries))]
                lists.append(_sorted(self._keys.blind(entries, "")))
        return Message("compare", {}, {"points": np.stack(lists)})

    def blind_again(self, request: Message) -> Message:
        points = request.array("points", np.uint8, (*request.arrays["points"].shape[:2], POINT_BYTES))
        return Message(
            "compare_again", {}, {"tags": np.stack([_sorted(self._keys.blind_again(each)) for each in points])}
        )


def _sorted(rows: Array) -> Array:
    return rows[np.lexsort(rows.T)]
