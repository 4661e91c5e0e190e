"""How a training stands, from its wait to its end: what its driver tells the status page."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from oxteam.errors import UserError

_MOST_POINTS = 300
_LONGEST_OUTCOME = 1000


class RunState(StrEnum):
    waiting = "waiting"
    preparing = "preparing"
    running = "running"
    finished = "finished"
    failed = "failed"
    stopped = "stopped"

    @property
    def is_final(self) -> bool:
        return self in (RunState.finished, RunState.failed, RunState.stopped)


@dataclass(frozen=True)
class Activity:
    title: str
    done: int = 0
    total: int | None = None
    seconds_left: float | None = None


@dataclass
class RunStatus:
    """Its fields are replaced and never changed in place, as another thread reads them."""

    name: str
    model: str = ""
    folder: Path | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    state: RunState = RunState.preparing
    activity: Activity = Activity("starting")
    side_activity: Activity | None = None  # such as a validation, between steps
    deadline: Callable[[], float] | None = None  # gives the seconds left, in a run that is to fill a time
    workers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    validation: Mapping[str, float] = field(default_factory=dict)
    curve: tuple[tuple[int, float], ...] = ()
    outcome: str = ""
    _stride: int = 1

    def record_step(self, activity: Activity, loss: float, workers: Mapping[str, Mapping[str, Any]]) -> None:
        self.state, self.activity, step = RunState.running, activity, activity.done
        if self.curve and step <= self.curve[-1][0]:  # another stage
            self.curve, self._stride = (), 1
        if math.isfinite(loss) and (not self.curve or step >= self.curve[-1][0] + self._stride):
            self.curve += ((step, loss),)
        if len(self.curve) > _MOST_POINTS:
            self.curve, self._stride = self.curve[::2], 2 * self._stride
        totals = {
            name: each["samples"] + self.workers.get(name, {}).get("samples", 0) for name, each in workers.items()
        }
        self.workers = {**self.workers, **{name: {**each, "samples": totals[name]} for name, each in workers.items()}}

    def end(self, state: RunState, outcome: str) -> None:
        """The first call counts."""
        if not self.state.is_final:
            self.outcome, self.state = outcome[:_LONGEST_OUTCOME], state

    def describe(self) -> dict[str, Any]:
        activity = vars(self.side_activity or self.activity)
        return {
            **{key: getattr(self, key) for key in ("id", "name", "model", "state", "outcome", "curve")},
            **activity,
            **({"seconds_left": max(0.0, self.deadline())} if self.deadline else {}),
            "folder": str(self.folder.absolute()) if self.folder else "",
            "seconds": time.monotonic() - self.started,
            "workers": self.workers,
            "left_out": self.left_out,
            "validation": {name: f"{value:.4f}" for name, value in self.validation.items()},  # JSON has no NaN
        }

    @contextmanager
    def current(self) -> Iterator["RunStatus"]:
        """Meanwhile, progress on this thread is this run's. The run ends as the block does."""
        token = _CURRENT.set(self)
        try:
            yield self
        except (KeyboardInterrupt, SystemExit):
            self.end(RunState.stopped, "It was interrupted.")
            raise
        except BaseException as error:
            self.end(
                RunState.failed, str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            )
            raise
        else:
            self.end(RunState.finished, self.outcome)
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[RunStatus | None] = ContextVar("run", default=None)


def current_run() -> RunStatus | None:
    return _CURRENT.get()


def current_or_unshown() -> RunStatus:
    """For code that may or may not be part of a run."""
    return _CURRENT.get() or RunStatus("")
