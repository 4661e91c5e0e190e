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
from oxteam.vision.data.folders import ImageFinder, is_image_name
from oxteam.vision.data.label_table import LabelSheet, read_label_sheet
from oxteam.vision.data.problems import ImageProblem, ProblemKind

_NO_LABEL = re.compile(r"|n/?a|nan|null|-?inf|\?|-+|#(n/a|.*[!?])", re.IGNORECASE)  # from R, pandas and spreadsheets
_SUMMARY = re.compile(r"(grand |sub)?totals?\b.*|(sum|count)\b.*", re.IGNORECASE)
_NAMES_AGREE = 0.9
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})([.,]0+)?")


@dataclass
class LabelledImages:
    source: Path
    labels: dict[Path, str]
    names: dict[str, str] = field(default_factory=dict)  # for labels that are codes
    groups: dict[Path, str] = field(default_factory=dict)
    faults: list[ImageProblem] = field(default_factory=list)  # of rows, which are left out

    def only(self, paths: Container[Path]) -> Self:
        return replace(self, labels={path: label for path, label in self.labels.items() if path in paths})


def from_folders(folder: Path, paths: Sequence[Path]) -> LabelledImages:
    depth = len(folder.parts)
    if loose := [path.name for path in paths if len(path.parts) == depth + 1]:
        raise UserError(
            f"{folder} holds {count(len(loose), 'image')} in no class folder ({some(loose, 3)}). "
            "Put each in a folder named after its class, or pass a table of labels with --labels."
        )
    return LabelledImages(folder, {path: unicodedata.normalize("NFC", path.parts[depth]).strip() for path in paths})


def from_table(
    table: Path, finder: ImageFinder, group_column: str | None = None, encoding: str | None = None
) -> LabelledImages:
    sheet, found = read_label_sheet(table, finder, group_column, encoding), LabelledImages(table, {})
    entries = list(_entries(sheet, finder))
    strays = _stray_words(Counter(label for _, _, label in entries))
    found.names = {} if sheet.names is None else _names([e for e in entries if e[2] not in strays], sheet.names)
    named = {name.casefold(): label for label, name in found.names.items()}
    disputed = set()
    for row, matches, label in entries:
        group = "" if sheet.groups is None else row.cell(sheet.groups).casefold()
        if not matches:
            kind, detail = ProblemKind.no_image, f"not in {finder.folder}"
        elif len(matches) > 1:
            kind, detail = ProblemKind.ambiguous, f"could be {some(matches, 3)}; give its folder and extension"
        elif _NO_LABEL.fullmatch(label):
            kind, detail = ProblemKind.no_label, "has no label"
        elif label in strays:
            kind, detail = ProblemKind.no_label, f"is labelled {label!r}, where the other labels are numbers"
        elif group_column and not group:
            kind, detail = ProblemKind.no_label, f"has no {group_column}"
        elif named and sheet.names is not None and named.get(_tidy(row.cell(sheet.names)).casefold(), label) != label:
            kind, detail = ProblemKind.conflict, f"labelled {label}, but named {row.cell(sheet.names)}"
        elif (earlier := found.labels.setdefault(matches[0], label)) != label:
            kind, detail = ProblemKind.conflict, f"labelled {label}, and further up {earlier}"
            disputed.add(matches[0])
        else:
            found.groups.setdefault(matches[0], group)
            continue
        file = row.cell(sheet.files) or "no name"
        found.faults.append(ImageProblem(kind, file, f"{detail} ({table}, line {row.line})"))
    return found.only(found.labels.keys() - disputed)


def _entries(sheet: LabelSheet, finder: ImageFinder) -> Iterator[tuple[Row, list[Path], str]]:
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
    """A word that stands once among many numbers is a typing mistake, not a class."""
    words = {label for label in sizes if not _WHOLE_NUMBER.fullmatch(label) and not _NO_LABEL.fullmatch(label)}
    return {word for word in words if sizes[word] == 1} if len(sizes) > 2 * len(words) else set()


def _names(entries: Sequence[tuple[Row, list[Path], str]], column: int) -> dict[str, str]:
    """Each label's usual name. Nothing, unless the column gives nearly every row of a label a name of its own."""
    seen: dict[str, Counter[str]] = {}
    spellings: dict[str, str] = {}
    for row, _, label in entries:
        if not _NO_LABEL.fullmatch(name := _tidy(row.cell(column))) and not _NO_LABEL.fullmatch(label):
            seen.setdefault(label, Counter())[spellings.setdefault(name.casefold(), name)] += 1
    names = {label: each.most_common(1)[0][0] for label, each in seen.items()}
    agreeing = sum(seen[label][name] for label, name in names.items())
    if agreeing < _NAMES_AGREE * sum(each.total() for each in seen.values()) or len({*names.values()}) < len(names):
        return {}
    return names


def meaning_of(label: str) -> str:
    """The same for all spellings of one label."""
    return _tidy(label).casefold()


def _tidy(label: str) -> str:
    """One spelling of spaces and numbers. Spreadsheets and pandas turn 3 into 3.0, and 03 into 3."""
    label = " ".join(label.split())
    whole = _WHOLE_NUMBER.fullmatch(label)
    return str(int(whole[1])) if whole else label
