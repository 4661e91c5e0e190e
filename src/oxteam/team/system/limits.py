"""The caps that a member sets on its machine, and sizes and durations as users write them."""

import math
import os
import re
import time
from dataclasses import dataclass

from oxteam.errors import UserError, require_positive

TIME_LIMIT_VARIABLE = "OXTEAM_JOB_ENDS"  # in Unix seconds

_LEAST_MEMORY = 10**6


@dataclass(frozen=True)
class NodeLimits:
    threads: int | None = None
    device: str | None = None
    cores: int | None = None
    memory: int | None = None
    dedicated: bool = False  # nobody works at the machine, so full priority and no idle detection

    def __post_init__(self) -> None:
        require_positive(threads=self.threads, cores=self.cores)
        if self.threads and self.cores and self.threads > self.cores:
            raise UserError(f"{self.threads} threads are more than the cap of {self.cores} cores. Give one of the two.")


def parse_size(size: str | int | None) -> int | None:
    """Bytes, from such as 512M, 4GB or 1.5 GiB."""
    if size is None:
        return None
    from dask.utils import parse_bytes  # here, as every command imports this module

    text = str(size).strip().lower()
    # Dask alone would also take a unit with no number, and "inf".
    if not re.fullmatch(r"\d{1,15}(\.\d+)? *([kmgt]i?)?b?", text) or parse_bytes(text) < _LEAST_MEMORY:
        raise UserError(f"{size!r} is not an amount of memory. Write it with its unit, such as 512MB or 4GB.")
    return parse_bytes(text)


def parse_duration(limit: str | None) -> float | None:
    """Seconds, from such as 90s, 30m, 1h30m, 2d or 01:30:00. Not from a bare number: Slurm and PBS differ on it."""
    if limit is None:
        return None
    from dask.utils import parse_timedelta  # which reads only one number and its unit

    text, seconds = limit.strip().lower().replace(" ", ""), 0.0
    if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]?\d):([0-5]?\d)", text):
        seconds = sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86_400, 3600, 60, 1), strict=True))
    elif re.fullmatch(r"(\d{1,9}(\.\d+)?(d|h|min|m|s))+", text):
        seconds = float(sum(parse_timedelta(part) for part in re.findall(r"[\d.]+[dhms]", text)))
    if not seconds:
        raise UserError(f"{limit!r} is not a time limit. Write it as 90s, 30m, 2h, 1d or HH:MM:SS.")
    return seconds


def time_limit() -> float:
    """When the job that this process is part of must end, by `time.monotonic`."""
    return float(os.environ.get(TIME_LIMIT_VARIABLE, math.inf)) - time.time() + time.monotonic()
