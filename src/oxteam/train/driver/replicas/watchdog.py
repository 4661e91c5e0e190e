"""Noticing a worker whose process lives but whose work hangs, as on a dead network disk or a wedged GPU."""

from collections.abc import Collection
from time import monotonic

from oxteam.timeouts import TIMEOUTS

_TIMES_EXPECTED = 20


class Watchdog:
    """Watches one wait. Each time that it is long overdue, the driver asks every worker whether it is idle.

    A worker that only waits for a peer says so, and a hung one says nothing.
    """

    def __init__(self, expected_seconds: float) -> None:
        self._patience = max(TIMEOUTS.stuck_step, _TIMES_EXPECTED * expected_seconds)
        self._due = monotonic() + self._patience
        self._asked = False
        self._idle: dict[str, float] = {}

    def time_to_ask(self) -> bool:
        if monotonic() < self._due:
            return False
        self._asked, self._idle, self._due = True, {}, monotonic() + self._patience + 2 * TIMEOUTS.stuck_answer
        return True

    def note_idle(self, name: str) -> None:
        if self._asked:
            self._idle[name] = monotonic()

    def stuck(self, names: Collection[str]) -> str | None:
        """A worker that did not answer. If none answered, the work is merely slow, and nobody could take it over."""
        if not self._idle or monotonic() < max(self._idle.values()) + TIMEOUTS.stuck_answer:
            return None
        return next((name for name in names if name not in self._idle), None)
