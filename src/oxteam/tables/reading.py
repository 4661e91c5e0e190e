"""What a table's columns hold, as their owner would read them: numbers, dates, categories or free text."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oxteam.errors import UserError, count, some
from oxteam.tables import dates
from oxteam.tables.column import STYLES, Column, bare_numbers, fits, is_missing, read_numbers
from oxteam.tables.table import Table

NUMBERS, DATES, CATEGORIES, WORDS, EMPTY, UNIQUE = "numbers", "dates", "categories", "words", "empty", "unique"

# Among numbers or dates these mean that there is none. Among words, "none" is an answer.
_NO_VALUE = re.compile(
    r"none|nil|nat|missing|unknown|unk|tbd|x|[-\u2013\u2014.?*_]+|#null!"
    r"|\(?(blank|empty|null)\)?|n[./]? ?[adr]\.?|k\. ?a\.?"
    r"|no (data|value|answer)|not (available|applicable|done|measured|recorded|known|tested)",
    re.IGNORECASE,
)
_LIMIT = re.compile(r"(?:[<>]=?|[≤≥])\s*(.+)|(.*\d)\s?\+")
_WITH_UNIT = re.compile(r"(.*\d)\s+([^\d\s][^\s]{0,11})")
_POSTCODE = re.compile(r"zip|post(al)?[ _-]?code|plz|postleitzahl|postnummer|code[ _-]postal", re.IGNORECASE)
_TWO_READINGS = r"^[+-]?([1-9]\d{0,2}\.\d{3}|\d+)$"
_ANSWERS = {"YES", "NO", "TRUE", "FALSE", "POS", "NEG", "MALE"}
_MOST_CODES = 10  # more distinct numbers than this are a measurement
_MEND = "Mend the cell or empty it, or name the column as categorical."


@dataclass(frozen=True)
class Reading:
    """It is stored with a model, so that new rows are read as the training rows were."""

    kind: str
    decimal_mark: str | None = None  # if the column showed one
    day_first: bool | None = None
    kept: list[str] = field(default_factory=list)  # categories that are spelt as a missing value is
    remarks: list[str] = field(default_factory=list)  # for its owner; they may quote cells


@dataclass(frozen=True)
class ReadColumn:
    reading: Reading
    column: Column
    numbers: NDArray[np.float64] | None = None  # with NaN where one is missing; dates are days since 1970

    def categories(self) -> tuple[NDArray[np.int32], list[str]]:
        return self.column.categories(self.reading.kept)


class TableReader:
    def __init__(self, table: Table) -> None:
        self._table = table

    def read(self, column: Column, as_text: bool = False, like: Reading | None = None) -> ReadColumn:
        """`like` fixes the kind, and settles what this table leaves open."""
        if like and like.kind not in (NUMBERS, DATES, EMPTY):
            return ReadColumn(replace(like, remarks=[]), column)
        if not as_text and (plain := _plain_numbers(column)) is not None and not (like and like.kind == DATES):
            return ReadColumn(Reading(EMPTY if np.isnan(plain).all() else NUMBERS), column, plain)
        cells = _Cells(column)
        if not (cells.values or as_text) and (like or all(map(is_missing, cells.absent))):
            return ReadColumn(Reading(EMPTY, remarks=cells.gaps()), column, cells.spread([]))
        if as_text or not cells.values:
            return _text(cells, is_named=as_text)
        if like is None and (why := _why_codes(cells)):
            return _text(cells, remark=why)
        found = self._dates(cells, like) or self._numbers(cells, like)
        if like and (found is None or like.kind not in (EMPTY, found.reading.kind)):
            raise UserError(f"{cells.about(cells.values[0])}, where the model was trained on {like.kind}.")
        return found or _text(cells)

    def _dates(self, cells: "_Cells", like: Reading | None) -> ReadColumn | None:
        if 2 * sum(map(dates.is_date, sample := cells.values[:50])) <= len(sample):
            return None
        orders = dates.possible_orders(cells.values)
        if orders and len(orders) == 2:
            orders = self._date_orders or ({like.day_first} if like and like.day_first is not None else orders)
        if orders is not None and len(orders) != 1:
            example = next(value for value in cells.values if dates.possible_orders([value]))
            problem = "the day or the month may come first" if orders else "other dates have the other order"
            raise UserError(f"{cells.about(example)}, where {problem}. Save the dates as in 2024-03-31.")
        day_first = min(orders) if orders else None
        days = [dates.days_of(value, day_first is not False) for value in cells.values]
        if None in days:
            raise UserError(f"{cells.about(cells.values[days.index(None)])}, among dates. {_MEND}")
        remarks = [] if day_first is None else [f"the {'day' if day_first else 'month'} comes first"]
        remarks += ["years of two digits are taken as 1969 to 2068"] * any(map(dates.has_short_year, sample))
        return ReadColumn(Reading(DATES, None, day_first, [], remarks + cells.gaps()), cells.column, cells.spread(days))

    def _numbers(self, cells: "_Cells", like: Reading | None) -> ReadColumn | None:
        values, remarks = cells.values, []
        with_units = [*takewhile(bool, map(_WITH_UNIT.fullmatch, values))]
        if len(with_units) == len(values) and len(units := {each[2] for each in with_units if each}) == 1:
            values, remarks = [each[1] for each in with_units if each], [f"in {units.pop()}"]
        limits = [_LIMIT.fullmatch(value) for value in values]
        bare = bare_numbers(
            [(each[1] or each[2]) if each else value for each, value in zip(limits, values, strict=True)]
        )
        fitting, is_limit = {mark: fits(bare, mark) for mark in STYLES}, np.array([*map(bool, limits)])
        marks = [mark for mark, fit in fitting.items() if fit.all()]
        if not like and is_limit.all():  # bands, such as <50 and >=50
            return None
        if not marks:
            fit = max(fitting.values(), key=np.sum)
            if like or _is_measurement(cells, fit & ~is_limit):
                raise UserError(f"{cells.about(cells.values[int(np.argmin(fit))])}, among numbers. {_MEND}")
            return None
        readings = {mark: read_numbers(bare, mark) for mark in marks}
        if len(marks) == 2 and len(differing := np.flatnonzero(readings["."] != readings[","])):
            marks = [self._decimal_mark(cells, cells.values[differing[0]], like)]
        elif len(marks) == 2:
            marks = []
        remarks += ["with a decimal comma, and points between thousands"] * (marks == [","])
        if is_limit.any():
            shown = some([repr(value) for value, each in zip(cells.values, limits, strict=True) if each], 3)
            remarks.append(f"{shown} taken as the limit itself, in {count(int(cells.counts[is_limit].sum()), 'row')}")
        reading = Reading(NUMBERS, marks[0] if marks else None, remarks=remarks + cells.gaps())
        return ReadColumn(
            reading, cells.column, cells.column.bounded(cells.spread(readings[marks[0] if marks else "."]))
        )

    def _decimal_mark(self, cells: "_Cells", example: str, like: Reading | None) -> str:
        """For a column such as 46.077, by the other columns, by training, or by what parts the cells."""
        separator = cells.column.separator
        if separator and len(self._decimal_marks) == 1:
            return next(iter(self._decimal_marks))
        if separator in ("", ","):
            return "."
        if like and like.decimal_mark:
            return like.decimal_mark
        if separator != ";" and "," not in example and not self._decimal_marks:
            return "."
        raise UserError(
            f"{cells.about(example)}, where the mark may part thousands or decimals. "
            "Save the table with commas between the cells and decimal points, or as xlsx."
        )

    @cached_property
    def _samples(self) -> list[list[str]]:
        """Of each column of text, the distinct cells in its first rows."""
        texts = (column for column in self._table.columns.values() if pa.types.is_string(column.cells.type))
        return [_Cells(replace(column, cells=column.cells[:5000])).values for column in texts]

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Those that some column proves."""
        fitting = (
            [mark for mark in STYLES if fits(bare_numbers(values), mark).all()] for values in self._samples if values
        )
        return {marks[0] for marks in fitting if len(marks) == 1}

    @cached_property
    def _date_orders(self) -> set[bool] | None:
        """The order of day and month, if the columns that prove one agree."""
        found = [dates.possible_orders(values) for values in self._samples]
        proven = {order for orders in found if orders and len(orders) == 1 for order in orders}
        return proven if len(proven) == 1 else None


