"""Which image has which label: from one folder a class, or from a table."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from oxteam.errors import UserError, count, some
from oxteam.tables import Row
from oxteam.vision.columns import Sheet, read_label_sheet
from oxteam.vision.faults import Fault, Kind
from oxteam.vision.folders import ImageFinder, is_image_name

_NO_LABEL = re.compile(r"|n/?a|nan|null|-?inf|\?|-+|#(n/a|.*[!?])", re.IGNORECASE)  # from R, pandas and spreadsheets
_SUMMARY = re.compile(r"(grand |sub)?totals?\b.*|(sum|count)\b.*", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})([.,]0+)?")


@dataclass
class Labelled:
    source: Path
    labels: dict[Path, str]
    names: dict[str, str] = field(default_factory=dict)  # for labels that are codes
    groups: dict[Path, str] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)  # of rows, which are left out

    def only(self, paths: Container[Path]) -> Self:
        return replace(self, labels={path: label for path, label in self.labels.items() if path in paths})


def from_folders(folder: Path, paths: Sequence[Path]) -> Labelled:
    depth = len(folder.parts)
    if loose := [path.name for path in paths if len(path.parts) == depth + 1]:
        raise UserError(
            f"{folder} holds {count(len(loose), 'image')} in no class folder ({some(loose, 3)}). "
            "Put each in a folder named after its class, or pass a table of labels with --labels."
        )
    return Labelled(folder, {path: unicodedata.normalize("NFC", path.parts[depth]).strip() for path in paths})


def from_table(table: Path, finder: ImageFinder, group_column: str | None = None) -> Labelled:
    sheet, found = read_label_sheet(table, finder, group_column), Labelled(table, {})
    entries = list(_entries(sheet, finder))
    strays = _stray_words(Counter(label for _, _, label in entries))
    disputed = set()
    for row, matches, label in entries:
        group = "" if sheet.groups is None else row.cell(sheet.groups).casefold()
        if not matches:
            kind, detail = Kind.no_image, f"not in {finder.folder}"
        elif len(matches) > 1:
            kind, detail = Kind.ambiguous, f"could be {some(matches, 3)}; give its folder and extension"
        elif _NO_LABEL.fullmatch(label):
            kind, detail = Kind.no_label, "has no label"
        elif label in strays:
            kind, detail = Kind.no_label, f"is labelled {label!r}, where the other labels are numbers"
        elif group_column and not group:
            kind, detail = Kind.no_label, f"has no {group_column}"
        elif (earlier := found.labels.setdefault(matches[0], label)) != label:
            kind, detail = Kind.conflict, f"labelled {label}, and further up {earlier}"
            disputed.add(matches[0])
        else:
            found.groups.setdefault(matches[0], group)
            continue
        found.faults.append(Fault(kind, row.cell(sheet.files) or "no name", f"{detail} ({table}, line {row.line})"))
    found.names = {} if sheet.names is None else _names(entries, sheet.names)
    return found.only(found.labels.keys() - disputed)


def _entries(sheet: Sheet, finder: ImageFinder) -> Iterator[tuple[Row, list[Path], str]]:
    """The rows that are meant as data, each with the images that it may name, and its label."""
    spellings: dict[str, str] = {}  # Lantana and lantana are one class
    for row in sheet.rows:
        name, label = row.cell(sheet.files), _tidy(row.cell(sheet.labels))
        if not (matches := finder.find(name)):
            first_cell = next(filter(None, row.cells))
            is_remark = _SUMMARY.fullmatch(first_cell) or (not label and (" " in name or not name))
            is_header = sheet.header and row.cells == sheet.header.cells  # of tables joined end to end
            if is_header or first_cell.startswith("#") or (is_remark and not is_image_name(name)):
                continue
        yield row, matches, spellings.setdefault(label.casefold(), label)


def _stray_words(sizes: Counter[str]) -> set[str]:
    """A word that stands once among many numbers is a slip, not a class."""
    words = {label for label in sizes if not _WHOLE_NUMBER.fullmatch(label) and not _NO_LABEL.fullmatch(label)}
    return {word for word in words if sizes[word] == 1} if len(sizes) > 2 * len(words) else set()


def _names(entries: Sequence[tuple[Row, list[Path], str]], column: int) -> dict[str, str]:
    """Nothing, unless the column gives each label one name of its own."""
    names: dict[str, str] = {}
    for row, _, label in entries:
        name = _tidy(row.cell(column))
        if _NO_LABEL.fullmatch(name) or _NO_LABEL.fullmatch(label):
            continue
        if names.setdefault(label, name).casefold() != name.casefold():
            return {}
    return names if len({name.casefold() for name in names.values()}) == len(names) else {}


def meaning_of(label: str) -> str:
    """The same for all spellings of one label."""
    return _tidy(label).casefold()


def _tidy(label: str) -> str:
    """One spelling of spaces and numbers. Spreadsheets and pandas turn 3 into 3.0, and 03 into 3."""
    label = " ".join(unicodedata.normalize("NFKC", label).split())
    whole = _WHOLE_NUMBER.fullmatch(label)
    return str(int(whole[1])) if whole else label
