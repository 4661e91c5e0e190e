"""A learning-rate schedule that ends at a deadline, however the team's speed changes."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from torch.optim import Optimizer

from oxteam.train.callbacks import Callback, Run
from oxteam.vision.timed.deadline import Deadline
from oxteam.vision.timed.plan import Plan
from oxteam.vision.timed.planner import WHOLE_IMAGES_SHARE

_WARM_UP_SHARE = 0.1
_RECENT_STEPS = 30
_FIRST_STEPS = 3  # too few to judge the pace by
_SUDDEN_SLOWDOWN = 1.5  # as when a machine leaves: earlier steps then say nothing about the pace
_WORTH_A_CHANGE = 0.03  # of the steps that remain


def progress(ends: Sequence[tuple[int, int]], step: int) -> float:
    """From 0 to 1. When the end moves, what is left of the schedule is stretched over the steps that are left."""
    done = 0.0
    for (start, end), (following, _) in itertools.pairwise([*ends, (step, step)]):
        if (steps := min(step, following) - start) > 0:
            done += (1 - done) * min(1, steps / max(1, end - start))
    return done


def rate_share(done: float) -> float:
    """Straight up, and straight down to nothing."""
    return max(0.0, min(done / _WARM_UP_SHARE, (1 - done) / (1 - _WARM_UP_SHARE)))


def has_turned_to_whole_images(ends: Sequence[tuple[int, int]], step: int) -> bool:
    """Workers hear of it at the end of the next step."""
    return progress([each for each in ends if each[0] < step], step) >= 1 - WHOLE_IMAGES_SHARE


def set_rates(optimizer: Optimizer, ends: Sequence[tuple[int, int]], step: int) -> None:
    """For the step after `step`."""
    known = [each for each in ends if each[0] <= step]
    share = rate_share((progress(known, step) + progress(known, step + 1)) / 2)
    is_whole = has_turned_to_whole_images(ends, step)
    for group in optimizer.param_groups:
        group["lr"] = share * group.setdefault("peak_lr", group["lr"])
        group["next_patches"] = 1.0 if is_whole else group["patches"]


class DeadlineSchedule(Callback):
    """Moves the plan's last step to suit the pace, leaving time to score `scored` images afterwards."""

    def __init__(
        self,
        plan: Plan,
        deadline: Deadline,
        most_steps: int,
        pause_at: int | None,
        scored: int,
        monitored_a_step: float,
    ) -> None:
        self._plan, self._deadline, self._most_steps, self._pause_at = plan, deadline, most_steps, pause_at or math.inf
        self._scored, self._monitored_a_step = scored, monitored_a_step
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._last_seen: float | None = None
        self._first_pace = 0.0  # when the team was still as it had been measured

    def on_step(self, run: Run) -> None:
        plan, now = self._plan, self._deadline.used
        if self._last_seen is not None:
            self._recent.append((now - self._last_seen) / self._cost_after(run.step - 2))
        self._last_seen = now
        if not plan.is_repeat and (len(self._recent) >= _FIRST_STEPS or self._deadline.left <= 0):
            self._move_end(run.step)
        end = next(end for start, end in reversed(plan.ends) if start <= run.step)
        run.end_at(int(min(end, self._pause_at)))
        set_rates(run.optimizer, plan.ends, run.step)
        if run.step >= end:
            run.stop()  # which a resume remembers

    def on_epoch(self, run: Run) -> None:
        self._last_seen = None  # validation and the checkpoint are no part of a step

    def state_dict(self) -> dict[str, Any]:
        return {"ends": [[*each] for each in self._plan.ends], "used": self._deadline.used, "pace": self._first_pace}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._plan.ends = [(start, end) for start, end in state["ends"]]
        self._first_pace = state["pace"]
        self._deadline.started += self._deadline.used - state["used"]

    def _cost_after(self, step: int) -> float:
        """Of the steps that follow, in steps on the plan's share of the patches, in which the pace is kept."""
        return 1 / self._plan.patches if has_turned_to_whole_images(self._plan.ends, step) else 1

    def _move_end(self, step: int) -> None:
        recent = [*self._recent] or [1.0]
        if median(latest := recent[-_FIRST_STEPS:]) > _SUDDEN_SLOWDOWN * fmean(recent):
            recent, self._recent = latest, deque(latest, maxlen=_RECENT_STEPS)
        pace = fmean(recent)
        if not self._first_pace and len(recent) >= _RECENT_STEPS // 2:
            self._first_pace = pace
        slowdown = max(1.0, pace / (self._first_pace or pace))
        an_image = slowdown / self._plan.images_per_second
        left = self._deadline.left - scoring_seconds(self._scored, 1 / an_image)
        a_step = pace * self._cost_after(step) + self._monitored_a_step * an_image
        end = min(self._most_steps, step + max(0, int(left / a_step)))
        planned = self._plan.last_step
        if step < planned and abs(end - planned) > _WORTH_A_CHANGE * (planned - step):
            self._plan.ends.append((step, end))


def scoring_seconds(images: int, per_second: float) -> float:
    """With a tenth to spare, and the time to save the model and start the workers."""
    return 1.1 * images / per_second + 12
