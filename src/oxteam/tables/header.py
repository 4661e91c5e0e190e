"""Finding a table's header under any titles above it, and finding columns by their names."""

import re
from collections.abc import Sequence

from oxteam.tables.rows import Row

HEAD_ROWS = 30  # a header is looked for among this many


def find_header(rows: Sequence[Row], wanted: Sequence[Sequence[str]] = (), first_data_row: int | None = None) -> int:
    """The index of the header in `rows`, which must not be empty.

    `wanted` has the accepted names of each column that the caller expects, and the header is the first row that
    names most of those columns. If the caller knows where the data starts, the search goes up from there instead.
    With no names to go by, the header is the first row that is over half as full as the fullest: titles fill few cells.
    """
    candidates = range(min(len(rows), HEAD_ROWS)) if first_data_row is None else range(first_data_row - 1, -1, -1)
    if wanted:
        return max(candidates, key=lambda at: sum(bool(columns_named(rows[at], names)) for names in wanted))
    filled = {at: sum(map(bool, rows[at].cells)) for at in candidates}
    return next(at for at in candidates if 2 * filled[at] > max(filled.values()))


def columns_named(header: Row, names: Sequence[str]) -> list[int]:
    """The columns that have one of `names`, in the order of `names`. Case, spaces and punctuation do not count."""
    titles = [_plain(cell) for cell in header.cells]
    return [at for name in map(_plain, names) for at, title in enumerate(titles) if title == name]


def row_wider_than(header: Row, rows: Sequence[Row]) -> Row | None:
    return next((row for row in rows if any(row.cells[len(header.cells) :])), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
