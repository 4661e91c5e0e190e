"""A party that scores new rows with its part of a trained model."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from oxteam import storage
from oxteam.errors import UserError
from oxteam.federate.job import NEWEST_VERSION
from oxteam.federate.layout import ColumnBlock, PartyInfo
from oxteam.federate.learn.problem import FitConfig
from oxteam.federate.net.wire import Array, Malformed, Message
from oxteam.federate.party.folder import MODEL
from oxteam.federate.party.options import Party
from oxteam.federate.party.preprocessing import Preprocessor
from oxteam.federate.party.requests import require
from oxteam.federate.party.stored_model import unfamiliar
from oxteam.federate.party.table_party import Handlers, TableParty, Terms
from oxteam.federate.routes import HELD_OUT, STATUSES, count_statuses
from oxteam.federate.tasks import LabelTask
from oxteam.tables import csv_text
from oxteam.tables.reading import Reading


class TableScorer(TableParty):
    def __init__(self, party: Party, terms: Terms, run: Path, out: Path) -> None:
        if not (run / MODEL).exists():
            raise UserError(f"{run} holds no model. Give --run the folder in which {terms.name} trained.")
        state, stored = storage.read_tensors(run / MODEL, NEWEST_VERSION, "numpy")
        if (stored["federation"], stored["name"]) != (terms.federation, terms.name):
            raise UserError(f"{run} is not the part of {terms.name} in this federation. Give the right --run.")
        readings = {name: Reading(**one) for name, one in stored.get("readings", {}).items()}
        super().__init__(party, terms, os.urandom(32), readings)
        self.kind, self._out, self._matched = stored["model"], out, False
        self.blocks = [ColumnBlock(**one) for one in stored["blocks"]]
        self._tasks = [LabelTask.parse(one) for one in stored["tasks"]]
        self.use_preprocessors({block: Preprocessor(**one) for block, one in stored["recipes"].items()})
        for finding in unfamiliar(self, stored.get("ranges", {})):
            self.warn(f"At {terms.name}, {finding}.")
        self._learner = self.new_learner(FitConfig(self._tasks, [], [], [], "", {}, 0, None, 0), {}, stored["exact"])
        self._learner.load(state)
        self.result: dict[str, Any] | None = None

    def info(self) -> PartyInfo:
        return PartyInfo(self.dataset.table.rows, self.key_pair.public, "", self.kind, **self._id_style)

    def start_session(self) -> tuple[Message, Handlers]:
        handlers: Handlers = {
            "layout": self._take_layout,
            **self.matching_handlers(),
            "score": self._score,
            "finish": self._finish,
        }
        return Message("hello", asdict(self.info())), handlers

    def save(self) -> None:
        """Scoring changes nothing."""

    def _take_layout(self, layout: Message) -> None:
        self._matched = layout.get("matched", bool)
        require(not self._matched or self.job.split != "samples", "match rows, which the job does not allow")
        self.set_row_order(self._matched, layout.get("by_position", bool))

    def _score(self, plan: Message) -> Message:
        require(
            self._matched or not any(name.startswith("serves/") for name in plan.arrays),
            "fetch outputs for rows that were not matched",
        )
        receives = self.terms.name in self.job.to
        self._subset = self.select_rows(plan, HELD_OUT, 0, np.ones(len(self.order), bool) if receives else None)
        if self._subset is None:
            return Message("score")
        if any(route.rpartition("/")[2] not in self.job.to for route in self._subset.spans):
            raise Malformed("it would send outputs to a party that the job does not name")
        by_task = [self._subset.outputs(self._learner, at, task.width) for at, task in enumerate(self._tasks)]
        self._outputs = np.hstack(by_task)
        return Message("score", {}, self._subset.for_others(self._outputs))

    def _finish(self, request: Message) -> Message:
        result: dict[str, Any] = {}
        if self.terms.name in self.job.to:
            rows, width = len(self.order), sum(task.width for task in self._tasks)
            outputs, statuses = np.empty((rows, width)), np.empty(rows, int)
            outputs[self.order] = request.array("others", np.float32, (rows, width))
            statuses[self.order] = request.array("statuses", np.uint8, (rows,))
            if self._subset and self._subset.own:
                own = self._subset.spans[self._subset.own]
                outputs[self._subset.examples.rows[own]] += self._outputs[own]
            storage.write_text(self._out, csv_text(self._lines(outputs, statuses)))
            result = {"out": str(self._out), "rows": {self.terms.name: count_statuses(statuses)}}
        self.result = result | ({"warnings": self.warnings} if self.warnings else {})
        return Message("finish")

    def _lines(self, outputs: Array, statuses: Array) -> Iterator[tuple[str, ...]]:
        columns: dict[str, list[str]] = {}
        parts = np.split(outputs, np.cumsum([task.width for task in self._tasks])[:-1], axis=1)
        for task, own in zip(self._tasks, parts, strict=True):
            prefix = f"{task.name}_" if len(self._tasks) > 1 else ""
            columns |= {prefix + title: cells for title, cells in _predictions(task, own).items()}
        yield ("id", "status", *columns)
        ids = self.dataset.shown_ids or map(str, range(1, len(statuses) + 1))
        for one, status, *cells in zip(ids, statuses, *columns.values(), strict=True):
            yield (one, STATUSES[status], *(cells if status else [""] * len(cells)))


def _predictions(task: LabelTask, outputs: Array) -> dict[str, list[str]]:
    """One task's columns of the file, by title."""
    if not task.classes:
        values = outputs[:, 0] * task.scale + task.centre
        return {"prediction": [np.format_float_positional(value, 7, False, False, "-") for value in values]}
    chances = task.probabilities(outputs)
    columns = {"prediction": [task.classes[at] for at in chances.argmax(axis=1)]}
    for name, column in zip(task.classes, chances.T.tolist(), strict=True):
        columns[f"p_{name}"] = [f"{chance:.6g}" for chance in column]
    return columns
