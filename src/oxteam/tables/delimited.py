"""CSV and its relatives, however they were saved."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from pathlib import Path

from oxteam.errors import UserError
from oxteam.tables.encoding import decode
from oxteam.tables.rows import MAX_ROWS, Row

_SEPARATORS = ",;\t| "
_MARKDOWN = re.compile(r"^ *((```|~~~)\w*|\|?( *:?-{2,}:? *\|)+( *:?-{2,}:?)?) *(?=\r?$)", re.MULTILINE)


def text_and_separator(path: Path, content: bytes, encoding: str | None, tidy: bool = True) -> tuple[str, str]:
    """With `tidy`, the lines that only Markdown needs are emptied."""
    text = unicodedata.normalize("NFC", decode(path, content, encoding).lstrip("\ufeff"))
    if tidy and any(mark in text[:100_000] + text[-1000:] for mark in ("```", "~~~", "-|", "-:|", "- |", ": |")):
        text = _MARKDOWN.sub("", text)
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise UserError(f"{path} has over {MAX_ROWS:,} rows, the limit for a table. Split it.")
    return text, max(_SEPARATORS, key=lambda separator: _regularity(text, separator))


def split_rows(path: Path, text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, tuple(cell.strip() for cell in cells)) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from error
    return [row for row in rows if any(row.cells)]


def _regularity(text: str, separator: str) -> float:
    """How many of the first lines `separator` cuts into one same number of cells. Spaces are a last resort."""
    lines = itertools.islice(io.StringIO(text[:100_000], newline=None), 200)
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        widths.update(len(cells) for cells in csv.reader(lines, delimiter=separator) if len(cells) > 1)
    lines_alike = max(widths.values(), default=0)
    return lines_alike / 2 if separator == " " else lines_alike
