"""Finding a label table's header and columns, whatever they are called and wherever they stand."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oxteam.errors import UserError, some
from oxteam.tables import Row, read_sheets
from oxteam.tables.header import columns_named, find_header
from oxteam.vision.data.folders import ImageFinder, is_image_name

# In order of preference. Where a table has one of each, the second names the first's codes.
_LABEL_TITLES = ("label", "labels", "class", "classes", "classid", "labelid", "category", "categoryid", "target", "y")
_NAME_TITLES = ("species", "classname", "labelname", "speciesname", "categoryname")
_ROWS_TO_INSPECT = 2000


@dataclass(frozen=True)
class LabelSheet:
    header: Row | None
    rows: Sequence[Row]
    files: int
    labels: int
    names: int | None
    groups: int | None


def read_label_sheet(table: Path, finder: ImageFinder, group_column: str | None, encoding: str | None) -> LabelSheet:
    sheets = read_sheets(table, encoding)
    located = {name: place for name, rows in sheets.items() if (place := _locate_files(rows, finder))}
    if not located:
        raise UserError(f"No column of {table} names images in {finder.folder}. It needs file names and labels.")
    if len(located) > 1:
        raise UserError(f"Several sheets of {table} name images: {some([*located])}. Save each as a file of its own.")
    ((name, (files, first)),) = located.items()
    header, rows = sheets[name][first - 1] if first else None, sheets[name][first:]
    groups = None if group_column is None else _locate_groups(table, header, group_column)
    return LabelSheet(header, rows, files, *_locate_labels(table, header, rows, {files, groups}), groups)


def _locate_files(rows: Sequence[Row], finder: ImageFinder) -> tuple[int, int] | None:
    """The column of file names and the first row of data, found from the cells."""
    votes: Counter[int] = Counter()
    distinct: dict[int, set[str]] = {}
    for row in rows[:: 1 + len(rows) // _ROWS_TO_INSPECT]:
        for at, cell in enumerate(row.cells):
            if cell and (vote := 2 * is_image_name(cell) + bool(finder.find(cell))):
                votes[at] += vote
                distinct.setdefault(at, set()).add(cell)
    if not votes:
        return None
    # Labels such as 0, 1, 2 can look like files named by number, but they repeat. An index has no title.
    best = [column for column, score in votes.items() if score >= 0.5 * max(votes.values())]

    def names_an_image(cell: str) -> bool:
        return is_image_name(cell) or bool(finder.find(cell))

    firsts = {column: next(at for at, row in enumerate(rows) if names_an_image(row.cell(column))) for column in best}
    untitled = {column for column, first in firsts.items() if first and not rows[first - 1].cell(column)}
    column = max(best, key=lambda at: (at not in untitled, len(distinct[at]), votes[at]))
    first = firsts[column]
    return column, find_header(rows, [_LABEL_TITLES + _NAME_TITLES], first) + 1 if first else 0


def _locate_labels(
    table: Path, header: Row | None, rows: Sequence[Row], taken: set[int | None]
) -> tuple[int, int | None]:
    labels, names = (
        [column for column in columns_named(header, known) if column not in taken] if header else []
        for known in (_LABEL_TITLES, _NAME_TITLES)
    )
    if header and (labels or names):
        chosen = (labels or names)[0]
        twins = columns_named(header, [header.cell(chosen)])
        if any(row.cell(twin) != row.cell(chosen) for twin in twins[1:] for row in rows):
            raise UserError(f"{table} has several columns named {header.cell(chosen)}, which differ. Keep one.")
        return chosen, names[0] if labels and names else None
    others = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell and at not in taken})
    if len(others) > 1 and _is_row_number(rows, others[0]):
        del others[0]
    if len(others) == 1:
        return others[0], None
    if not others:
        raise UserError(f"{table} has file names but no labels. Add a column named Label.")
    titles = [header.cell(at) if header and header.cell(at) else f"column {at + 1}" for at in others]
    raise UserError(f"Cannot tell which column of {table} holds the labels: {some(titles, 10)}. Name it Label.")


def _is_row_number(rows: Sequence[Row], column: int) -> bool:
    """As pandas and R write before the first column."""
    cells = [row.cell(column) for row in rows]
    return column == 0 and all(cell.isdecimal() for cell in cells) and len(set(cells)) == len(cells)


def _locate_groups(table: Path, header: Row | None, title: str) -> int:
    if header is None or not (columns := columns_named(header, [title])):
        titles = some(header.cells, 20) if header else "unnamed"
        raise UserError(f"{table} has no column {title!r}. Its columns are: {titles}.")
    return columns[0]
