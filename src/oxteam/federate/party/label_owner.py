"""The label owner (active party) of a split by features turns the parties' summed outputs into residuals."""

import numpy as np

from oxteam.federate.learn.problem import ExactLoss, FitConfig, QuadraticSurrogate
from oxteam.federate.net.wire import Array
from oxteam.federate.tasks import LabelTask


def admm_rho(config: FitConfig, at: int) -> float | None:
    """Near the loss's typical curvature, at which ADMM is quickest. None under another algorithm."""
    if config.algorithm != "admm":
        return None
    if any(config.randomised[at : at + 1]):  # that loss is not convex, and rho must outweigh its negative curvature
        return 0.25
    task = config.tasks[at]
    return (0.04 if task.width == 1 else 0.06) if task.classes else 0.4


class LabelOwner:
    def __init__(self, loss: ExactLoss, rho: float | None) -> None:
        self._loss, self._rho = loss, rho
        self._dual: Array | None = None

    def compute_residuals(self, joint: Array) -> Array:
        """Under ADMM this is the gradient of the augmented Lagrangian, which converges to the residuals."""
        loss = self._loss
        if (rho := self._rho) is None:
            return loss.gradient(joint)
        if self._dual is None:  # zero in a new run; in a resumed one, the residuals approximate the lost dual
            self._auxiliary = joint
            self._dual = loss.gradient(joint) * joint.any()
        targets = loss.expected(self._auxiliary)
        self._auxiliary = loss.task.proximal_step(self._auxiliary, joint + self._dual / rho, targets, rho)
        step = rho * (joint - self._auxiliary)
        self._dual = self._dual + step
        return self._dual + step


def make_surrogate(
    task: LabelTask, anchor: Array, output_grad: Array, summands: int, rho: float | None
) -> QuadraticSurrogate:
    """The loss that a party minimises in its step, given the residuals `output_grad` at its outputs `anchor`.

    If three parties each corrected a row's whole residual at once, their sum would overshoot threefold. So the
    curvature is scaled by `summands`, the number of parties that step together, which shortens each one's step.
    """
    if rho:
        return QuadraticSurrogate(anchor, output_grad, np.full_like(output_grad, rho * summands))
    return QuadraticSurrogate(anchor, output_grad, task.curvature_bound(output_grad) * max(0.75 * summands, 1))