class _Cells:
    """A column's distinct cells: `values`, with their `counts`, and apart from them those that may mean nothing."""

    def __init__(self, column: Column) -> None:
        self.column = column
        self.codes, self.every = column.distinct()
        self.is_value = np.array([not (is_missing(each) or _NO_VALUE.fullmatch(each)) for each in self.every], bool)
        counts = np.bincount(self.codes, minlength=len(self.every))
        self.values, self.counts = (
            [each for each, is_one in zip(self.every, self.is_value, strict=True) if is_one],
            counts[self.is_value],
        )
        self.absent = Counter(
            {self.every[at]: int(counts[at]) for at in np.flatnonzero(~self.is_value) if self.every[at]}
        )

    def spread(self, numbers: Any) -> NDArray[np.float64]:
        """From one for each of `values` to one for each row."""
        by_cell = np.full(len(self.every), np.nan)
        by_cell[self.is_value] = numbers
        return by_cell[self.codes]

    def about(self, value: str) -> str:
        row = int(np.argmax(self.codes == self.every.index(value)))
        return f"{self.column.place(row)}: {self.column.name} is {value!r}"

    def gaps(self, only: list[str] | None = None) -> list[str]:
        spelt = [f"{cell!r} ({times:,})" for cell, times in self.absent.most_common() if only is None or cell in only]
        return [f"{some(spelt, 3)} taken as missing"] if spelt else []


