"""Messages between a driver and its executors."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class ArraySpec:
    """An array of which an executor may hold some rows."""

    key: int
    shape: tuple[int, ...]
    dtype: str
    is_kept: bool  # whether it outlives the run


@dataclass(frozen=True)
class OpenGpu:
    """Answered with whether it is hardware."""

    ticket: int
    number: int


@dataclass(frozen=True)
class Begin:
    run: int
    program: bytes
    call: tuple[Any, ...]  # the fields of `Call` after `program`
    inputs: list[ArraySpec]
    output: ArraySpec | None  # None unless the executor keeps the output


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
    """Rows of a kept array that the driver computed, sent with the tile."""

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
    values: NDArray[Any] | None  # None if they were written straight into the output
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
    """Rows could not be fetched from an executor. The argument is its address."""
