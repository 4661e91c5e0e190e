"""One column of a table, read as numbers, as categories or as the text that was typed."""

from collections.abc import Callable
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
# Ways to write a number: the whole cell's pattern, what groups its thousands, and its decimal mark.
_POINT = (rf"^[+-]?((\d+|[1-9]\d{{0,2}}((,|{_GAP})\d{{3}})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$", f",|{_GAP}", ".")
_COMMA = (rf"^[+-]?(\d+|[1-9]\d{{0,2}}((\.|{_GAP})\d{{3}})+)(,\d+)?([eE][+-]?\d+)?$", rf"\.|{_GAP}", ",")
_UNIT = r"\s*[$€£¥%]\s*"


@dataclass(frozen=True)
class Column:
    name: str
    cells: Any  # an Arrow array
    place: Callable[[int], str]  # words for where a row is in its file
    separator: str = ""

    def texts(self) -> list[str]:
        return [cell or "" for cell in self._text().to_pylist()]

    def categories(self) -> tuple[NDArray[np.int32], list[str]]:
        """Each row's place in a list of distinct values, in which a missing one is ""."""
        encoded = self._text().dictionary_encode(null_encoding="encode")
        values = ["" if _is_missing(value) else value for value in encoded.dictionary.to_pylist()]
        return _as_numpy(encoded.indices, np.int32), values

    def numbers(self) -> NDArray[np.float64] | None:
        """With NaN where one is missing. None for a column of text."""
        try:
            found = _as_numpy(pc.cast(self.cells, pa.float64(), safe=False), np.float64)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            codes, values = self.categories()
            if (distinct := self._parse(values, codes)) is None:
                return None
            found = distinct[codes]
        if len(huge := np.flatnonzero(np.abs(found) > 1e30)):
            raise UserError(f"{self.place(huge[0])}: {self.name} is {found[huge[0]]}. Mend the cell, or empty it.")
        return found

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
        text = pc.replace_substring(pc.replace_substring_regex(text_array(values), _UNIT, ""), "\u2212", "-")
        text = pc.replace_substring_regex(text, r"^\((.+)\)$|^(.+)-$", r"-\1\2")  # as accountants write losses
        blank = np.array([not value for value in values])
        fits = {style: blank | pc.match_substring_regex(text, style[0]).to_pylist() for style in (_POINT, _COMMA)}
        readings = [_read(text, *style[1:]) for style, fit in fits.items() if fit.all()]
        if len(readings) == 2 and self.separator != "," and len(at := np.flatnonzero(abs(np.subtract(*readings)) > 0)):
            raise UserError(
                f"{self.place(int(np.argmax(codes == at[0])))}: {self.name} is {values[at[0]]}, where the mark may "
                "part thousands or decimals. Save the column with a decimal point and no mark between thousands."
            )
        if not readings and (fit := max(fits.values(), key=np.sum)).sum() > 10 and fit[codes].mean() > 0.95:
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


def _is_missing(value: str | None) -> bool:
    return value is None or (len(value) < 8 and value.lower() in _MISSING)


def _read(text: Any, grouping: str, decimal: str) -> NDArray[np.float64]:
    plain = pc.replace_substring(pc.replace_substring_regex(text, grouping, ""), decimal, ".")
    return np.array([value or "nan" for value in plain.to_pylist()], dtype=np.float64)


def _as_numpy(array: Any, dtype: type) -> NDArray[Any]:
    """From the buffers, as `to_numpy` imports pandas."""
    valid, data = array.buffers()
    rows = slice(array.offset, array.offset + len(array))
    values: NDArray[Any] = np.frombuffer(data or b"", dtype, rows.stop)[rows]
    if not array.null_count:
        return values
    return np.where(np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[rows], values, np.nan)
