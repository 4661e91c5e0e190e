"""Finding a label table's header and columns, whatever they are called and wherever they stand."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oxteam.errors import UserError, some
from oxteam.tables import Row, read_sheets
from oxteam.tables.header import columns_named, find_header
from oxteam.vision.data.folders import ImageFinder, is_image_name
from oxteam.vision.data.multi_label import HINT
from oxteam.vision.data.split_folders import USUAL_NAMES

NAMES_AGREE = 0.9  # the share of rows on which a column of codes and one of names must agree

# In order of preference. Where a table has one of each, the second names the first's codes.
_LABEL_TITLES = ("label", "labels", "class", "classes", "classid", "labelid", "category", "categoryid", "target", "y")
_NAME_TITLES = ("species", "classname", "labelname", "speciesname", "categoryname")
_LIST_TITLES = ("tags", "tag", "categories")
_NUMBERED_TITLE = re.compile(r"(label|class|species|category|tag)[\W_]*\d+", re.IGNORECASE)
_POSITION_TITLES = (
    *("x", "y", "z", "lat", "lon", "lng", "long", "latitude", "longitude", "easting", "northing", "row", "col"),
    *("column", "xmin", "xmax", "ymin", "ymax", "x1", "x2", "y1", "y2", "width", "height", "w", "h"),
)
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?")
_LOOSE_NUMBER = re.compile(r"[+-]?\d.*|n/?a|nan|", re.IGNORECASE)  # perhaps with a unit, or missing
_YES = re.compile(r"1([.,]0+)?(e[+-]?0+)?|true|t|yes|y|x|present|[\u2713\u2714]", re.IGNORECASE)
_NO = re.compile(r"|0([.,]0+)?(e[+-]?0+)?|false|f|no|n|absent", re.IGNORECASE)
_ROWS_TO_INSPECT = 2000


@dataclass(frozen=True)
class LabelSheet:
    header: Row | None
    rows: Sequence[Row]
    files: int
    groups: int | None
    labels: list[int]  # one column, unless an image may have several labels or there is a column for each class
    names: int | None = None
    column_a_class: bool = False

    def title(self, column: int) -> str:
        return (self.header and self.header.cell(column)) or f"column {column + 1}"

    def overflow(self, row: Row) -> list[str]:
        """The cells past the header, where labels end up if the separator between them was not quoted."""
        is_last = self.header and not self.column_a_class and not any(self.header.cells[self.labels[-1] + 1 :])
        return [cell for cell in row.cells[self.labels[-1] + 1 :] if cell] if is_last else []


def is_marked(cell: str) -> bool | None:
    """Whether a cell in a class's own column says that the class is present. None if it says neither."""
    cell = unicodedata.normalize("NFKC", cell)
    return True if _YES.fullmatch(cell) else False if _NO.fullmatch(cell) else None


def read_label_sheet(
    table: Path, finder: ImageFinder, group_column: str | None, encoding: str | None, multi_label: bool
) -> LabelSheet:
    sheets = read_sheets(table, encoding)
    located = {name: place for name, rows in sheets.items() if (place := _locate_files(rows, finder))}
    if not located:
        raise UserError(f"No column of {table} names images in {finder.folder}. It needs file names and labels.")
    if len(located) > 1:
        raise UserError(f"Several sheets of {table} name images: {some([*located])}. Save each as a file of its own.")
    ((name, (files, first)),) = located.items()
    header, rows = sheets[name][first - 1] if first else None, sheets[name][first:]
    groups = None if group_column is None else _locate_groups(table, header, group_column)
    return _with_labels(table, LabelSheet(header, rows, files, groups, []), multi_label)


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


def _with_labels(table: Path, sheet: LabelSheet, multi_label: bool) -> LabelSheet:
    header, rows = sheet.header, sheet.rows
    taken = {sheet.files, sheet.groups}
    taken |= _positions(sheet, taken)
    labels, names, lists = (
        [column for column in columns_named(header, known) if column not in taken] if header else []
        for known in (_LABEL_TITLES, _NAME_TITLES, _LIST_TITLES if multi_label else ())
    )
    others = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell and at not in taken})
    if len(others) > 1 and _is_row_number(rows, others[0]):
        del others[0]
    if labels and names and _is_y(sheet, labels[0]) and not _are_codes(rows, labels[0], names[0]):
        labels = []  # a position or a year
    titled = labels or names or lists
    marks = _class_columns(sheet, others) if multi_label or not titled else []
    if multi_label and len(marks) > 1 and {*titled} <= {*marks}:
        return replace(sheet, labels=marks, column_a_class=True)
    numbered = [at for at in others if _NUMBERED_TITLE.fullmatch(sheet.title(at))]
    if multi_label and numbered:
        kinds = {re.sub(r"[\W_\d]", "", sheet.title(at).casefold()) for at in numbered}
        if len(kinds) == 1 and header and (not titled or titled[0] in columns_named(header, [*kinds])):
            return replace(sheet, labels=sorted(titled[:1] + numbered))
    if header and titled:
        twins = columns_named(header, [header.cell(titled[0])])
        if any(row.cell(twin) != row.cell(titled[0]) for twin in twins[1:] for row in rows):
            if multi_label:
                return replace(sheet, labels=twins)
            raise UserError(f"{table} has several columns named {header.cell(titled[0])}, which differ. Keep one.")
        return replace(sheet, labels=titled[:1], names=names[0] if labels and names else None)
    if len(inside := [at for at in others if not header or at < len(header.cells)]) == 1:
        return replace(sheet, labels=inside)
    if multi_label and others and not header:
        return replace(sheet, labels=others)
    if len(others) == 1:
        return replace(sheet, labels=others)
    if not others:
        raise UserError(f"{table} has file names but no labels. Add a column named Label.")
    if marks == others:
        return replace(sheet, labels=marks, column_a_class=True)
    titles, hint = some([sheet.title(at) for at in others], 10), f"; or {HINT}" if marks[1:] or numbered[1:] else ""
    raise UserError(f"Cannot tell which column of {table} holds the labels: {titles}. Name it Label{hint}.")


