"""The owner of a task's labels, where rows are spread over parties: from the sum of outputs to what each should do."""

import numpy as np

from oxteam.federate.learn.problem import Surrogate
from oxteam.federate.net.wire import Array
from oxteam.federate.tasks import Task


def admm_rho(task: Task) -> float:
    """Near the loss's typical curvature, at which ADMM is quickest."""
    return (0.04 if task.width == 1 else 0.06) if task.classes else 0.4


class Referee:
    def __init__(self, task: Task, targets: Array, admm: bool) -> None:
        self._task, self._targets, self._admm = task, targets, admm
        self._dual: Array | None = None

    def judge(self, joint: Array) -> Array:
        """The residuals. Under ADMM, the slope of the augmented Lagrangian, which converges to them."""
        if not self._admm:
            return self._task.mean(joint) - self._targets
        rho = admm_rho(self._task)
        if self._dual is None:  # where a run resumes, its dual was near the residuals
            self._wanted = joint
            self._dual = (self._task.mean(joint) - self._targets) * joint.any()
        self._wanted = self._task.nearest(self._wanted, joint + self._dual / rho, self._targets, rho)
        step = rho * (joint - self._wanted)
        self._dual = self._dual + step
        return self._dual + step


def surrogate(task: Task, anchor: Array, slope: Array, terms: int, admm: bool) -> Surrogate:
    """`terms` parties move a row's sum at once, so each counts the curvature that many times, or they overshoot."""
    if admm:
        return Surrogate(anchor, slope, np.full_like(slope, admm_rho(task) * terms))
    return Surrogate(anchor, slope, task.curvature_bound(slope) * max(0.75 * terms, 1))
