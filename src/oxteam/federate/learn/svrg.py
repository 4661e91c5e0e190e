"""A linear party's step by proximal SGD: one pass of minibatches, with momentum and reduced variance (SVRG)."""

import numpy as np

from oxteam.federate.learn.curvature import squares, steepest
from oxteam.federate.learn.problem import Loss, Matrix, Penalty, shrink
from oxteam.federate.net.wire import Array

STEPS, SMALLEST_BATCH = 48, 128
_MOMENTUM = 0.9


class Svrg:
    def __init__(self, inputs: Matrix, total: int, batches: list[Array], seed: int) -> None:
        self._inputs, self._transposed, self._total = inputs, inputs.T, total
        self._squares = squares(inputs)
        self._batches = [(rows, part := inputs[rows], part.T) for rows in batches]
        self._random, self._caution = np.random.default_rng(seed), 1.0
        self._vector: Array | None = None

    def improve(self, start: Array, loss: Loss, penalty: Penalty) -> Array:
        outputs = self._inputs @ start
        slopes = loss.gradient(outputs)
        full = self._transposed @ slopes / self._total
        rates = self._rates(loss.curvature(outputs), penalty)
        limits = rates * penalty.lasso if penalty.lasso.any() else None
        weights = ahead = start
        for at in self._random.permutation(np.arange(STEPS) % len(self._batches)):
            rows, part, transposed = self._batches[at]
            change = transposed @ (loss.gradient(part @ ahead, rows) - slopes[rows])
            reached = ahead - rates * (change * (len(self._batches) / self._total) + full + penalty.gradient(ahead))
            reached = reached if limits is None else shrink(reached, limits)
            weights, ahead = reached, reached + _MOMENTUM * (reached - weights)
        gain = (loss.value(outputs) - loss.value(self._inputs @ weights)) / self._total
        if not gain + penalty.value(start) - penalty.value(weights) > -1e-12:  # the noise won, so go more gently
            self._caution *= 2
            return start
        self._caution = max(1.0, self._caution * 0.95)
        return weights

    def _rates(self, bend: Array, penalty: Penalty) -> Array:
        """A step size for each weight, from its own curvature, the steepest direction's and the batches' noise."""
        bend = np.maximum(bend, bend.mean() / 10) / self._total
        own = self._squares.T @ bend
        diagonal = own + penalty.ridge + 1e-12

        def times(vectors: Array) -> Array:
            return self._transposed @ (bend * (self._inputs @ vectors)) + penalty.ridge * vectors

        largest, self._vector = steepest(times, diagonal, self._vector)
        noise = (own / diagonal).sum(axis=0) * (len(self._batches) - 1) / len(bend)
        return 1 / (self._caution * (largest + noise / (1 - _MOMENTUM)) * diagonal)