def _plain_numbers(column: Column) -> NDArray[np.float64] | None:
    """The quick way, for numbers that can be nothing else."""
    kind = column.cells.type
    if pa.types.is_temporal(kind) or pa.types.is_dictionary(kind) or _POSTCODE.search(column.name):
        return None
    if (numbers := column.cast()) is not None and (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
        has_zeros = pc.any(pc.match_substring_regex(column.cells, r"^0\d")).as_py()
        is_open = (
            pc.all(pc.match_substring_regex(column.cells, _TWO_READINGS)).as_py()
            and pc.any(pc.match_substring(column.cells, ".")).as_py()
        )
        if has_zeros or is_open:
            return None
    return None if numbers is None else column.bounded(numbers)


def _why_codes(cells: _Cells) -> str | None:
    if not all(map(str.isdecimal, cells.values)):
        return None
    if _POSTCODE.search(cells.column.name) and all(3 < len(value) < 10 for value in cells.values):
        return "taken as postcodes, by the column's name"
    padded = next(
        (value for value in cells.values if value[0] == "0" and len(value) > 2), None
    )  # 07 is a month or an hour
    return padded and f"taken as codes, as {padded} has a leading zero"


def _is_measurement(cells: _Cells, is_number: NDArray[np.bool_]) -> bool:
    """Whether its words are stray ones, and not categories beside 1, 2 and 3."""
    distinct, rows, total = int(is_number.sum()), int(cells.counts[is_number].sum()), int(cells.counts.sum())
    if distinct > _MOST_CODES:
        return 2 * distinct >= len(is_number)
    is_varied = 2 * distinct >= rows or any(
        not value.isdecimal() for value in np.array(cells.values, object)[is_number]
    )
    return rows >= 0.95 * total or (total - rows == 1 < rows) or (distinct > 2 and is_varied and 3 * rows >= 2 * total)


def _text(cells: _Cells, is_named: bool = False, remark: str | None = None) -> ReadColumn:
    spelt_as_missing = [cell for cell in cells.absent if is_missing(cell)]
    kept = [cell for cell in spelt_as_missing if _is_like_the_others(cell, cells.values)]
    remarks = [remark] if remark else []
    remarks += [f"{cell!r} taken as a category, as it is like the others" for cell in kept]
    remarks += cells.gaps([cell for cell in spelt_as_missing if cell not in kept])
    kind, rows = CATEGORIES, int(cells.counts.sum())
    if not is_named and rows > _MOST_CODES and 2 * int((cells.counts == 1).sum()) > rows:
        is_prose = np.median([len(value.split()) for value in cells.values[:1000]]) >= 3
        kind = WORDS if is_prose else UNIQUE if cells.counts.max() == 1 else CATEGORIES
    return ReadColumn(Reading(kind, kept=kept, remarks=remarks), cells.column)


def _is_like_the_others(cell: str, others: list[str]) -> bool:
    """NA beside EU and AS, Na beside K and Cl, or - beside + and ++."""
    if cell == "-":
        return any(other.startswith("+") and not any(map(str.isalnum, other)) for other in others)
    pattern = {"NA": "[A-Z]{2,5}", "Na": r"\w+", "Nan": r"\w+", "na": "[a-z]{2}"}.get(cell)
    is_answer = any(other.upper() in _ANSWERS for other in others)
    return bool(pattern and others and not is_answer and all(re.fullmatch(pattern, other) for other in others))
