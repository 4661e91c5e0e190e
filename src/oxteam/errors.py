"""The one error that users are expected to see, and help in wording it."""

from collections.abc import Sequence


class UserError(Exception):
    """A problem that the user can mend. The message names the cause and the cure."""


class NoWorkerLeft(UserError):
    """A job lost its last worker."""


def is_out_of_memory(error: BaseException) -> bool:
    """Python's own error, or one of torch's."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))


def some(items: Sequence[object], limit: int = 5) -> str:
    """List the first few of `items`, and count the rest."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def in_brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def missing_extra(name: str) -> str:
    return f'needs the extra [{name}]. In oxteam\'s folder, run: pip install ".[{name}]"'


def require_positive(**numbers: object) -> None:
    """Refuse any of `numbers` that is given but is not a whole number above zero."""
    for name, number in numbers.items():
        if number is not None and (not hasattr(number, "__index__") or number.__index__() < 1):
            raise UserError(f"{name} must be a whole number of 1 or more, not {number!r}.")
