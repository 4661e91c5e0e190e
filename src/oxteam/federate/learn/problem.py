"""What a party minimises in one step: a loss of its own outputs, on its examples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from oxteam.federate.net.wire import Array, Arrays
from oxteam.federate.tasks import Task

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
        """By the seed and the file's order alone, not by the secret order that the rows are in."""
        draws = np.random.default_rng(seed).random(self.rows.max() + 1)
        return np.array_split(np.argsort(draws[self.rows], kind="stable"), -(-len(self.rows) // size))


@dataclass(frozen=True)
class Exact:
    """The loss itself, for a party that has the labels and all the blocks of its rows."""

    task: Task
    targets: Array

    def value(self, outputs: Array) -> float:
        return self.task.loss(outputs, self.targets)

    def gradient(self, outputs: Array, rows: Rows = ALL) -> Array:
        return self.task.mean(outputs) - self.targets[rows]

    def curvature(self, outputs: Array) -> Array:
        return self.task.curvature(outputs)


@dataclass(frozen=True)
class Surrogate:
    """A parabola that stands in for the loss, around the outputs that the owner of the labels last saw."""

    anchor: Array
    slope: Array
    bend: Array

    def value(self, outputs: Array) -> float:
        move = outputs - self.anchor
        return float((move * (self.slope + self.bend * move / 2)).sum())

    def gradient(self, outputs: Array, rows: Rows = ALL) -> Array:
        return self.slope[rows] + self.bend[rows] * (outputs - self.anchor[rows])

    def curvature(self, outputs: Array) -> Array:
        return self.bend


Loss = Exact | Surrogate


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


def shrink(values: Array, by: Array) -> Array:
    """The proximal step of L1, which gives exact zeros."""
    return values - np.minimum(np.maximum(values, -by), by)


@dataclass(frozen=True)
class Course:
    """How to fit. Lists are by task."""

    tasks: list[Task]
    totals: list[int]  # training rows, over all parties
    l1: list[float]
    l2: list[float]
    algorithm: str
    shares: dict[str, float]  # for each piece that is shared, this party's share of the rows that train it
    proximal: float
    lr: float | None
    seed: int


class Learner(Protocol):
    """A party's part of the model. Shared pieces are flat, and are given as offsets from where they began."""

    def sizes(self) -> dict[str, int]:
        """Of the shared pieces."""

    def origins(self) -> Arrays:
        """Where the shared pieces began, unless that is zero."""

    def begin(self, given: Arrays) -> None:
        """Take what the parties agreed on before the first round."""

    def adopt(self, shared: Arrays) -> None: ...

    def improve(self, losses: Mapping[int, Loss], turn: int, rounds: int) -> Arrays:
        """One step of local work in round `turn`. Returns a contribution to each shared piece."""

    def bends(self) -> Arrays:
        """The loss's curvature along each shared weight, up to a factor."""

    def penalty(self) -> float: ...

    def state(self) -> Arrays:
        """With the shared pieces as last adopted."""

    def load(self, state: Arrays) -> None: ...
