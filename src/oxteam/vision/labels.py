"""Which image has which label: from one folder a class, or from a table."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from oxteam.errors import UserError, count, some
from oxteam.tables import Row, read_rows
from oxteam.vision.folders import ImageFinder, is_image_name, list_images

# In order of preference. Where a table has one of each, the second names the first's codes.
_LABEL_COLUMNS = ("label", "labels", "class", "classid", "labelid", "category", "target", "y")
_NAME_COLUMNS = ("species", "classname", "labelname", "speciesname")
_ROWS_TO_INSPECT = 2000
_NO_LABEL = re.compile(
    r"|n/?a|nan|null|-?inf|\?|#(n/a|.*[!?])", re.IGNORECASE
)  # as R, pandas and spreadsheets write it


@dataclass
class Labelled:
    source: Path
    labels: dict[Path, str]
    names: dict[str, str] = field(default_factory=dict)  # for labels that are codes
    groups: dict[Path, str] = field(default_factory=dict)


def from_folders(folder: Path) -> Labelled:
    paths = list_images(folder)
    if loose := [path.name for path in paths if path.parent == folder]:
        raise UserError(
            f"{folder} holds {count(len(loose), 'image')} in no class folder ({some(loose, 3)}). "
            "Put each in a folder named after its class, or pass a table of labels with --labels."
        )
    return Labelled(folder, {path: unicodedata.normalize("NFC", path.relative_to(folder).parts[0]) for path in paths})


def from_table(table: Path, folder: Path, finder: ImageFinder, group_column: str | None = None) -> Labelled:
    rows = read_rows(table)
    file_column, first = _locate_files(table, folder, rows, finder)
    header, rows = rows[first - 1] if first else None, rows[first:]
    group_at = None if group_column is None else _locate_groups(table, header, group_column)
    label_column, name_column = _locate_labels(table, header, rows, {file_column, group_at})

    found = Labelled(table, {})
    missing = []
    spellings: dict[str, str] = {}  # Lantana and lantana are one class
    for row in rows:
        name, label = row.cell(file_column), _tidy_label(row.cell(label_column))
        label = spellings.setdefault(label.casefold(), label)
        where = f"{table}, line {row.line}"
        matches = finder.find(name)
        if (header and row.cells == header.cells) or (row.cells[0].startswith("#") and not matches):
            continue  # tables joined end to end, and comments
        if not matches:
            missing.append(f"{name or 'no file name'} (line {row.line})")
        elif len(matches) > 1:
            raise UserError(f"{where}: {name} could be {some(matches)}. Give its folder and extension.")
        elif _NO_LABEL.fullmatch(label):
            raise UserError(f"{where}: {name} has no label. Give it one, or remove the row.")
        elif (earlier := found.labels.setdefault(matches[0], label)) != label:
            raise UserError(f"{where}: {name} is labelled {label}, and further up {earlier}. Keep one of the rows.")
        elif group_at is not None and not found.groups.setdefault(matches[0], row.cell(group_at).casefold()):
            raise UserError(f"{where}: {name} has no {group_column}. Give it one, or remove the row.")
        elif name_column is not None and row.cell(name_column):
            shown = _tidy_label(row.cell(name_column))
            if found.names.setdefault(label, shown).casefold() != shown.casefold():
                name_column, found.names = None, {}  # not names of the labels after all
    if missing:
        raise UserError(
            f"{table} has {count(len(missing), 'row')} with no image in {folder}: {some(missing)}. "
            "Add the images, or remove the rows."
        )
    if len(set(found.names.values())) < len(found.names):
        found.names = {}
    return found


def _locate_files(table: Path, folder: Path, rows: Sequence[Row], finder: ImageFinder) -> tuple[int, int]:
    """The column of file names and the first row of data, found from the cells, whatever the header calls them."""
    votes: Counter[int] = Counter()
    for row in rows[:: 1 + len(rows) // _ROWS_TO_INSPECT]:
        votes.update({at: 2 * is_image_name(cell) + bool(finder.find(cell)) for at, cell in enumerate(row.cells)})
    if not +votes:
        raise UserError(f"No column of {table} names images in {folder}. It needs file names and labels.")
    # Labels such as 0, 1, 2 can look like files named by number, but they repeat.
    best = [column for column, score in votes.items() if score >= 0.5 * max(votes.values())]
    column = max(best, key=lambda at: (len({row.cell(at) for row in rows if finder.find(row.cell(at))}), votes[at]))
    first = next(at for at, row in enumerate(rows) if is_image_name(row.cell(column)) or finder.find(row.cell(column)))
    headers = [at for at in range(first) if _columns_named(rows[at], (*_LABEL_COLUMNS, *_NAME_COLUMNS))]
    return column, headers[-1] + 1 if headers else first


def _locate_labels(
    table: Path, header: Row | None, rows: Sequence[Row], taken: set[int | None]
) -> tuple[int, int | None]:
    labels, names = (
        [column for column in _columns_named(header, known) if column not in taken] if header else []
        for known in (_LABEL_COLUMNS, _NAME_COLUMNS)
    )
    if labels or names:
        return (labels or names)[0], names[0] if labels and names else None
    others = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell and at not in taken})
    if len(others) == 1:
        return others[0], None
    if not others:
        raise UserError(f"{table} has file names but no labels. Add a column named Label.")
    titles = [header.cell(at) if header and header.cell(at) else f"column {at + 1}" for at in others]
    raise UserError(f"Cannot tell which column of {table} holds the labels: {some(titles, 10)}. Name it Label.")


def _locate_groups(table: Path, header: Row | None, title: str) -> int:
    if header is None or not (columns := _columns_named(header, [_plain_title(title)])):
        raise UserError(
            f"{table} has no column {title!r}. Its columns are: {some(header.cells, 20) if header else 'unnamed'}."
        )
    return columns[0]


def _plain_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _columns_named(header: Row, known: Sequence[str]) -> list[int]:
    titles = [_plain_title(cell) for cell in header.cells]
    return [titles.index(title) for title in known if title in titles]


def _tidy_label(label: str) -> str:
    """One spelling of spaces and digits. Spreadsheets and pandas turn 3 into 3.0."""
    label = " ".join(unicodedata.normalize("NFKC", label).split())
    whole = re.fullmatch(r"(-?\d+)[.,]0+", label)
    return whole[1] if whole else label
