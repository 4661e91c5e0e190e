"""The one printer of progress and notes, on standard error: a live table in a terminal, plain lines elsewhere.

Light commands and the team's own processes import this module, so Rich is imported only when a display starts.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any, Self, TypeVar

from oxteam.report.run_status import Activity, current_or_unshown, current_run

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 15


@dataclass(frozen=True)
class WorkerView:
    device: str
    samples: int  # in the last step
    samples_per_second: float | None


@dataclass(frozen=True)
class StepView:
    step: int
    steps: int | None  # None until a stream of data has ended
    epoch: int
    epochs: int | None
    loss: float
    workers: Mapping[str, WorkerView]


def say(text: str) -> None:
    """Print a note for the user, apart from a command's results."""
    print(f"{text}\n", end="", file=sys.stderr, flush=True)  # in one write, as threads may say things at once


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class Progress:
    """With `shown` off, only notes are printed."""

    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        self._live: Live | None = None
        self._view: StepView | None = None
        self._task: tuple[str, int, int] | None = None
        self._step_times: deque[tuple[float, int]] = deque(maxlen=200)  # when, and how many samples
        self._last_line = monotonic()

    def __enter__(self) -> Self:
        if not self._shown:
            return self
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False, emoji=False)
        if console.is_interactive:
            self._live = Live(
                console=console,
                get_renderable=self._render,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def note(self, text: str) -> None:
        if self._live:
            self._live.console.print(text, soft_wrap=True)
        else:
            say(text)

    def status(self, text: str) -> None:
        if self._shown:
            self.note(text)
            self._last_line = monotonic()

    def step(self, view: StepView, ended: float) -> None:
        self._step_times.append((ended, sum(worker.samples for worker in view.workers.values())))
        self._view = view
        if run := current_run():
            steps = f"{view.step:,} of {view.steps:,}" if view.steps else f"{view.step:,}"
            title = f"epoch {view.epoch} of {view.epochs or '?'}, step {steps}, loss {view.loss:.4f}"
            activity = Activity(title, view.step, view.steps, self._seconds_left(view))
            run.record_step(activity, view.loss, {name: vars(each) for name, each in view.workers.items()})
        if self._line_is_due():
            shares = (f"{name} {share} at {speed}" for name, _, share, speed in self._rows(view))
            self.status(f"{self._headline(view)}  ({', '.join(shares)})")

    def epoch(self, entry: Mapping[str, Any]) -> None:
        figures = (f"{name} {value:.4f}" for name, value in entry.items() if isinstance(value, float))
        self.status(f"epoch {entry['epoch']}  {'  '.join(figures)}")
        current_or_unshown().validation = {name[4:]: value for name, value in entry.items() if name.startswith("val_")}

    def track(self, title: str, items: Iterable[T], total: int, size: Callable[[T], int] = lambda _: 1) -> Iterator[T]:
        self._task, run, started = (title, done := 0, total), current_or_unshown(), monotonic()
        run.side_activity = Activity(title, 0, total)
        try:
            for item in items:
                self._task = title, (done := done + size(item)), total
                run.side_activity = Activity(title, done, total, (monotonic() - started) * (total / max(1, done) - 1))
                if self._line_is_due():
                    self.status(f"{title} {done / total:.0%}")
                yield item
        finally:
            self._task = run.side_activity = None

    def _seconds_left(self, view: StepView) -> float | None:
        seconds, steps = self._step_times[-1][0] - self._step_times[0][0], len(self._step_times) - 1
        return (view.steps - view.step) * seconds / steps if view.steps and steps else None

    def _line_is_due(self) -> bool:
        return self._live is None and monotonic() - self._last_line > _SECONDS_BETWEEN_LINES

    def _headline(self, view: StepView) -> str:
        text = f"epoch {view.epoch}/{view.epochs or '?'}  step {view.step}/{view.steps or '?'}  loss {view.loss:.4f}"
        (first, _), *later = list(self._step_times)
        if later and (seconds := later[-1][0] - first):
            speed = sum(samples for _, samples in later) / seconds
            text += f"  {speed:,.1f} samples/s"
            if (left := self._seconds_left(view)) is not None:
                text += f"  {clock(left)} left"
        return text

    def _rows(self, view: StepView) -> Iterator[tuple[str, str, str, str]]:
        total = sum(worker.samples for worker in view.workers.values())
        for name, worker in view.workers.items():
            speed = "unknown" if worker.samples_per_second is None else f"{worker.samples_per_second:,.1f}/s"
            yield name, worker.device, f"{worker.samples / total:.0%}", speed

    def _render(self) -> "RenderableType":
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        parts: list[RenderableType] = []
        if view := self._view:
            table = Table("worker", "device", box=None, pad_edge=False)
            table.add_column("share", justify="right")
            table.add_column("speed", justify="right")
            for row in self._rows(view):
                table.add_row(*row)
            parts += [Text(self._headline(view)), _bar(view.step, view.steps), table]
        if task := self._task:
            parts += [Text(f"{task[0]} {task[1] / task[2]:.0%}"), _bar(task[1], task[2])]
        return Group(*parts) if parts else Text("starting workers...", style="dim")


def _bar(done: int, total: int | None) -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    line = Table.grid()  # a bare bar ends no line
    line.add_row(ProgressBar(total=total, completed=done, width=64))
    return line
