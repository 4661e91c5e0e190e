"""A linear party's ADMM step by proximal Newton. The Hessian is reused until the rows' curvature has changed."""

import numpy as np

from oxteam.federate.learn.curvature import gram, largest_eigenvalue, squares
from oxteam.federate.learn.problem import ExactLoss, Loss, Matrix, Penalty, soft_threshold
from oxteam.federate.net.wire import Array

_MOST_HESSIAN_ENTRIES = 4_000_000  # above this, the Hessian is not formed: only its products with vectors are
_STALE = 0.25  # the change in the rows' curvature at which it is computed again


class Newton:
    def __init__(self, inputs: Matrix, total: int, steps: int = 6, precision: float = 1e-2) -> None:
        """The loss is divided by `total`. A solve ends when a step gains under `precision` times what the first did."""
        self._inputs, self._transposed, self._total = inputs, inputs.T, total
        self._steps, self._precision = steps, precision
        self._curvature: Array | None = None

    def local_step(self, weights: Array, loss: Loss, penalty: Penalty) -> Array:
        outputs, first = self._inputs @ weights, 0.0
        value = loss.value(outputs) / self._total + penalty.value(weights)
        for _ in range(self._steps):
            self._refresh(loss.curvature(outputs), penalty)
            gradient = self._transposed @ loss.gradient(outputs) / self._total + penalty.gradient(weights)
            direction = self._direction(weights, gradient, penalty.lasso)
            l1_change = penalty.lasso * (np.abs(weights + direction) - np.abs(weights))
            decrease = -float((gradient * direction + l1_change).sum())
            if decrease <= 1e-14:
                break
            shift = self._inputs @ direction
            for size in 0.5 ** np.arange(30):
                moved = weights + size * direction, outputs + size * shift
                new_value = loss.value(moved[1]) / self._total + penalty.value(moved[0])
                if new_value < value - size * decrease / 10:
                    break
            else:
                break
            (weights, outputs), value, first = moved, new_value, first or decrease
            is_quadratic = not (isinstance(loss, ExactLoss) and loss.task.classes)  # then one step solves it
            if is_quadratic or decrease < self._precision * first:
                break
        return weights

    def _refresh(self, curvature: Array, penalty: Penalty) -> None:
        if self._curvature is not None and np.abs(curvature - self._curvature).sum() <= _STALE * curvature.sum():
            return
        self._curvature, self._grams = curvature, None
        self._scaled = curvature / self._total
        if self._inputs.shape[1] ** 2 * curvature.shape[1] <= _MOST_HESSIAN_ENTRIES:
            alike = (curvature == curvature[:, :1]).all()
            self._grams = np.stack([gram(self._inputs, one) for one in self._scaled.T[: 1 if alike else None]])
            diagonal = np.einsum("kii->ik", self._grams)
        else:
            diagonal = squares(self._inputs).T @ self._scaled
        self._ridge = penalty.ridge + 1e-5 * diagonal + 1e-12  # each block has an intercept, so the Hessian is singular
        self._diagonal = diagonal + self._ridge
        self._inverses = None
        if self._grams is not None and not penalty.lasso.any():
            self._inverses = np.linalg.inv(self._grams + self._ridge.T[:, :, None] * np.eye(len(diagonal)))
        else:
            self._rates = 1 / (largest_eigenvalue(self._hessian_product, self._diagonal, None)[0] * self._diagonal)

    def _hessian_product(self, vectors: Array) -> Array:
        if self._grams is None:
            return self._transposed @ (self._scaled * (self._inputs @ vectors)) + self._ridge * vectors
        return _batched_product(self._grams, vectors) + self._ridge * vectors

    def _direction(self, weights: Array, gradient: Array, lasso: Array) -> Array:
        """The step that minimises the quadratic model plus L1: by the inverse if there is one, else by FISTA."""
        if self._inverses is not None:
            return -_batched_product(self._inverses, gradient)
        point, lookahead, momentum_steps, limits = weights, weights, 0, self._rates * lasso
        for _ in range(30 if self._grams is None else 120):
            descent = self._rates * (gradient + self._hessian_product(lookahead - weights))
            candidate = soft_threshold(lookahead - descent, limits)
            restart = np.vdot((lookahead - candidate) * self._diagonal, candidate - point) > 0
            momentum_steps = 0 if restart else momentum_steps + 1
            point, lookahead = candidate, candidate + momentum_steps / (momentum_steps + 3) * (candidate - point)
        return point - weights


def _batched_product(matrices: Array, vectors: Array) -> Array:
    """Column k of `vectors` times matrix k, or times the only one."""
    return (matrices @ vectors.T[:, :, None])[:, :, 0].T
