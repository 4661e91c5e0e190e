"""Reading a table, whose kind is told by its content and not by its name."""

import os
from pathlib import Path

from oxteam.errors import UserError, size_in_words
from oxteam.tables.delimited import read_delimited
from oxteam.tables.rows import MAX_BYTES, Row

ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """Each sheet's rows that are not empty, titles and header included, with cells stripped of spaces.

    Delimited text is one sheet, named "".
    """
    content = read_content(path)
    if content.startswith(ZIP):
        from oxteam.tables.workbook import read_workbook  # openpyxl takes a moment to import

        return read_workbook(path, content)
    return {"": read_delimited(path, content)}


def read_content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = None if os.fstat(file.fileno()).st_size > MAX_BYTES else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the table {path}: {error.strerror}. Check the path.") from error
    if content is None or len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {size_in_words(MAX_BYTES)}, the limit for a table. Remove unused columns.")
    if content.startswith(_OLD_EXCEL):
        raise UserError(f"{path} is an old Excel file, or has a password. Save it as xlsx or CSV, without one.")
    return content
