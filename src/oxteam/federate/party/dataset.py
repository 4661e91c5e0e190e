"""A party's table, sorted into ids, labels and the columns to learn from."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from oxteam.errors import UserError, count, some
from oxteam.federate import layout
from oxteam.federate.job import FederationJob
from oxteam.federate.net.wire import Array
from oxteam.federate.party import ids
from oxteam.federate.party.labels import Labels
from oxteam.federate.party.options import Party, Refusal
from oxteam.tables import reading
from oxteam.tables.column import Column
from oxteam.tables.reading import ReadColumn, Reading, TableReader
from oxteam.tables.rows import LIBSVM_LABEL, column_key
from oxteam.tables.table import Table, from_memory, read_table

_KINDS = {
    reading.NUMBERS: layout.NUMBERS,
    reading.DATES: layout.NUMBERS,
    reading.EMPTY: layout.EMPTY,
    reading.WORDS: layout.WORDS,
}


def open_table(party: Party, tidy: bool = True) -> Table:
    return read_table(Path(party.data), party.encoding, tidy) if party.has_file else from_memory(party.data)


class PartyDataset:
    def __init__(self, party: Party, job: FederationJob, trained: Mapping[str, Reading] | None = None) -> None:
        """`trained` says how a model's training read the columns."""
        self.table = table = open_table(party, tidy=job.version > 1)
        self._job, self._reader, self._trained = job, TableReader(table), trained or {}
        self._read: dict[str, ReadColumn] = {}
        columns = dict(table.columns)
        tasks = [] if job.describe and party.labels and not party.protection else job.tasks
        if table.sparse is not None:
            if job.describe:
                raise UserError(f"{table.source} is in LIBSVM's format, which has no named columns to describe.")
            first = columns.pop(LIBSVM_LABEL)
            columns |= {tasks[0]: first} if np.any(first.numbers()) else {}  # all zeros means no labels
        found = {
            task: columns.pop(task) for task in tasks if task in columns and task not in map(column_key, job.id_columns)
        }
        self._find_ids(columns)
        labels = {
            task: self._labels(task, one)
            for task, one in found.items()
            if party.labels and not (job.to or job.describe)
        }
        self.labels = {task: one for task, one in labels.items() if one.present.any()}
        self.span = [] if table.sparse is None else self._span(party.columns)
        self.columns = columns if self.span else self._chosen(columns, party.columns, ["id", *self.id_keys, *tasks])
        self.exact_span = bool(self.span and party.columns)

    def read(self, key: str) -> ReadColumn:
        if key not in self._read:
            self._read[key] = self._read_column(self.columns[key], self._is_categorical(key), self._trained.get(key))
        return self._read[key]

    @property
    def readings(self) -> dict[str, Reading]:
        return {key: self.read(key).reading for key in self.columns}

    def numbers(self, key: str) -> Array | None:
        return self.read(key).numbers

    def categories(self, key: str) -> tuple[Array, list[str]]:
        if key in self._trained or self._job.version == 1:
            return self.columns[key].categories(self._trained[key].kept if key in self._trained else ())
        return self.read(key).categories()

    def title(self, key: str) -> str:
        return self.columns[key].name

    def hold_back(self, key: str) -> None:
        """From now on, the column counts as empty."""
        self._read[key] = replace(self.read(key), numbers=np.full(self.table.rows, np.nan))

    def kinds(self) -> dict[str, str]:
        return {key: _KINDS.get(each.kind, layout.TEXT) for key, each in self.readings.items()}

    def comparable(self, key: str, rows: Array) -> list[str]:
        """Those rows' cells, spelt as another party would spell the same; empty where one is missing."""
        read = self.labels[key].read if key in self.labels else self.read(key)
        if read.numbers is None:
            codes, values = read.categories()
            return [" ".join(values[code].casefold().split()) for code in codes[rows]]
        numbers = np.floor(read.numbers[rows]) if read.reading.kind == reading.DATES else read.numbers[rows] + 0.0
        return ["" if np.isnan(one) else f"{one:.0f}" if abs(one) >= 100 else f"{one:.3g}" for one in numbers]

    def id_style(self) -> dict[str, Any]:
        """Enough for the coordinator to see that one party's ids have lost their leading zeros."""
        if self.ids is None:
            return {}
        padded = next((len(one) for one in self.ids if one[:1] == "0" != one and one.isdecimal()), 0)
        bare = 0 if padded or not all(map(str.isdecimal, self.ids)) else min(map(len, self.ids))
        return {"has_ids": True, "guessed_id": self.guessed_id, "padded_ids": padded, "bare_ids": bare}

    def require_distinct_ids(self) -> None:
        if self.ids and len(set(self.ids)) < len(self.ids):
            repeated = [one.replace("\x1f", " | ") for one, times in Counter(self.ids).items() if times > 1]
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

    def _is_categorical(self, key: str) -> bool:
        return key in map(column_key, self._job.categorical)

    def _read_column(self, column: Column, as_text: bool, like: Reading | None = None) -> ReadColumn:
        if self._job.version > 1:
            return self._reader.read(column, as_text, like)
        numbers = None if as_text else column.numbers()
        kind = reading.CATEGORIES if numbers is None else reading.EMPTY if np.isnan(numbers).all() else reading.NUMBERS
        return ReadColumn(Reading(kind), column, numbers)

    def _labels(self, key: str, column: Column) -> Labels:
        if self._job.version > 1 and self._is_categorical(key):  # then every cell that is not empty is a class
            return Labels(ReadColumn(Reading(reading.CATEGORIES, kept=column.distinct()[1]), column), self._job.task)
        return Labels(self._read_column(column, as_text=False), self._job.task)

    def _find_ids(self, columns: dict[str, Column]) -> None:
        """Takes their columns out of `columns`."""
        job, source, keys = self._job, self.table.source, [*map(column_key, self._job.id_columns)]
        if self.table.sparse is None and (
            missing := [name for name in job.id_columns if column_key(name) not in columns]
        ):
            raise UserError(f"{source} has no column {missing[0]!r} for ids: it has {some(list(columns), 12)}.")
        self.id_keys, self.guessed_id = [key for key in dict.fromkeys(keys or ["id"]) if key in columns], ""
        if not self.id_keys and job.version > 1:
            candidates = {
                key: one for key, one in columns.items() if key not in self._trained and not self._is_categorical(key)
            }
            self.guessed_id = ids.guess_id_column(candidates) or ""
            self.id_keys = [self.guessed_id] * bool(self.guessed_id)
        own = [columns.pop(key) for key in self.id_keys]
        parts = [ids.read_ids(column, source) for column in own]
        self.shown_ids: list[str] | None = [*map(" | ".join, zip(*parts, strict=True))] or None
        self.ids = ids.composite(own, parts, self._reader, job.ids == "text") if len(own) > 1 else self.shown_ids
        if self.ids and job.ids == "numbers":
            self.ids = [*map(ids.as_number, self.ids)]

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
