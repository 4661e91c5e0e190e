"""Errors in a cell, as back ends report them and as users see them."""

from dataclasses import dataclass

from oxteam.errors import UserError

FAILED_CHECK, OVERFLOW, BAD_INDEX = 0, 1, 2  # a bad index adds its axis
REASONS = 16
MOST_AXES = 8


def code_of(location: int, reason: int) -> int:
    return location * REASONS + reason


@dataclass
class CellFault(Exception):
    code: int
    cell: tuple[int, ...]
    value: int = 0

    @property
    def location(self) -> int:
        return self.code // REASONS

    @property
    def reason(self) -> int:
        return self.code % REASONS


class Declined(Exception):
    """A device cannot compute this call, though another may. The message completes "It ...", as in "has no GPU"."""


class Cancelled(Exception):
    """The call has ended or was cancelled."""


class KernelIndexError(UserError, IndexError):
    pass


class KernelZeroDivisionError(UserError, ZeroDivisionError):
    pass


class KernelOverflowError(UserError, OverflowError):
    pass


class KernelValueError(UserError, ValueError):
    pass


class KernelAssertionError(UserError, AssertionError):
    pass


class KernelUnboundLocalError(UserError, UnboundLocalError):
    pass


# Each is both a user's mistake and the error that plain Python would raise.
ERRORS = {
    "index": KernelIndexError,
    "zero": KernelZeroDivisionError,
    "overflow": KernelOverflowError,
    "value": KernelValueError,
    "assertion": KernelAssertionError,
    "unbound": KernelUnboundLocalError,
}
