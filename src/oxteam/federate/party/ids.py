"""A table's ids: finding their columns, and spelling alike the parts of a key that has several."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from oxteam.errors import UserError
from oxteam.tables import dates
from oxteam.tables.column import Column
from oxteam.tables.reading import DATES, TableReader

_WHOSE = "patient|pat|person|participant|subject|subj|study|case|record|customer|cust|client|user|member|sample|account"
_NAMED_AS_ID = re.compile(
    rf"(?i:(.*[\W_])?(id|uuid|guid|mrn|ssn|identifier)|id[\W_].*|({_WHOSE})[\W_]*(id|no\.?|nr\.?|num|number|key|code)?)|.*[a-z]I[Dd]"
)
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "\u2019": "'"}
)


def guess_id_column(columns: Mapping[str, Column]) -> str | None:
    """The first that is named as ids are, and has another whole number or word in every row."""
    for key, column in columns.items():
        if _NAMED_AS_ID.fullmatch(column.name):
            ids = column.texts()
            if (
                "" not in ids
                and len(set(ids)) == len(ids) > 1
                and not any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", one) for one in ids)
            ):
                return key
    return None


def read_ids(column: Column, source: str) -> list[str]:
    ids = column.texts()
    if "" in ids:
        raise UserError(f"{column.place(ids.index(''))} has no id. Fill it in, or delete the row.")
    if rounded := re.search(r"^\d\.\d+E\+\d+$", "\n".join(ids), re.MULTILINE):
        raise UserError(f"{source} has the id {rounded[0]}, which a spreadsheet rounded. Export it as text.")
    as_floats = all(one.endswith(".0") for one in ids)  # as pandas writes whole numbers beside a gap
    return [one[:-2] for one in ids] if as_floats else ids


def composite(
    columns: Sequence[Column], parts: Sequence[list[str]], reader: TableReader, keep_zeros: bool
) -> list[str]:
    """`parts` are the columns' cells."""
    alike = []
    for column, cells in zip(columns, parts, strict=True):
        read = reader.read(column) if dates.is_date(cells[0]) else None
        if read and read.reading.kind == DATES and read.numbers is not None:
            alike.append([dates.iso(days) if days == days else "" for days in read.numbers.tolist()])
        else:
            alike.append([_plain(cell, keep_zeros) for cell in cells])
    return ["\x1f".join(row) for row in zip(*alike, strict=True)]


def as_number(one: str) -> str:
    return (one.lstrip("0") or "0") if one.isdecimal() else one


def _plain(cell: str, keep_zeros: bool) -> str:
    letters = unicodedata.normalize("NFKD", cell.casefold().translate(_PLAIN_LETTERS))
    plain = "".join(letter for letter in letters if not (unicodedata.combining(letter) or letter.isspace()))
    plain = re.sub(r"(?<=\D)-(?=\D)", "", plain)  # Anne-Marie is Anne Marie, but 1-23 is not 12-3
    return plain if keep_zeros else as_number(plain)
