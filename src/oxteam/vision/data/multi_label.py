"""Cells that hold several labels: splitting them, and noticing them where one label was expected."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

JOINER = ";"  # between an image's labels, once they are read
HINT = "for several labels in one image, train with --multi-label"

_ALWAYS = re.compile("[;\uff1b|\n]")
_SOMETIMES = (",", "\uff0c", "\u3001", "+", "/", "&", " and ", " ")  # these are also found within names
_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*)\)|c\((.*)\)", re.DOTALL)  # as Python, JSON and R print one
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")


class LabelSplitter:
    """Splits the cells of one table. Whether a comma or a space separates labels is decided from all of them.

    `known` are the classes of the model, or of the training images.
    """

    def __init__(self, cells: Iterable[str], known: Collection[str] = ()) -> None:
        cells = set(cells)
        self._known = {_fold(label) for label in known}
        self.pieces = {_fold(piece) for cell in cells for piece in _pieces(cell)}
        is_settled = any(_ALWAYS.search(cell) or _LIST.fullmatch(cell) for cell in cells)
        self.separator = next((mark for mark in _SOMETIMES if self._separates(mark, is_settled)), None)

    def split(self, cell: str) -> list[str]:
        labels = []
        for piece in _pieces(cell):
            is_whole = self.separator is None or _fold(piece) in self._known
            labels += [piece] if is_whole else _cut(piece, self.separator or "")
        return labels

    def _separates(self, mark: str, is_settled: bool) -> bool:
        joined = [parts for piece in self.pieces - self._known if len(parts := _cut(piece, mark)) > 1]
        if not joined:
            return False
        uses = Counter(part for parts in joined for part in set(parts))
        alone = self._known or {piece for piece in self.pieces if mark not in piece}
        if uses.keys() <= alone or all(part.isdecimal() for part in uses):
            return True
        if self._known or is_settled:
            return False
        if mark in _SOMETIMES[:3]:
            return any(part in alone or times > 1 for part, times in uses.items())
        # Siam weed and Snake weed share a word too. Tags give more combinations than there are words.
        return len(self.pieces) > 1.5 * len(uses.keys() | alone)


def join(labels: Iterable[str]) -> str:
    return JOINER.join(sorted(set(labels)))


def parts_of(joined: str) -> list[str]:
    return joined.split(JOINER) if joined else []


def looks_joined(labels: Iterable[str]) -> tuple[list[str], list[str]]:
    """The labels that surely list several others, and those that may."""
    labels = sorted(set(labels))
    folded = {_fold(label) for label in labels}
    uses = Counter(_fold(piece) for label in labels for piece in _pieces(label))
    is_taxonomy = _is_taxonomy([_pieces(_fold(label)) for label in labels])
    sure: list[str] = []
    doubtful: list[str] = []
    for label in labels:
        if len(pieces := _pieces(label)) > 1:
            is_list = "|" not in label or any(uses[_fold(piece)] > 1 for piece in pieces)
            (sure if is_list and not is_taxonomy else doubtful).append(label)
            continue
        for mark in _SOMETIMES:
            if len(parts := _cut(_fold(label), mark)) > 1 and folded.issuperset(parts):
                (sure if mark in _SOMETIMES[:3] else doubtful).append(label)
                break
    return sure, doubtful


def _is_taxonomy(paths: list[list[str]]) -> bool:
    """Such as Plantae;Verbenaceae;Lantana: every label has as many ranks, and a name has the same ones above it."""
    if len({len(path) for path in paths}) != 1 or len(paths[0]) < 3:
        return False
    lineages = {tuple(path[: rank + 1]) for path in paths for rank in range(len(path))}
    return len(lineages) == len({lineage[-1] for lineage in lineages}) < sum(map(len, paths))


def _pieces(cell: str) -> list[str]:
    items = [cell]
    if found := _LIST.fullmatch(cell):
        items = ["".join(item) for item in _ITEM.findall(found[found.lastindex or 0])]
    return [piece.strip() for item in items for piece in _ALWAYS.split(item) if piece.strip()]


def _cut(text: str, mark: str) -> list[str]:
    return [part.strip() for part in re.split(re.escape(mark), text, flags=re.IGNORECASE) if part.strip()]


def _fold(label: str) -> str:
    return " ".join(label.casefold().split())
