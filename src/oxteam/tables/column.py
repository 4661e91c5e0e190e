"""One column of a table, read as numbers, as categories or as the text that was typed."""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oxteam.errors import UserError

_MISSING = ("", "?", "-", ".", "na", "n/a", "nan", "null", "#n/a", "#div/0!", "#value!", "#num!", "#ref!")
_GAP = "[ '\u00a0\u202f\u2019]"
# Ways to write a number, by their decimal mark: the whole cell's pattern, and what groups its thousands.
STYLES = {
    ".": (rf"^[+-]?((\d+|[1-9]\d{{0,2}}((,|{_GAP})\d{{3}})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$", f",|{_GAP}"),
    ",": (rf"^[+-]?(\d+|[1-9]\d{{0,2}}((\.|{_GAP})\d{{3}})+)(,\d+)?([eE][+-]?\d+)?$", rf"\.|{_GAP}"),
}
_UNIT = r"\s*[$€£¥%]\s*"


@dataclass(frozen=True)
class Column:
    name: str
    cells: Any  # an Arrow array
    place: Callable[[int], str]  # words for where a row is in its file
    separator: str = ""

    def texts(self) -> list[str]:
        return [cell or "" for cell in self._text().to_pylist()]

    def distinct(self) -> tuple[NDArray[np.int32], list[str]]:
        """Each row's place in a list of the cells as they were typed."""
        encoded = self._text().dictionary_encode(null_encoding="encode")
        return _as_numpy(encoded.indices, np.int32), [value or "" for value in encoded.dictionary.to_pylist()]

    def categories(self, kept: Container[str] = ()) -> tuple[NDArray[np.int32], list[str]]:
        """As `distinct`, but a missing value is "", unless its spelling is `kept`."""
        codes, values = self.distinct()
        return codes, ["" if is_missing(value) and value not in kept else value for value in values]

    def cast(self) -> NDArray[np.float64] | None:
        """If every cell is a number as programs write them, or is empty."""
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return _as_numpy(pc.cast(self.cells, pa.float64(), safe=False), np.float64)
        return None

    def bounded(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        if len(huge := np.flatnonzero(np.abs(numbers) > 1e30)):
            raise UserError(f"{self.place(huge[0])}: {self.name} is {numbers[huge[0]]}. Mend the cell, or empty it.")
        return numbers

    def numbers(self) -> NDArray[np.float64] | None:
        """By this column alone, as federations of version 1 read it; reading.py does better. None if it is text."""
        if (found := self.cast()) is None:
            codes, values = self.categories()
            if (distinct := self._parse(values, codes)) is None:
                return None
            found = distinct[codes]
        return self.bounded(found)

    def _text(self) -> Any:
        try:
            return pc.utf8_trim_whitespace(pc.cast(self.cells, pa.string()))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise UserError(f"The column {self.name} holds {self.cells.type}, not numbers or text. Drop it.") from error

    def _parse(self, values: list[str], codes: NDArray[np.int32]) -> NDArray[np.float64] | None:
        with suppress(ValueError):
            if "_" not in "".join(values):  # which Python reads as a mark between digits
                return np.array([value or "nan" for value in values], dtype=np.float64)
        if 2 * sum(any(map(str.isdigit, value)) for value in values[:200]) < len(values[:200]) - 1:
            return None
        text, blank = bare_numbers(values), np.array([not value for value in values])
        fitting = {mark: blank | fits(text, mark) for mark in STYLES}
        readings = [read_numbers(text, mark) for mark, fit in fitting.items() if fit.all()]
        if len(readings) == 2 and self.separator != "," and len(at := np.flatnonzero(abs(np.subtract(*readings)) > 0)):
            raise UserError(
                f"{self.place(int(np.argmax(codes == at[0])))}: {self.name} is {values[at[0]]}, where the mark may "
                "part thousands or decimals. Save the column with a decimal point and no mark between thousands."
            )
        if not readings and (fit := max(fitting.values(), key=np.sum)).sum() > 10 and fit[codes].mean() > 0.95:
            row = int(np.argmin(fit[codes]))
            raise UserError(
                f"{self.place(row)}: {self.name} is {values[codes[row]]!r}, among numbers. "
                "Mend the cell or empty it, or name the column as categorical."
            )
        return readings[0] if readings else None


def text_array(texts: list[str] | tuple[str, ...]) -> Any:
    """Built from buffers, as `pa.array` imports pandas."""
    encoded = [text.encode() for text in texts]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(texts), [None, pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))])


def is_missing(value: str) -> bool:
    return len(value) < 8 and value.lower() in _MISSING


def bare_numbers(values: list[str]) -> Any:
    """Without currency and percent signs, and with a plain minus."""
    text = pc.replace_substring(pc.replace_substring_regex(text_array(values), _UNIT, ""), "\u2212", "-")
    return pc.replace_substring_regex(text, r"^\((.+)\)$|^(.+)-$", r"-\1\2")  # as accountants write losses


def fits(text: Any, decimal_mark: str) -> NDArray[np.bool_]:
    return np.array(pc.match_substring_regex(text, STYLES[decimal_mark][0]).to_pylist(), bool)


def read_numbers(text: Any, decimal_mark: str) -> NDArray[np.float64]:
    plain = pc.replace_substring(pc.replace_substring_regex(text, STYLES[decimal_mark][1], ""), decimal_mark, ".")
    return np.array([value or "nan" for value in plain.to_pylist()], dtype=np.float64)


def _as_numpy(array: Any, dtype: type) -> NDArray[Any]:
    """From the buffers, as `to_numpy` imports pandas."""
    valid, data = array.buffers()
    rows = slice(array.offset, array.offset + len(array))
    values: NDArray[Any] = np.frombuffer(data or b"", dtype, rows.stop)[rows]
    if not array.null_count:
        return values
    return np.where(np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[rows], values, np.nan)
