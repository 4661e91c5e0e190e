"""LIBSVM's sparse text: on each line a label, if any, and then index:value pairs."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from oxteam.errors import UserError

MAX_INDEX = 10_000_000
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_LINE = re.compile(rf"\s*(?:{_NUMBER}(?:\s+|$))?(?:\d+:{_NUMBER}(?:\s+|$))*")
_ASIDES = re.compile(r"#.*|qid:\d+")


def is_libsvm(text: str) -> bool:
    lines = _ASIDES.sub("", text[:100_000]).strip().splitlines()[:20]
    lines = lines[:-1] or [line.rpartition(" ")[0] or line for line in lines]  # the last may be cut short
    return bool(lines and _LINE.fullmatch(lines[0])) and any(":" in line and _LINE.fullmatch(line) for line in lines)


def read_libsvm(path: Path, text: str) -> tuple[NDArray[np.float64], Any]:
    """The labels, NaN where a line has none, and a sparse matrix whose columns are the file's own indices."""
    text = (_ASIDES.sub("", text) if "#" in text or "qid" in text else text).replace("\r", "\n")
    content = text.encode()
    letters = np.frombuffer(b"\n" + content + b"\n", np.uint8)
    inside = (letters > ord(" ")) & (letters != ord(":"))
    starts = np.flatnonzero(inside[1:] & ~inside[:-1]) + 1
    is_value = letters[starts - 1] == ord(":")
    is_index = np.append(is_value[1:], False)
    firsts = np.unique(np.searchsorted(starts, np.flatnonzero(letters == ord("\n"))))[:-1]  # each line's first number
    labelled = ~is_index[firsts]
    try:
        numbers = np.fromstring(content.replace(b":", b" "), sep=" ")
    except ValueError as error:
        raise _faulty_line(path, text) from error
    pairs = content.count(b":")
    if not len(numbers) == len(starts) == labelled.sum() + 2 * pairs or not (np.abs(numbers) < 1e30).all():
        raise _faulty_line(path, text)
    indices = numbers[is_index]
    if len(indices) != pairs or (indices % 1).any() or indices.min() < 0:
        raise _faulty_line(path, text)
    if indices.max() > MAX_INDEX:
        raise UserError(f"{path} has the index {indices.max():,.0f}; the limit is {MAX_INDEX:,}. Number them anew.")
    ends = np.append(np.searchsorted(np.flatnonzero(is_index), firsts), pairs).astype(np.int32)
    matrix = sparse.csr_array((numbers[is_value], indices.astype(np.int32), ends))
    return np.where(labelled, numbers[firsts], np.nan), matrix


def _faulty_line(path: Path, text: str) -> UserError:
    faulty = next((line.strip() for line in text.splitlines() if not _LINE.fullmatch(line)), None)
    fault = "a number is too large" if faulty is None else f"the line {faulty[:60]!r} is not `label index:value ...`"
    return UserError(f"{path} is in LIBSVM's format, but {fault}. Mend it.")
