"""Delimited text, however it was saved."""

import csv
import io
import itertools
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from oxteam.errors import UserError, size_in_words

MAX_BYTES = 256_000_000
_SEPARATORS = ",;\t| "
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: tuple[str, ...]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(path: Path) -> list[Row]:
    """The rows that are not empty, titles and header included, with cells stripped of spaces."""
    text = _read_text(path)
    separator = max(_SEPARATORS, key=lambda separator: _regularity(text, separator))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, tuple(cell.strip() for cell in cells)) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from error
    return [row for row in rows if any(row.cells)]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the table {path}: {error.strerror}. Check the path.") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {size_in_words(MAX_BYTES)}, the limit for a table. Remove unused columns.")
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise UserError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
    text = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if text is None:
        raise UserError(f"{path} is not text in an encoding that oxteam knows. Save it as CSV in UTF-8.")
    return unicodedata.normalize("NFC", str(text).lstrip("\ufeff"))


def _regularity(text: str, separator: str) -> float:
    """How many of the first lines `separator` cuts into one same number of cells. Spaces are a last resort."""
    lines = itertools.islice(io.StringIO(text[:100_000], newline=None), 200)
    widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=separator) if len(cells) > 1)
    lines_alike = max(widths.values(), default=0)
    return lines_alike / 2 if separator == " " else lines_alike
