"""A party in a job that only describes the columns."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from oxteam import storage
from oxteam.federate.layout import MAX_CATEGORIES
from oxteam.federate.net.wire import Message
from oxteam.federate.party.options import Party
from oxteam.federate.party.table_party import Handlers, TableParty, Terms
from oxteam.federate.summary import DESCRIPTION, description_text
from oxteam.tables.reading import CATEGORIES, DATES


class TableDescriber(TableParty):
    def __init__(self, party: Party, terms: Terms, folder: Path) -> None:
        super().__init__(party, terms, bytes(32))
        self._folder = folder
        self.result: dict[str, Any] | None = None

    def start_session(self) -> tuple[Message, Handlers]:
        hello = asdict(self.info()) | {"fingerprint": ""}
        return Message("hello", hello), {"describe": self._describe, "finish": self._finish}

    def save(self) -> None:
        """Describing changes nothing."""

    def _describe(self, request: Message) -> Message:
        return Message("describe", {"columns": {name: self._summary(name) for name in self.dataset.columns}})

    def _summary(self, name: str) -> dict[str, Any]:
        """Empty, if too few rows have a value."""
        kind, least = self.dataset.readings[name].kind, self.job.min_count
        if (numbers := self.dataset.numbers(name)) is not None:
            known = numbers[~np.isnan(numbers)]
            if len(known) < least:
                return {}
            return {
                "count": len(known),
                "mean": float(known.mean()),
                "variance": float(known.var()),
                "is_date": kind == DATES,
            }
        codes, values = self.dataset.categories(name)
        levels: Counter[str] = Counter()
        for value, times in zip(values, np.bincount(codes).tolist(), strict=True):
            levels[value.casefold()] += times if value else 0
        common = {level: times for level, times in levels.most_common(MAX_CATEGORIES) if times >= least}
        return (
            {"count": levels.total(), "levels": common if kind == CATEGORIES else {}} if levels.total() >= least else {}
        )

    def _finish(self, request: Message) -> Message:
        storage.write_text(self._folder / DESCRIPTION, description_text(request.get("description", list)))
        self.result = request.fields
        return Message("finish")
