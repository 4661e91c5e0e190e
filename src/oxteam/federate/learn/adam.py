"""A network's flat weights: which of them are shared with other parties, and Adam to fit them."""

import math
from typing import Protocol

import numpy as np

from oxteam.federate.net.wire import Array, Arrays, prefixed, under

_BETA1, _BETA2 = 0.9, 0.99


class Weights(Protocol):
    weights: Array
    decay: Array  # each weight's multiple of L2
    shared: int  # how many of the weights, from the first, may be shared
    rate: float  # the default learning rate

    def state(self, weights: Array) -> Arrays: ...

    def load(self, state: Arrays) -> None: ...


def cosine_decay(round_number: int, rounds: int) -> float:
    """The factor on the learning rate in a round."""
    return (1 + math.cos(math.pi * min(round_number, rounds - 1) / rounds)) / 2


class SharedWeights:
    """The weights at `shared_indices` are shared. They are exchanged as offsets from their initial values."""

    def __init__(self, model: Weights, shared_indices: slice | Array) -> None:
        self.model, self.shared_indices = model, shared_indices
        self.initial, self._global = model.weights[shared_indices].copy(), model.weights[shared_indices].copy()
        self._second_moment = np.zeros_like(model.weights)

    def set_shared(self, offset: Array) -> None:
        self.model.weights[self.shared_indices] = np.add(self.initial, offset, out=self._global)

    def update(self) -> Array:
        return self.model.weights[self.shared_indices] - self._global

    def observe(self, gradient: Array) -> None:
        self._second_moment += (1 - _BETA2) * (np.square(gradient) - self._second_moment)

    def curvature(self) -> Array:
        """The gradient's root mean square, as in Adam. With the mean square, compression would send too few weights."""
        return np.sqrt(self._second_moment[self.shared_indices])

    def state(self) -> Arrays:
        weights = self.model.weights.copy()
        weights[self.shared_indices] = self._global
        return prefixed("weights/", self.model.state(weights)) | {"origin": self.initial}

    def load(self, state: Arrays) -> None:
        self.model.load(under("weights/", state))
        self.initial = state["origin"][: len(self.initial)]
        self._global = self.model.weights[self.shared_indices].copy()


class Adam(SharedWeights):
    def __init__(self, model: Weights, is_shared: bool) -> None:
        super().__init__(model, slice(model.shared if is_shared else 0))
        self._first_moment, self._steps = np.zeros_like(model.weights), 0

    def step(self, gradient: Array, rate: float, l2: float, proximal: float) -> None:
        """`gradient` is overwritten."""
        if l2:
            gradient += self.model.decay * self.model.weights * l2
        if proximal:
            gradient[self.shared_indices] += proximal * self.update()
        self._steps += 1
        self._first_moment += (1 - _BETA1) * (gradient - self._first_moment)
        self.observe(gradient)
        size = rate * (1 - _BETA2**self._steps) ** 0.5 / (1 - _BETA1**self._steps)
        self.model.weights -= size * self._first_moment / (np.sqrt(self._second_moment, out=gradient) + 1e-8)
        if self._steps % 32 == 0:  # a dead unit's numbers would fade into denormals, which are a hundred times slower
            for values in (self.model.weights, self._first_moment, self._second_moment):
                values *= np.abs(values) > 1e-15
