"""The time that a command has left."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

_SPARE_SHARE = 0.005


@dataclass
class Deadline:
    seconds: float  # in all; infinite when a plan is repeated
    started: float  # by `monotonic`
    reserved: float = 10  # to start Python, write the report and end the workers
    limit: float = math.inf  # when the job that runs it must end, by `monotonic`

    @property
    def used(self) -> float:
        return monotonic() - self.started

    @property
    def left(self) -> float:
        """For computing, before the report must be written."""
        return min((1 - _SPARE_SHARE) * self.seconds - self.used, self.limit - monotonic()) - self.reserved

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = monotonic()
        try:
            yield
        finally:
            self.started += monotonic() - before
