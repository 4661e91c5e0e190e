"""The opt-in ways to keep workers in step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from oxteam.codecs import CODECS
from oxteam.errors import UserError, require_positive, some

TRANSPORTS = ("tls", "gloo", "nccl")
LOW_RANK, RANK = "low-rank", 16
COMPRESSIONS = (*CODECS, LOW_RANK)  # the most faithful first


@dataclass(frozen=True)
class SyncConfig:
    every: int | Literal["auto"] = 1
    compress: str | None = None
    transport: str = "tls"

    def __post_init__(self) -> None:
        if self.every != "auto":
            require_positive(sync_every=self.every)
        if self.compress not in (None, "auto", *COMPRESSIONS):
            raise UserError(f"Unknown compression {self.compress!r}. Choose from {some(['auto', *COMPRESSIONS])}.")
        if self.transport not in TRANSPORTS:
            raise UserError(f"Unknown transport {self.transport!r}. Choose from {some(TRANSPORTS)}.")
        if self.compress and self.transport != "tls":
            raise UserError(f"Compression is for slow links, and {self.transport} for fast ones. Choose one of them.")

    @property
    def first_compression(self) -> str | None:
        """Until the links have been measured."""
        return None if self.compress == "auto" else self.compress


def as_matrix(parameter: Any) -> tuple[int, int] | None:
    """Its rows and columns, if two factors of `RANK` would take under half as many numbers."""
    if parameter.ndim < 2 or parameter.is_complex():
        return None
    rows, columns = parameter.shape[0], math.prod(parameter.shape[1:])
    return (rows, columns) if rows * columns > 2 * RANK * (rows + columns) else None


def wire_bytes(parameters: Sequence[Any], compression: str | None) -> float:
    """The size of their gradient, as it is sent."""
    if compression in CODECS:
        return float(sum(each.numel() for each in parameters) * CODECS[compression].bytes_per_number)
    shapes = [as_matrix(each) if compression == LOW_RANK else None for each in parameters]
    numbers = (RANK * sum(shape) if shape else each.numel() for each, shape in zip(parameters, shapes, strict=True))
    return float(sum(n * max(4, each.element_size()) for n, each in zip(numbers, parameters, strict=True)))
