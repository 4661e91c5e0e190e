"""What a party minimises in one step: a loss of its own outputs, on its examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxteam.federate.net.wire import Array
from oxteam.federate.tasks import LabelTask

Matrix = Any  # a NumPy array or a SciPy CSR array, whose last column is all ones
Rows = Array | slice
ALL = slice(None)


@dataclass(frozen=True)
class Examples:
    """The rows on which a party computes outputs for one task."""

    inputs: dict[str, Matrix]  # by block
    served: dict[str, Array]  # by block: false where another party computes it for that row
    rows: Array  # in the party's file

    def batches(self, size: int, seed: int) -> list[Array]:
        """Determined by the seed and the file's order, and not by the secret order of the rows, so that runs repeat."""
        draws = np.random.default_rng(seed).random(self.rows.max() + 1)
        return np.array_split(np.argsort(draws[self.rows], kind="stable"), -(-len(self.rows) // size))


@dataclass(frozen=True)
class ExactLoss:
    """The loss itself, for a party that has the labels and all the blocks of its rows."""

    task: LabelTask
    targets: Array

    def value(self, outputs: Array) -> float:
        return self.task.loss(outputs, self.targets)

    def gradient(self, outputs: Array, rows: Rows = ALL) -> Array:
        return self.task.mean(outputs) - self.expected(outputs, rows)

    def expected(self, outputs: Array, rows: Rows = ALL) -> Array:
        """The true labels, as far as they are known."""
        return self.targets[rows]

    def curvature(self, outputs: Array) -> Array:
        return self.task.curvature(outputs)


@dataclass(frozen=True)
class RandomisedLoss(ExactLoss):
    """The likelihood of randomised classes. Unlike the loss on unbiased targets, it gains nothing from overconfidence.

    `targets` are the randomised labels, each of which was `kept` with that chance, and otherwise drawn anew.
    """

    kept: float

    def value(self, outputs: Array) -> float:
        return -float(np.log(self._joint(outputs, ALL).sum(axis=1) + 1e-300).sum())

    def expected(self, outputs: Array, rows: Rows = ALL) -> Array:
        joint = self._joint(outputs, rows)
        return (joint / (joint.sum(axis=1, keepdims=True) + 1e-300))[:, -self.task.width :]

    def _joint(self, outputs: Array, rows: Rows) -> Array:
        """The chance of each true class together with the label that was seen."""
        seen = self.kept * self.task.by_class(self.targets[rows]) + (1 - self.kept) / len(self.task.classes)
        return self.task.probabilities(outputs) * seen


@dataclass(frozen=True)
class QuadraticSurrogate:
    """For a party without the labels: a quadratic approximation of the loss around its last outputs, `anchor`."""

    anchor: Array
    output_grad: Array
    hessian: Array

    def value(self, outputs: Array) -> float:
        update = outputs - self.anchor
        return float((update * (self.output_grad + self.hessian * update / 2)).sum())

    def gradient(self, outputs: Array, rows: Rows = ALL) -> Array:
        return self.output_grad[rows] + self.hessian[rows] * (outputs - self.anchor[rows])

    def curvature(self, outputs: Array) -> Array:
        return self.hessian


Loss = ExactLoss | QuadraticSurrogate


@dataclass(frozen=True)
class Penalty:
    """ridge/2 w^2 - pull w + lasso |w|, for each weight."""

    ridge: Array
    pull: Array
    lasso: Array

    def value(self, weights: Array) -> float:
        return float((weights * (self.ridge * weights / 2 - self.pull) + self.lasso * np.abs(weights)).sum())

    def gradient(self, weights: Array) -> Array:
        """Of the smooth part."""
        return self.ridge * weights - self.pull


def soft_threshold(values: Array, by: Array) -> Array:
    """The proximal step of L1, which gives exact zeros."""
    return values - np.minimum(np.maximum(values, -by), by)


@dataclass(frozen=True)
class FitConfig:
    """How to fit. Lists are by task."""

    tasks: list[LabelTask]
    totals: list[int]  # training rows, over all parties
    l1: list[float]
    l2: list[float]
    algorithm: str
    shares: dict[str, float]  # for each parameter that is shared, this party's share of the rows that train it
    proximal: float
    lr: float | None
    seed: int
    randomised: Sequence[bool] = ()  # some owner has a `RandomisedLoss`
