"""A linear party's step, solved almost exactly as ADMM asks: proximal Newton, keeping the Hessian while it fits."""

import numpy as np

from oxteam.federate.learn.curvature import gram, squares, steepest
from oxteam.federate.learn.problem import Exact, Loss, Matrix, Penalty, shrink
from oxteam.federate.net.wire import Array

_MOST_HESSIAN_ENTRIES = 4_000_000  # past this the Hessian is only ever multiplied by
_STALE = 0.25  # the change in the rows' curvature at which it is computed again


class Newton:
    def __init__(self, inputs: Matrix, total: int, steps: int = 6, precision: float = 1e-2) -> None:
        """The loss is divided by `total`. A solve ends once a step gains under `precision` of what the first did."""
        self._inputs, self._transposed, self._total = inputs, inputs.T, total
        self._steps, self._precision = steps, precision
        self._bend: Array | None = None

    def improve(self, weights: Array, loss: Loss, penalty: Penalty) -> Array:
        outputs, first = self._inputs @ weights, 0.0
        value = loss.value(outputs) / self._total + penalty.value(weights)
        for _ in range(self._steps):
            self._refresh(loss.curvature(outputs), penalty)
            gradient = self._transposed @ loss.gradient(outputs) / self._total + penalty.gradient(weights)
            move = self._direction(weights, gradient, penalty.lasso)
            gain = -float((gradient * move + penalty.lasso * (np.abs(weights + move) - np.abs(weights))).sum())
            if gain <= 1e-14:
                break
            shift = self._inputs @ move
            for size in 0.5 ** np.arange(30):
                moved = weights + size * move, outputs + size * shift
                if (reached := loss.value(moved[1]) / self._total + penalty.value(moved[0])) < value - size * gain / 10:
                    break
            else:
                break
            (weights, outputs), value, first = moved, reached, first or gain
            if gain < self._precision * first or not (
                isinstance(loss, Exact) and loss.task.classes
            ):  # or it is a parabola
                break
        return weights

    def _refresh(self, bend: Array, penalty: Penalty) -> None:
        if self._bend is not None and np.abs(bend - self._bend).sum() <= _STALE * bend.sum():
            return
        self._bend, self._grams = bend, None
        self._scaled = bend / self._total
        if self._inputs.shape[1] ** 2 * bend.shape[1] <= _MOST_HESSIAN_ENTRIES:
            alike = (bend == bend[:, :1]).all()
            self._grams = np.stack([gram(self._inputs, one) for one in self._scaled.T[: 1 if alike else None]])
            diagonal = np.einsum("kii->ik", self._grams)
        else:
            diagonal = squares(self._inputs).T @ self._scaled
        self._ridge = penalty.ridge + 1e-5 * diagonal + 1e-12  # intercepts can stand in for each other
        self._diagonal = diagonal + self._ridge
        self._inverses = None
        if self._grams is not None and not penalty.lasso.any():
            self._inverses = np.linalg.inv(self._grams + self._ridge.T[:, :, None] * np.eye(len(diagonal)))
        else:
            self._rates = 1 / (steepest(self._times, self._diagonal, None)[0] * self._diagonal)

    def _times(self, vectors: Array) -> Array:
        if self._grams is None:
            return self._transposed @ (self._scaled * (self._inputs @ vectors)) + self._ridge * vectors
        return _each(self._grams, vectors) + self._ridge * vectors

    def _direction(self, weights: Array, gradient: Array, lasso: Array) -> Array:
        """To the least of the quadratic model plus L1: at once if there is an inverse, else by FISTA."""
        if self._inverses is not None:
            return -_each(self._inverses, gradient)
        point, ahead, age, limits = weights, weights, 0, self._rates * lasso
        for _ in range(30 if self._grams is None else 120):
            reached = shrink(ahead - self._rates * (gradient + self._times(ahead - weights)), limits)
            age = 0 if np.vdot((ahead - reached) * self._diagonal, reached - point) > 0 else age + 1
            point, ahead = reached, reached + age / (age + 3) * (reached - point)
        return point - weights


def _each(matrices: Array, vectors: Array) -> Array:
    """Column k of `vectors` times matrix k, or times the only one."""
    return (matrices @ vectors.T[:, :, None])[:, :, 0].T
