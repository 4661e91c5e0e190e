"""Reading a table, whose kind is told by its content and not by its name."""

import gzip
import os
import zlib
from pathlib import Path

from oxteam.errors import UserError, size_in_words
from oxteam.tables.delimited import split_rows, text_and_separator
from oxteam.tables.rows import MAX_BYTES, Row

ZIP, _GZIP, _OLD_EXCEL = b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0"


def read_sheets(path: Path, encoding: str | None = None) -> dict[str, list[Row]]:
    """Each sheet's rows that are not empty, titles and header included, with cells stripped of spaces.

    Delimited text is one sheet, named "". `encoding` is that of text that is not Unicode.
    """
    content = read_content(path)
    if content.startswith(ZIP):
        from oxteam.tables.workbook import read_workbook  # openpyxl takes a moment to import

        return read_workbook(path, content)
    return {"": split_rows(path, *text_and_separator(path, content, encoding))}


def read_rows(path: Path, encoding: str | None = None) -> list[Row]:
    """The rows of the longest sheet."""
    return max(read_sheets(path, encoding).values(), key=len, default=[])


def read_content(path: Path) -> bytes:
    """The file's bytes, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            content = None if os.fstat(file.fileno()).st_size > MAX_BYTES else stream.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read the table {path}: {error}. Copy it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read the table {path}: {error.strerror}. Check the path.") from error
    if content is None or len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {size_in_words(MAX_BYTES)}, the limit for a table. Remove unused columns.")
    if content.startswith(_OLD_EXCEL):
        raise UserError(f"{path} is an old Excel file, or has a password. Save it as xlsx or CSV, without one.")
    return content
