"""Adam on a network's flat weights, of which the first may be shared with other parties."""

import math
from typing import Protocol

import numpy as np

from oxteam.federate.files import prefixed, under
from oxteam.federate.net.wire import Array, Arrays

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


class Adam:
    def __init__(self, model: Weights, is_shared: bool) -> None:
        self.model = model
        self._shared = model.weights[: model.shared if is_shared else 0]
        self.origin, self._agreed = self._shared.copy(), self._shared.copy()
        self._first, self._second, self._steps = np.zeros_like(model.weights), np.zeros_like(model.weights), 0

    def adopt(self, offset: Array) -> None:
        self._shared[:] = np.add(self.origin, offset, out=self._agreed)

    def move(self) -> Array:
        return self._shared - self._agreed

    def step(self, gradient: Array, rate: float, l2: float, proximal: float) -> None:
        """`gradient` is overwritten."""
        if l2:
            gradient += self.model.decay * self.model.weights * l2
        if proximal:
            gradient[: len(self._shared)] += proximal * self.move()
        self._steps += 1
        self._first += (1 - _FIRST) * (gradient - self._first)
        self._second += (1 - _SECOND) * (np.square(gradient, out=gradient) - self._second)
        size = rate * (1 - _SECOND**self._steps) ** 0.5 / (1 - _FIRST**self._steps)
        self.model.weights -= size * self._first / (np.sqrt(self._second, out=gradient) + 1e-8)
        if self._steps % 32 == 0:  # a dead unit's numbers would fade into denormals, which are a hundred times slower
            for values in (self.model.weights, self._first, self._second):
                values *= np.abs(values) > 1e-15

    def state(self) -> Arrays:
        weights = np.concatenate([self._agreed, self.model.weights[len(self._agreed) :]])
        return prefixed("weights/", self.model.state(weights)) | {"origin": self.origin}

    def load(self, state: Arrays) -> None:
        self.model.load(under("weights/", state))
        self.origin, self._agreed = state["origin"][: len(self._shared)], self._shared.copy()