def column_notes(table: Path, sheet: LabelSheet, has_names: bool) -> list[str]:
    """Where another reading of the table was possible."""
    titles, sample = [sheet.title(at) for at in sheet.labels], _sample(sheet)
    unused = {
        sheet.title(at): cells
        for at, title in enumerate(sheet.header.cells if sheet.header else ())
        if title and at not in (sheet.files, sheet.groups, *sheet.labels, sheet.names if has_names else None)
        if (cells := {row.cell(at).casefold() for row in sample} - {""})
    }
    notes = []
    if sheet.column_a_class:
        rest = f" These are not: {some([*unused], 30)}." if unused else ""
        notes.append(f"In {table}, these columns are the classes: {some(titles, 30)}.{rest}")
    elif sheet.names is not None and not has_names:
        other = sheet.title(sheet.names)
        notes.append(
            f"In {table}, the labels are the column {titles[0]}, not {other}. To use {other}, remove {titles[0]}."
        )
    elif further := [title for title in unused if _NUMBERED_TITLE.fullmatch(title)]:
        notes.append(f"In {table}, the labels are the column {some(titles)}, without {some(further)}; {HINT}.")
    elif unused and not has_names and _is_y(sheet, sheet.labels[0]):
        notes.append(f"In {table}, the labels are the column {titles[0]}. To use {some([*unused])}, name it Label.")
    elif {*map(str.casefold, unused)} & {"x", "y"} == {"y"} and _is_name_column(sheet, sheet.labels[0]):
        notes.append(f"In {table}, the labels are the column {titles[0]}, not y. To use y, name it Label.")
    return notes + [
        f"In {table}, the column {title} does not divide the images. "
        "To keep that division, save each part as a table of its own, for --labels, --val and --test."
        for title, cells in unused.items()
        if len(cells) > 1 and cells <= USUAL_NAMES.keys()
    ]


def _is_y(sheet: LabelSheet, column: int) -> bool:
    return sheet.title(column).casefold() == "y"


def _is_name_column(sheet: LabelSheet, column: int) -> bool:
    return sheet.header is not None and column in columns_named(sheet.header, _NAME_TITLES)


def _are_codes(rows: Sequence[Row], codes: int, names: int) -> bool:
    """Whether nearly every row has its name's usual code."""
    pairs = Counter((row.cell(names).casefold(), row.cell(codes)) for row in rows if row.cell(names))
    usual = {name: times for (name, _), times in reversed(pairs.most_common())}
    return sum(usual.values()) >= NAMES_AGREE * pairs.total()


def _positions(sheet: LabelSheet, taken: set[int | None]) -> set[int]:
    """The columns that say where in the picture, or on the ground, something is. A lone y is a label."""
    if sheet.header is None:
        return set()
    columns = {*columns_named(sheet.header, _POSITION_TITLES)}
    columns |= {
        at for at, title in enumerate(sheet.header.cells) if re.fullmatch(r"(?i)[xy][\W_].*|.*[\W_][xy]", title)
    }
    sample, pair = _sample(sheet), {*columns_named(sheet.header, ["x", "y"])} - taken
    if len(pair) < 2 or not all(_LOOSE_NUMBER.fullmatch(row.cell(at)) for row in sample for at in pair):
        pair = set()
    columns = pair | {
        at
        for at in columns - taken
        if 2 * sum(bool(_NUMBER.fullmatch(row.cell(at))) for row in sample) > sum(bool(row.cell(at)) for row in sample)
    }
    return columns if len(columns) > 1 else set()


def _class_columns(sheet: LabelSheet, candidates: list[int]) -> list[int]:
    """Those of 0 and 1. A few other cells are allowed, so that a typing mistake is reported and loses no class."""
    rows = _sample(sheet)
    titled = [at for at in candidates if sheet.header and sheet.header.cell(at)]
    filled = {at: [row.cell(at) for row in rows if row.cell(at)] for at in titled}
    return [
        at for at, cells in filled.items() if sum(is_marked(cell) is not None for cell in cells) >= 0.7 * len(cells)
    ]


def _sample(sheet: LabelSheet) -> Sequence[Row]:
    return sheet.rows[:: 1 + len(sheet.rows) // (10 * _ROWS_TO_INSPECT)]


def _is_row_number(rows: Sequence[Row], column: int) -> bool:
    """As pandas and R write before the first column."""
    cells = [row.cell(column) for row in rows]
    return column == 0 and all(cell.isdecimal() for cell in cells) and len(set(cells)) == len(cells)


def _locate_groups(table: Path, header: Row | None, title: str) -> int:
    if header is None or not (columns := columns_named(header, [title])):
        titles = some(header.cells, 20) if header else "unnamed"
        raise UserError(f"{table} has no column {title!r}. Its columns are: {titles}.")
    return columns[0]
