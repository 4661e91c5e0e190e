"""The opt-in ways to keep workers in step."""

from dataclasses import dataclass
from typing import Literal

from oxteam.codecs import CODECS
from oxteam.errors import UserError, require_positive, some

TRANSPORTS = ("tls", "gloo", "nccl")


@dataclass(frozen=True)
class SyncConfig:
    every: int | Literal["auto"] = 1
    compress: str | None = None
    transport: str = "tls"

    def __post_init__(self) -> None:
        if self.every != "auto":
            require_positive(sync_every=self.every)
        if self.compress not in (None, *CODECS):
            raise UserError(f"Unknown compression {self.compress!r}. Choose from {some(list(CODECS))}.")
        if self.transport not in TRANSPORTS:
            raise UserError(f"Unknown transport {self.transport!r}. Choose from {some(TRANSPORTS)}.")
        if self.compress and self.transport != "tls":
            raise UserError(f"Compression is for slow links, and {self.transport} for fast ones. Choose one of them.")

    def wire_bytes(self, numbers: int, gradient_bytes: int) -> float:
        return numbers * CODECS[self.compress].bytes_per_number if self.compress else gradient_bytes
