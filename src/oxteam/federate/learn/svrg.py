"""A linear party's step by proximal SGD: one pass of minibatches, with momentum and reduced variance (SVRG)."""

import numpy as np

from oxteam.federate.learn.curvature import largest_eigenvalue, squares
from oxteam.federate.learn.problem import Loss, Matrix, Penalty, soft_threshold
from oxteam.federate.net.wire import Array

STEPS, SMALLEST_BATCH = 48, 128
_MOMENTUM = 0.9


class Svrg:
    def __init__(self, inputs: Matrix, total: int, batches: list[Array], seed: int) -> None:
        self._inputs, self._transposed, self._total = inputs, inputs.T, total
        self._squares = squares(inputs)
        self._batches = [(rows, part := inputs[rows], part.T) for rows in batches]
        self._random, self._damping = np.random.default_rng(seed), 1.0
        self._vector: Array | None = None

    def local_step(self, start: Array, loss: Loss, penalty: Penalty) -> Array:
        outputs = self._inputs @ start
        output_grads = loss.gradient(outputs)
        full = self._transposed @ output_grads / self._total
        rates = self._rates(loss.curvature(outputs), penalty)
        limits = rates * penalty.lasso if penalty.lasso.any() else None
        weights = lookahead = start
        for at in self._random.permutation(np.arange(STEPS) % len(self._batches)):
            rows, part, transposed = self._batches[at]
            change = transposed @ (loss.gradient(part @ lookahead, rows) - output_grads[rows])
            gradient = change * (len(self._batches) / self._total) + full + penalty.gradient(lookahead)
            candidate = lookahead - rates * gradient
            candidate = candidate if limits is None else soft_threshold(candidate, limits)
            weights, lookahead = candidate, candidate + _MOMENTUM * (candidate - weights)
        gain = (loss.value(outputs) - loss.value(self._inputs @ weights)) / self._total
        if not gain + penalty.value(start) - penalty.value(weights) > -1e-12:  # it got worse: use smaller steps
            self._damping *= 2
            return start
        self._damping = max(1.0, self._damping * 0.95)
        return weights

    def _rates(self, curvature: Array, penalty: Penalty) -> Array:
        """A step size for each weight, from its own curvature, the steepest direction's and the batches' noise."""
        curvature = np.maximum(curvature, curvature.mean() / 10) / self._total
        own = self._squares.T @ curvature
        diagonal = own + penalty.ridge + 1e-12

        def hessian_product(vectors: Array) -> Array:
            return self._transposed @ (curvature * (self._inputs @ vectors)) + penalty.ridge * vectors

        largest, self._vector = largest_eigenvalue(hessian_product, diagonal, self._vector)
        noise = (own / diagonal).sum(axis=0) * (len(self._batches) - 1) / len(curvature)
        return 1 / (self._damping * (largest + noise / (1 - _MOMENTUM)) * diagonal)
