"""Excel's xlsx."""

import datetime
import io
import unicodedata
import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl

from oxteam.errors import UserError, size_in_words
from oxteam.tables.rows import MAX_BYTES, Row

_MOST_CELLS = 50_000_000  # with the empty ones between


def read_workbook(path: Path, content: bytes) -> dict[str, list[Row]]:
    """The sheets that are not hidden, by name. A formula gives the value that was saved with it."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} unpacks to over {size_in_words(MAX_BYTES)}, the limit for a table. Split it.")
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions, which do not matter here
            closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as book,
        ):
            return {sheet.title: _rows(path, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} is not a whole xlsx workbook ({error}). Save it again, as xlsx or CSV.") from error


def _rows(path: Path, sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some programs write wrong ones
    rows, cells_seen = [], 0
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if (cells_seen := cells_seen + 1 + len(values)) > _MOST_CELLS:
            raise UserError(f"{path} spans over {_MOST_CELLS:,} cells, the limit for a sheet. Delete unused columns.")
        if any(cells := tuple(map(_as_typed, values))):
            rows.append(Row(line, cells))
    return rows


def _as_typed(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
