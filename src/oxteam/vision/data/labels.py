"""Which image has which label: from one folder a class, or from a table."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from oxteam.errors import UserError, count, some
from oxteam.tables import Row
from oxteam.vision.data.folders import ImageFinder, is_image_name
from oxteam.vision.data.label_table import NAMES_AGREE, LabelSheet, column_notes, is_marked, read_label_sheet
from oxteam.vision.data.multi_label import HINT, JOINER, LabelSplitter, join, looks_joined, parts_of
from oxteam.vision.data.problems import ImageProblem, ProblemKind

_NO_LABEL = re.compile(r"|n/?a|nan|null|-?inf|\?|-+|#(n/a|.*[!?])", re.IGNORECASE)  # from R, pandas and spreadsheets
_SUMMARY = re.compile(r"(grand |sub)?totals?\b.*|(sum|count)\b.*", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})([.,]0+)?")


@dataclass
class LabelledImages:
    source: Path
    labels: dict[Path, str]  # with `multi_label`, each image's labels joined by semicolons
    names: dict[str, str] = field(default_factory=dict)  # for labels that are codes
    groups: dict[Path, str] = field(default_factory=dict)
    faults: list[ImageProblem] = field(default_factory=list)  # of rows, which are left out
    notes: list[str] = field(default_factory=list)
    multi_label: bool = False
    unsplit: list[str] = field(default_factory=list)  # cells that list several labels, where one was expected

    def distinct(self) -> set[str]:
        return {label for cell in set(self.labels.values()) for label in self.labels_in(cell)}

    def labels_in(self, cell: str) -> list[str]:
        return parts_of(cell) if self.multi_label else [cell]

    def only(self, paths: Container[Path]) -> Self:
        return replace(self, labels={path: label for path, label in self.labels.items() if path in paths})


def from_folders(
    folder: Path, paths: Sequence[Path], multi_label: bool = False, known: Collection[str] = ()
) -> LabelledImages:
    depth = len(folder.parts)
    if loose := [path.name for path in paths if len(path.parts) == depth + 1]:
        raise UserError(
            f"{folder} holds {count(len(loose), 'image')} in no class folder ({some(loose, 3)}). "
            "Put each in a folder named after its class, or pass a table of labels with --labels."
        )
    labels = {path: unicodedata.normalize("NFC", path.parts[depth]).strip() for path in paths}
    if not multi_label:
        return _with_unsplit(LabelledImages(folder, labels))
    splitter = LabelSplitter(labels.values(), known)
    labels = {path: join(splitter.split(name)) for path, name in labels.items()}
    return LabelledImages(folder, labels, notes=_separator_notes(folder, splitter), multi_label=True)


def from_table(
    table: Path,
    finder: ImageFinder,
    group_column: str | None = None,
    encoding: str | None = None,
    multi_label: bool = False,
    known: Collection[str] = (),
) -> LabelledImages:
    """`known` are classes from elsewhere, which help to tell a list of labels from one name."""
    sheet = read_label_sheet(table, finder, group_column, encoding, multi_label)
    found = LabelledImages(table, {}, multi_label=multi_label)
    entries = _entries(sheet, finder, found, known)
    strays = _stray_words(Counter(label for entry in entries for label in entry.labels))
    found.names = _names(pair for entry in entries for pair in entry.named() if pair[0] not in strays)
    named = {name.casefold(): label for label, name in found.names.items()}
    found.notes += column_notes(table, sheet, bool(found.names))
    disputed = set()
    for entry in entries:
        row, matches, label = entry.row, entry.matches, join(entry.labels)
        group = "" if sheet.groups is None else row.cell(sheet.groups).casefold()
        unclear = [at for at in sheet.labels if sheet.column_a_class and is_marked(row.cell(at)) is None]
        if not matches:
            kind, detail = ProblemKind.no_image, f"not in {finder.folder}"
        elif len(matches) > 1:
            kind, detail = ProblemKind.ambiguous, f"could be {some(matches, 3)}; give its folder and extension"
        elif unclear:
            kind, detail = ProblemKind.no_label, f"{sheet.title(unclear[0])} is {row.cell(unclear[0])!r}, not 0 or 1"
        elif any(map(_NO_LABEL.fullmatch, entry.labels)):
            kind, detail = ProblemKind.no_label, "has no label"
            detail += f" but {label!r}; leave the cell empty if no class is in it" if multi_label else ""
        elif stray := next((each for each in entry.labels if each in strays), None):
            kind, detail = ProblemKind.no_label, f"is labelled {stray!r}, where the other labels are numbers"
            detail += f"; {HINT}" if not multi_label and re.fullmatch(r"\d+([;|, ]+\d+)+", stray) else ""
        elif group_column and not group:
            kind, detail = ProblemKind.no_label, f"has no {group_column}"
        elif wrong := [pair for pair in entry.named() if named.get(pair[1].casefold(), pair[0]) != pair[0]]:
            kind, detail = ProblemKind.conflict, f"labelled {wrong[0][0]}, but named {wrong[0][1]}"
        elif (earlier := found.labels.setdefault(matches[0], label)) != label and not multi_label:
            kind, detail = ProblemKind.conflict, f"labelled {label}, and further up {earlier}; {HINT}"
            disputed.add(matches[0])
        else:
            found.labels[matches[0]] = join(parts_of(earlier) + entry.labels) if multi_label else label
            found.groups.setdefault(matches[0], group)
            continue
        file = row.cell(sheet.files) or "no name"
        found.faults.append(ImageProblem(kind, file, f"{detail} ({table}, line {row.line})"))
    found = found.only(found.labels.keys() - disputed)
    return (
        found if multi_label else _with_unsplit(found, _overflowing(sheet, entries) | _on_several_lines(sheet, entries))
    )


@dataclass(frozen=True, slots=True)
class _Entry:
    row: Row
    matches: list[Path]  # the images that it may name
    labels: list[str]
    names: list[str]

    def named(self) -> list[tuple[str, str]]:
        return list(zip(self.labels, self.names, strict=True)) if len(self.labels) == len(self.names) else []


def _entries(sheet: LabelSheet, finder: ImageFinder, found: LabelledImages, known: Collection[str]) -> list[_Entry]:
    rows = list(_data_rows(sheet, finder))
    cells = [_label_cells(sheet, row, found.multi_label) for row, _ in rows]
    names = [[] if sheet.names is None else [row.cell(sheet.names)] for row, _ in rows]
    if not found.multi_label:
        cells = [[JOINER.join(each)] for each in cells]
    elif not sheet.column_a_class:
        cells, splitter = _split(cells, known)
        names, _ = _split(names, known)
        found.notes += _separator_notes(found.source, splitter)
    spellings: dict[str, str] = {}  # Lantana and lantana are one class
    return [
        _Entry(
            *row, [spellings.setdefault(label.casefold(), label) for label in map(_tidy, labels)], [*map(_tidy, called)]
        )
        for row, labels, called in zip(rows, cells, names, strict=True)
    ]


def _data_rows(sheet: LabelSheet, finder: ImageFinder) -> Iterator[tuple[Row, list[Path]]]:
    """The rows that are meant as data, each with the images that it may name."""
    for row in sheet.rows:
        name = row.cell(sheet.files)
        if not (matches := finder.find(name)):
            first_cell = next(filter(None, row.cells))
            has_label = any(map(row.cell, sheet.labels))
            is_remark = _SUMMARY.fullmatch(first_cell) or (not has_label and (" " in name or not name))
            is_header = sheet.header and row.cells == sheet.header.cells  # of tables joined end to end
            if is_header or first_cell.startswith("#") or (is_remark and not is_image_name(name)):
                continue
        yield row, matches


def _label_cells(sheet: LabelSheet, row: Row, multi_label: bool) -> list[str]:
    if sheet.column_a_class:
        return [sheet.title(at).replace(JOINER, ",") for at in sheet.labels if is_marked(row.cell(at))]
    return [*map(row.cell, sheet.labels), *(sheet.overflow(row) if multi_label else [])]


def _split(rows: list[list[str]], known: Collection[str]) -> tuple[list[list[str]], LabelSplitter]:
    distinct = {cell for cells in rows for cell in cells}
    splitter = LabelSplitter((cell for cell in distinct if not _NO_LABEL.fullmatch(cell)), known)
    labels = {cell: [cell] if cell and _NO_LABEL.fullmatch(cell) else splitter.split(cell) for cell in distinct}
    return [[label for cell in cells for label in labels[cell]] for cells in rows], splitter


def _overflowing(sheet: LabelSheet, entries: Sequence[_Entry]) -> set[str]:
    """As in `a.jpg,Lantana,Parthenium` under `file,label`. A remark in that place is not a label."""
    labels = {entry.labels[0].casefold() for entry in entries}
    extras = ((entry, sheet.overflow(entry.row)) for entry in entries)
    return {
        JOINER.join(entry.labels + more)
        for entry, more in extras
        if labels & {*map(meaning_of, more)} - {entry.labels[0].casefold()}
    }


def _on_several_lines(sheet: LabelSheet, entries: Sequence[_Entry]) -> set[str]:
    """Cells with a label on each line. A long name that was wrapped is one label."""
    labels = {entry.labels[0].casefold() for entry in entries}
    cells = (entry.row.cell(sheet.labels[0]).splitlines() for entry in entries)
    return {JOINER.join(lines) for lines in cells if len(lines) > 1 and labels >= {*map(meaning_of, lines)}}


def _with_unsplit(found: LabelledImages, more: Iterable[str] = ()) -> LabelledImages:
    sure, doubtful = looks_joined(found.labels.values())
    found.unsplit = [*sure, *sorted(more)]
    if doubtful:
        found.notes.append(f"In {found.source}, each of these is one class: {_quoted(doubtful)}; {HINT}.")
    return found


def _separator_notes(source: Path, splitter: LabelSplitter) -> list[str]:
    if splitter.separator:
        return [f"In {source}, {splitter.separator!r} is taken to separate an image's labels."]
    if whole := sorted(piece for piece in splitter.pieces if re.search("[,+/&]", piece)):
        return [f"In {source}, each of these is one label: {_quoted(whole)}. To separate labels, use semicolons."]
    return []


def _quoted(labels: Sequence[str]) -> str:
    return some([f'"{label}"' for label in labels], 3)


def _stray_words(sizes: Counter[str]) -> set[str]:
    """A word that stands once among many numbers is a typing mistake, not a class."""
    words = {label for label in sizes if not _WHOLE_NUMBER.fullmatch(label) and not _NO_LABEL.fullmatch(label)}
    return {word for word in words if sizes[word] == 1} if len(sizes) > 2 * len(words) else set()


def _names(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Each label's usual name. Nothing, unless the column gives nearly every row of a label a name of its own."""
    seen: dict[str, Counter[str]] = {}
    spellings: dict[str, str] = {}
    for label, name in pairs:
        if not _NO_LABEL.fullmatch(name) and not _NO_LABEL.fullmatch(label):
            seen.setdefault(label, Counter())[spellings.setdefault(name.casefold(), name)] += 1
    names = {label: each.most_common(1)[0][0] for label, each in seen.items()}
    agreeing = sum(seen[label][name] for label, name in names.items())
    if agreeing < NAMES_AGREE * sum(each.total() for each in seen.values()) or len({*names.values()}) < len(names):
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
