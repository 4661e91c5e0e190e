"""A label column, as classes or as numbers."""

import numpy as np

from oxteam.errors import UserError
from oxteam.federate.net.wire import Array
from oxteam.federate.tasks import MAX_CLASSES, LabelTask
from oxteam.tables.reading import DATES, ReadColumn

_MOST_NUMBERED_CLASSES = 20  # a label with more distinct whole numbers than this is regressed


class Labels:
    def __init__(self, read: ReadColumn, kind: str) -> None:
        self.read, name = read, read.column.name
        self.numbers = None if read.reading.kind == DATES else read.numbers
        self.classes: list[str] | None = None
        if self.numbers is None:
            if kind == "regression":
                raise UserError(f"The label {name} is text, so it cannot be regressed. Leave out --task.")
            self._codes, self._values = read.categories()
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
            raise UserError(f"The label {name} has {len(self.classes):,} classes; the limit is {MAX_CLASSES}.")

    def targets(self, task: LabelTask) -> Array:
        """For every row. Rows without a label get arbitrary targets."""
        if not task.classes:
            assert self.numbers is not None
            return np.nan_to_num((self.numbers[:, None] - task.centre) / task.scale)
        places = {name.casefold(): at for at, name in enumerate(task.classes)}
        chosen = np.array([places.get(value.casefold(), 0) for value in self._values])[self._codes]
        return np.eye(len(task.classes))[chosen, -task.width :]
