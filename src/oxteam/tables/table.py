"""A table by its columns, from delimited text, xlsx, Parquet or LIBSVM. Needs pyarrow and SciPy."""

import hashlib
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from oxteam.errors import UserError
from oxteam.tables.column import Column, text_array
from oxteam.tables.delimited import split_rows, text_and_separator
from oxteam.tables.header import HEAD_ROWS, find_header, row_wider_than
from oxteam.tables.libsvm import is_libsvm, read_libsvm
from oxteam.tables.reader import ZIP, read_content, read_rows
from oxteam.tables.rows import LIBSVM_LABEL, MAX_ROWS, Row, column_key

_MOST_CELLS = 200_000_000
_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Table:
    source: str
    rows: int
    columns: dict[str, Column]  # by `column_key`
    digest: str  # changes when the content does
    sparse: Any = None  # LIBSVM's features
    dropped: tuple[str, ...] = ()  # in words


def read_table(path: Path, encoding: str | None = None, tidy: bool = True) -> Table:
    """`encoding` is that of text that is not Unicode. `tidy` leaves out Markdown's lines, and notes among the rows."""
    content = read_content(path)
    if content.startswith(b"PAR1"):
        return _from_parquet(path, content)
    if content.startswith(ZIP):
        return _from_rows(path, read_rows(path), "", tidy)
    text, separator = text_and_separator(path, content, encoding, tidy)
    if is_libsvm(text):
        labels, matrix = read_libsvm(path, text)
        cells = pa.Array.from_buffers(pa.float64(), len(labels), [None, pa.py_buffer(labels)])
        columns = {LIBSVM_LABEL: Column(LIBSVM_LABEL, cells, _by_row(str(path)))}
        return Table(str(path), len(labels), columns, _digest([content]), matrix)
    regular = _from_regular_text(path, text, separator, tidy)
    return regular or _from_rows(path, split_rows(path, text, separator), separator, tidy)


def from_memory(data: Any) -> Table:
    """From a data frame, an Arrow table or a dict of columns."""
    try:
        frame = pa.Table.from_pandas(data, preserve_index=False) if hasattr(data, "iloc") else pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(f"The data is not a table ({error}). Give a path, a data frame or a dict.") from error
    return _from_arrow("the table", frame)


def _from_parquet(path: Path, content: bytes) -> Table:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(content))
        if file.metadata.num_rows > MAX_ROWS or file.metadata.num_rows * file.metadata.num_columns > _MOST_CELLS:
            raise UserError(f"{path} is over {MAX_ROWS:,} rows or {_MOST_CELLS:,} cells, the limits. Split it.")
        return _from_arrow(str(path), file.read())
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Write it again.") from error


def _from_arrow(source: str, frame: Any) -> Table:
    names = ["" if name.startswith("__index_level_") else name for name in frame.column_names]
    return _table(source, names, [cells.combine_chunks() for cells in frame.columns], _by_row(source), "")


def _from_regular_text(path: Path, text: str, separator: str, tidy: bool) -> Table | None:
    """The quick way, for text in which every line under the header has all its cells."""
    head = "".join(itertools.islice(io.StringIO(text[:2_000_000], newline=None), HEAD_ROWS))
    if separator == " " or f'{separator} "' in head or not (rows := split_rows(path, head, separator)):
        return None
    header = rows[find_header(rows)]
    numbered = [str(at) for at in range(len(header.cells))]
    try:
        frame = pyarrow.csv.read_csv(
            pa.BufferReader(text.encode()),
            pyarrow.csv.ReadOptions(column_names=numbered, skip_rows=header.line, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(numbered, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        return None
    if all(cells.null_count for cells in frame.columns):
        return None  # it may have rows that are only separators
    if (
        tidy
        and frame.num_rows
        and _is_note(Row(0, tuple(cells[-1].as_py() or "" for cells in frame.columns)), header, True)
    ):
        return None

    def place(row: int) -> str:
        return f"{path}, line {split_rows(path, text, separator)[rows.index(header) + 1 + row].line}"

    return _table(str(path), header.cells, [cells.combine_chunks() for cells in frame.columns], place, separator)


def _from_rows(path: Path, rows: list[Row], separator: str, tidy: bool) -> Table:
    if not rows:
        raise UserError(f"{path} is empty. Give a table with a header and rows.")
    header, *body = rows[find_header(rows) :]
    notes = [row for row in body if tidy and _is_note(row, header, is_at_end=False)]
    while tidy and body and _is_note(body[-1], header, is_at_end=True):
        notes.append(body.pop())
    lines = {row.line: row.cells[0] for row in notes}
    body = [row for row in body if row.line not in lines]
    if long := row_wider_than(header, body):
        raise UserError(f"{path}, line {long.line} has more cells than the header. Put quotes around text.")
    cells = [text_array([row.cell(at) for row in body]) for at in range(len(header.cells))]
    table = _table(str(path), header.cells, cells, lambda row: f"{path}, line {body[row].line}", separator)
    dropped = [f"line {line}, {lines[line][:40]!r}, as it is a note" for line in sorted(lines)]
    return replace(table, dropped=(*table.dropped, *dropped))


def _is_note(row: Row, header: Row, is_at_end: bool) -> bool:
    """A word or a sentence by itself, in a table of several columns. A spreadsheet pads it with empty cells."""
    first, *others = row.cells
    if len(header.cells) < 2 or any(others) or not any(map(str.isalpha, first)):
        return False
    is_sentence = bool(re.search(r"[^\W\d]{2}[\s:]", first))
    if others:
        return is_at_end and len(others) > 1 and (":" in first or len(first.split()) > 3) and is_sentence
    return is_sentence or not any(map(str.isdigit, first))


def _by_row(source: str) -> Callable[[int], str]:
    return lambda row: f"{source}, row {row + 1}"


def _table(source: str, names: Sequence[str], cells: list[Any], place: Callable[[int], str], separator: str) -> Table:
    """Columns with no name, such as the index that pandas writes, are left out."""
    if repeated := [key for key, times in Counter(map(column_key, names)).items() if key and times > 1]:
        raise UserError(f"{source} has two columns named {repeated[0]!r}. Its first row must name each column once.")
    if not cells or not len(cells[0]):
        raise UserError(f"{source} has no rows under its header.")
    dropped = [
        f"column {at + 1}, as it has no name"
        for at, name in enumerate(names)
        if not name.strip() and any(cells[at][:100].to_pylist())
    ]
    if _ends_with_total(cells[0]):
        cells, dropped = [one[:-1] for one in cells], [*dropped, "the last row, as it is a total"]
    named = zip(names, cells, strict=True)
    columns = {column_key(name): Column(name.strip(), one, place, separator) for name, one in named if name.strip()}
    buffers = (buffer for one in cells for buffer in one.buffers()[1:] if buffer)
    return Table(source, len(cells[0]), columns, _digest(buffers), dropped=tuple(dropped))


def _ends_with_total(first: Any) -> bool:
    """As a spreadsheet may. Where the word occurs above too, it is a category."""
    last = first[-1].as_py()
    is_total = isinstance(last, str) and last.strip(" :").lower() in _TOTALS
    return is_total and first.index(last).as_py() == len(first) - 1 > 0


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
