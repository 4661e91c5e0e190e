"""A party's table, sorted into ids, labels and the columns to learn from."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from oxteam.errors import UserError, count, some
from oxteam.federate.job import FederationJob
from oxteam.federate.layout import EMPTY, NUMBERS, TEXT
from oxteam.federate.net.wire import Array
from oxteam.federate.party.options import Party, Refusal
from oxteam.federate.tasks import MAX_CLASSES, LabelTask
from oxteam.tables.column import Column
from oxteam.tables.rows import LIBSVM_LABEL, column_key
from oxteam.tables.table import Table, from_memory, read_table

_MOST_NUMBERED_CLASSES = 20  # a label with more distinct whole numbers than this is regressed


def open_table(party: Party) -> Table:
    return read_table(Path(party.data), party.encoding) if party.has_file else from_memory(party.data)


class Labels:
    def __init__(self, column: Column, kind: str) -> None:
        self.numbers = column.numbers()
        self.classes: list[str] | None = None
        if self.numbers is None:
            if kind == "regression":
                raise UserError(f"The label {column.name} is text, so it cannot be regressed. Leave out --task.")
            self._codes, self._values = column.categories()
            self.present = np.array([bool(value) for value in self._values])[self._codes]
            self.classes = sorted({value.casefold(): value for value in sorted(self._values)[::-1] if value}.values())
        else:
            self.present = ~np.isnan(self.numbers)
            distinct, codes = np.unique(self.numbers, return_inverse=True)
            self._codes = codes.astype(np.int32)
            known = distinct[~np.isnan(distinct)]
            few = len(known) <= _MOST_NUMBERED_CLASSES and not (known % 1).any()
            if kind == "classes" or (kind == "auto" and few):
                self._values = [f"{value + 0:.15g}" for value in distinct]
                self.classes = self._values[: len(known)]
        if self.classes and len(self.classes) > MAX_CLASSES:
            raise UserError(f"The label {column.name} has {len(self.classes):,} classes; the limit is {MAX_CLASSES}.")

    def targets(self, task: LabelTask) -> Array:
        """For every row. Rows without a label get arbitrary targets."""
        if not task.classes:
            assert self.numbers is not None
            return np.nan_to_num((self.numbers[:, None] - task.centre) / task.scale)
        places = {name.casefold(): at for at, name in enumerate(task.classes)}
        chosen = np.array([places.get(value.casefold(), 0) for value in self._values])[self._codes]
        return np.eye(len(task.classes))[chosen, -task.width :]


class PartyDataset:
    def __init__(self, party: Party, job: FederationJob) -> None:
        self.table = table = open_table(party)
        self._job = job
        self.numbers = cache(lambda column: self.columns[column].numbers())
        columns, tasks = dict(table.columns), job.tasks
        if table.sparse is not None:
            first = columns.pop(LIBSVM_LABEL)
            columns |= {tasks[0]: first} if np.any(first.numbers()) else {}  # all zeros means no labels
        id_key = column_key(job.id_column or "id")
        if job.id_column and id_key not in columns and table.sparse is None:
            held = some(list(columns), 12)
            raise UserError(f"{table.source} has no column {job.id_column!r} for ids: it has {held}.")
        self.shown_ids = self._read_ids(columns.pop(id_key)) if id_key in columns else None
        self.ids = self.shown_ids
        if self.ids and job.ids == "numbers":
            self.ids = [(one.lstrip("0") or "0") if one.isdecimal() else one for one in self.ids]
        found = {task: columns.pop(task) for task in tasks if task in columns}
        labels = {task: Labels(one, job.task) for task, one in found.items() if party.labels and not job.to}
        self.labels = {task: one for task, one in labels.items() if one.present.any()}
        self.span = [] if table.sparse is None else self._span(party.columns)
        self.columns = columns if self.span else self._chosen(columns, party.columns, [id_key, *tasks])
        self.exact_span = bool(self.span and party.columns)

    def kinds(self) -> dict[str, str]:
        as_text = set(map(column_key, self._job.categorical))
        found = {column: None if column in as_text else self.numbers(column) for column in self.columns}
        return {name: TEXT if one is None else EMPTY if np.isnan(one).all() else NUMBERS for name, one in found.items()}

    def id_style(self) -> dict[str, Any]:
        """Enough for the coordinator to see that one party's ids have lost their leading zeros."""
        if self.ids is None:
            return {}
        padded = next((len(one) for one in self.ids if one[0] == "0" != one and one.isdecimal()), 0)
        bare = 0 if padded or not all(map(str.isdecimal, self.ids)) else min(map(len, self.ids))
        return {"has_ids": True, "padded_ids": padded, "bare_ids": bare}

    def require_distinct_ids(self) -> None:
        if self.ids and len(set(self.ids)) < len(self.ids):
            repeated = [one for one, times in Counter(self.ids).items() if times > 1]
            raise Refusal(
                f"Its table repeats {count(len(repeated), 'id')}, so its rows cannot be matched. Keep one row an id.",
                f"In {self.table.source} they are {some(repeated)}.",
            )

    def held_out(self) -> Array:
        """Which rows are held out. Chosen by a hash of the id if there is one, so that all parties choose alike."""
        job, rows = self._job, self.table.rows
        if job.held_out_last:
            return np.arange(rows) >= rows - job.held_out_last
        if self.ids is None:
            return np.less(np.random.default_rng(job.seed).random(rows), job.holdout)
        hashes = b"".join(hashlib.blake2s(f"{job.seed}/{one}".encode(), digest_size=4).digest() for one in self.ids)
        return np.frombuffer(hashes, "<u4") < float(job.holdout) * 2**32

    def _read_ids(self, column: Column) -> list[str]:
        ids = column.texts()
        if "" in ids:
            raise UserError(f"{column.place(ids.index(''))} has no id. Fill it in, or delete the row.")
        joined = "\n".join(ids)
        if rounded := re.search(r"^\d\.\d+E\+\d+$", joined, re.MULTILINE):
            raise UserError(
                f"{self.table.source} has the id {rounded[0]}, which a spreadsheet rounded. Export it as text."
            )
        as_floats = all(one.endswith(".0") for one in ids)  # as pandas writes whole numbers beside a gap
        return [one[:-2] for one in ids] if as_floats else ids

    def _span(self, wanted: Sequence[str]) -> list[int]:
        if not wanted:
            return [int(self.table.sparse.indices.min()), self.table.sparse.shape[1]]
        given = ",".join(wanted)
        if not (found := re.fullmatch(r"(\d{1,7})-(\d{1,7})", given)) or int(found[1]) > int(found[2]):
            raise UserError(f"For a LIBSVM file, --columns is one range of indices, such as 1-66, not {given}.")
        return [int(found[1]), int(found[2]) + 1]

    def _chosen(self, columns: dict[str, Column], wanted: Sequence[str], others: list[str]) -> dict[str, Column]:
        keys = [key for key in map(column_key, wanted) if key not in others]
        if missing := [key for key in keys if key not in columns]:
            raise UserError(f"{self.table.source} has no column {missing[0]!r}: it has {some(list(columns), 12)}.")
        return {key: columns[key] for key in keys} if wanted else columns
