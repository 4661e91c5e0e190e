"""What a member gives its team."""

import re
from dataclasses import dataclass

from oxteam.errors import UserError, require_positive

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_LEAST_MEMORY = 10**6


@dataclass(frozen=True)
class NodeLimits:
    threads: int | None = None
    device: str | None = None
    cores: int | None = None
    memory: int | None = None
    dedicated: bool = False  # nobody sits at it

    def __post_init__(self) -> None:
        require_positive(threads=self.threads, cores=self.cores)
        if self.threads and self.cores and self.threads > self.cores:
            raise UserError(f"{self.threads} threads are more than the cap of {self.cores} cores. Give one of the two.")


def parse_size(size: str | int | None) -> int | None:
    """Bytes, from such as 512M, 4GB or 1.5 GiB."""
    if size is None:
        return None
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    unit = found and (1024 ** " kmgt".index(found[2]) if found[3] else _UNITS[found[2] or ""])
    if not found or not unit or float(found[1]) * unit < _LEAST_MEMORY:
        raise UserError(f"{size!r} is not an amount of memory. Write it with its unit, such as 512MB or 4GB.")
    return int(float(found[1]) * unit)


def parse_duration(limit: str | None) -> float | None:
    """Seconds, from such as 90s, 30m, 1h30m, 2d or 01:30:00. Not from a bare number: Slurm and PBS differ on it."""
    if limit is None:
        return None
    text, seconds = limit.strip().lower().replace(" ", ""), 0.0
    if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]?\d):([0-5]?\d)", text):
        seconds = sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86_400, 3600, 60, 1), strict=True))
    elif re.fullmatch(r"(\d{1,9}(\.\d+)?(d|h|min|m|s))+", text):
        units = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
        seconds = sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)([dhms])", text))
    if not seconds:
        raise UserError(f"{limit!r} is not a time limit. Write it as 90s, 30m, 2h, 1d or HH:MM:SS.")
    return seconds
