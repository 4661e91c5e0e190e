"""What is wrong with a user's images and labels, gathered into one list."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from oxteam import storage
from oxteam.errors import UserError, count
from oxteam.tables import csv_text

_SHOWN_OF_A_KIND = 20


class ProblemKind(StrEnum):
    unreadable = "truncated or unreadable"
    no_image = "rows with no image"
    ambiguous = "rows that could mean several images"
    no_label = "rows with no usable label or group"
    conflict = "conflicting labels"
    leak = "in both the training and the test images"


@dataclass(frozen=True)
class ImageProblem:
    kind: ProblemKind
    file: str
    detail: str


def refuse(faults: Sequence[ImageProblem]) -> None:
    if faults:
        lines = [f"Found {count(len(faults), 'problem')}. Mend them, or pass --skip-bad to go on without those images."]
        lines += _listing(faults)
        if len(faults) > _SHOWN_OF_A_KIND:
            with suppress(UserError):
                write(whole_list := storage.cache_folder() / "problems.csv", faults)
                lines.append(f"The whole list is in {whole_list}")
        raise UserError("\n".join(lines))


def skipping(faults: Sequence[ImageProblem]) -> str:
    return "\n".join([f"Skipping {count(len(faults), 'problem')}:", *_listing(faults)])


def write(path: Path, faults: Sequence[ImageProblem]) -> None:
    rows = ((fault.file, fault.kind.value, fault.detail) for fault in faults)
    storage.write_text(path, csv_text([("file", "problem", "detail"), *rows]))


def _listing(faults: Sequence[ImageProblem]) -> list[str]:
    lines = []
    for kind in ProblemKind:
        if alike := [fault for fault in faults if fault.kind is kind]:
            lines.append(f"  {kind} ({len(alike):,}):")
            lines += (f"    {fault.file}: {fault.detail}" for fault in alike[:_SHOWN_OF_A_KIND])
            if len(alike) > _SHOWN_OF_A_KIND:
                lines.append(f"    and {len(alike) - _SHOWN_OF_A_KIND:,} more")
    return lines
