"""What a caller and its executors say to each other."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class ArraySpec:
    """An array of which an executor may hold some rows."""

    key: int
    shape: tuple[int, ...]
    dtype: str
    is_kept: bool  # past the end of the run


@dataclass(frozen=True)
class Configure:
    threads: int


@dataclass(frozen=True)
class OpenGpu:
    """Answered with whether it is hardware."""

    ticket: int
    number: int


@dataclass(frozen=True)
class Begin:
    run: int
    program: bytes
    call: tuple[Any, ...]  # its other fields
    inputs: list[ArraySpec]
    output: ArraySpec | None  # if the rows stay


@dataclass(frozen=True)
class ByHash:
    key: int
    blocks: list[tuple[int, str]]  # where each begins, in bytes, and its hash


@dataclass(frozen=True)
class FromPeer:
    key: int
    rows: range
    address: str


@dataclass(frozen=True)
class Inline:
    """Kept rows that the caller computed."""

    key: int
    rows: range
    values: NDArray[Any]


RowSource = ByHash | FromPeer | Inline


@dataclass(frozen=True)
class ComputeTile:
    ticket: int
    run: int
    rows: range
    on_gpu: bool
    sources: list[RowSource]


@dataclass(frozen=True)
class TileResult:
    values: NDArray[Any] | None  # None: they are already where they belong
    seconds: float


@dataclass(frozen=True)
class End:
    run: int


@dataclass(frozen=True)
class Drop:
    key: int


@dataclass(frozen=True)
class FetchRows:
    ticket: int
    key: int
    rows: range


@dataclass(frozen=True)
class Answer:
    ticket: int
    value: Any = None
    error: Exception | None = None


class RowsUnavailable(Exception):
    """Rows could not be had from the executor at the address that is the argument."""
