"""A network's flat weights: which of them are shared with other parties, and Adam to fit them."""

import math
from typing import Protocol

import numpy as np

from oxteam.federate.net.wire import Array, Arrays, prefixed, under

_FIRST, _SECOND = 0.9, 0.99  # how slowly each moment forgets


class Weights(Protocol):
    weights: Array
    decay: Array  # each weight's multiple of L2
    shared: int  # how many of them other parties may share
    rate: float  # the default learning rate

    def state(self, weights: Array) -> Arrays: ...

    def load(self, state: Arrays) -> None: ...


def falling(turn: int, rounds: int) -> float:
    """The share of the learning rate in a round."""
    return (1 + math.cos(math.pi * min(turn, rounds - 1) / rounds)) / 2


class Sharing:
    """The weights at `where` are shared. They are adopted and reported as offsets from where they began."""

    def __init__(self, model: Weights, where: slice | Array) -> None:
        self.model, self.where = model, where
        self.origin, self._agreed = model.weights[where].copy(), model.weights[where].copy()
        self._second = np.zeros_like(model.weights)

    def adopt(self, offset: Array) -> None:
        self.model.weights[self.where] = np.add(self.origin, offset, out=self._agreed)

    def move(self) -> Array:
        return self.model.weights[self.where] - self._agreed

    def observe(self, gradient: Array) -> None:
        self._second += (1 - _SECOND) * (np.square(gradient) - self._second)

    def bend(self) -> Array:
        """Adam's stand-in for curvature. Its square, the Fisher information's diagonal, favours too few weights."""
        return np.sqrt(self._second[self.where])

    def state(self) -> Arrays:
        weights = self.model.weights.copy()
        weights[self.where] = self._agreed
        return prefixed("weights/", self.model.state(weights)) | {"origin": self.origin}

    def load(self, state: Arrays) -> None:
        self.model.load(under("weights/", state))
        self.origin, self._agreed = state["origin"][: len(self.origin)], self.model.weights[self.where].copy()


class Adam(Sharing):
    def __init__(self, model: Weights, is_shared: bool) -> None:
        super().__init__(model, slice(model.shared if is_shared else 0))
        self._first, self._steps = np.zeros_like(model.weights), 0

    def step(self, gradient: Array, rate: float, l2: float, proximal: float) -> None:
        """`gradient` is overwritten."""
        if l2:
            gradient += self.model.decay * self.model.weights * l2
        if proximal:
            gradient[self.where] += proximal * self.move()
        self._steps += 1
        self._first += (1 - _FIRST) * (gradient - self._first)
        self.observe(gradient)
        size = rate * (1 - _SECOND**self._steps) ** 0.5 / (1 - _FIRST**self._steps)
        self.model.weights -= size * self._first / (np.sqrt(self._second, out=gradient) + 1e-8)
        if self._steps % 32 == 0:  # a dead unit's numbers would fade into denormals, which are a hundred times slower
            for values in (self.model.weights, self._first, self._second):
                values *= np.abs(values) > 1e-15
