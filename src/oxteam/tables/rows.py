"""What every kind of table is read into, and the limits that they share."""

from dataclasses import dataclass

MAX_BYTES = 256_000_000
MAX_ROWS = 5_000_000
LIBSVM_LABEL = "label"  # the name that its first column goes by


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: tuple[str, ...]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def column_key(name: str) -> str:
    return " ".join(name.casefold().split())
