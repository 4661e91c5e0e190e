"""An unpenalised linear model's exact fit and its covariance, from sums that parties can add up."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from oxteam.federate.learn.problem import Matrix
from oxteam.federate.net.wire import Array
from oxteam.federate.tasks import LabelTask

MOST_WEIGHTS = 1000
SEPARATED = "no weights fit best, as some columns separate the classes. Merge rare categories, or keep a penalty"
_MOST_STEPS = 40
_SINGULAR = 1e-11  # of the largest eigenvalue, once the Hessian's diagonal is scaled to 1


def derivatives(task: LabelTask, inputs: Matrix, targets: Array, weights: Array) -> Array:
    """The summed loss, its gradient and its Hessian, end to end. Weights are flat, and by input and then output."""
    outputs = inputs @ weights.reshape(-1, task.width)
    means, width = task.mean(outputs), task.width
    hessian = np.zeros((inputs.shape[1], width) * 2)
    for one, other in zip(*np.triu_indices(width), strict=True):
        curvature = task.curvature(outputs)[:, one] if one == other else -means[:, one] * means[:, other]
        product = inputs.T @ (sparse.diags_array(curvature) @ inputs)
        hessian[:, one, :, other] = hessian[:, other, :, one] = (
            product.toarray() if sparse.issparse(product) else product
        )
    return np.concatenate([[task.loss(outputs, targets)], (inputs.T @ (means - targets)).ravel(), hessian.ravel()])


@dataclass(frozen=True)
class Information:
    """A Hessian, taken apart. It is singular, as every category has a weight and columns may be collinear."""

    scales: Array
    values: Array
    vectors: Array  # those with the eigenvalues `values`
    flat: Array  # the directions along which the loss does not change

    @classmethod
    def of(cls, hessian: Array) -> "Information":
        scales = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
        values, vectors = np.linalg.eigh(hessian / np.outer(scales, scales))
        kept = values > _SINGULAR * values.max()
        return cls(scales, values[kept], vectors[:, kept], vectors[:, ~kept])

    def solve(self, gradient: Array) -> Array:
        return self.vectors @ (self.vectors.T @ (gradient / self.scales) / self.values) / self.scales

    def variance(self, contrast: Array) -> float | None:
        """Of `contrast @ weights`. None if the data cannot tell what that is."""
        scaled = contrast / self.scales
        if np.linalg.norm(self.flat.T @ scaled) > 1e-5 * np.linalg.norm(scaled):
            return None
        return float(np.square(self.vectors.T @ scaled) @ (1 / self.values))


def maximise(summed: Callable[[Array], Array], start: Array) -> Array | None:
    """Newton's method. Returns the weights and then their `derivatives`, or None if no weights are the best."""
    weights, at = start.astype(np.float64), summed(start.astype(np.float64))
    size = len(weights)
    for _ in range(_MOST_STEPS):
        gradient = at[1 : 1 + size]
        step = Information.of(at[1 + size :].reshape(size, size)).solve(gradient)
        if step @ gradient < 1e-13 * max(at[0], 1e-6):
            return np.concatenate([weights, at])
        for _ in range(20):
            if (trial := summed(weights - step))[0] <= at[0] * (1 + 1e-12):
                break
            step = step / 2
        weights, at = weights - step, trial
    return None
