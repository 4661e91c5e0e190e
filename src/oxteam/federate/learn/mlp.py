"""The built-in MLP, in NumPy: importing torch would take longer than most runs do."""

import numpy as np

from oxteam.errors import UserError
from oxteam.federate.learn.curvature import squares
from oxteam.federate.learn.problem import Matrix
from oxteam.federate.net.wire import Array, Arrays

HIDDEN = 64
_HIDDEN_DECAY = 10  # times the linear part's, so that the hidden layer learns only what a line cannot
_MOST_WEIGHTS = 50_000_000


class NumpyMlp:
    """A linear term plus one hidden layer of ReLUs, which may have no units. Its outputs begin at zero."""

    rate = 0.01

    def __init__(self, inputs: int, hidden: int, outputs: int, seed: int) -> None:
        if inputs * (hidden + outputs) > _MOST_WEIGHTS:
            raise UserError(f"An MLP on {inputs:,} inputs has over {_MOST_WEIGHTS:,} weights. Use --model linear.")
        self._shapes = {"linear": (inputs, outputs), "hidden": (inputs, hidden), "output": (hidden, outputs)}
        self.weights = np.zeros(sum(rows * columns for rows, columns in self._shapes.values()), np.float32)
        self.shared = len(self.weights)
        self._gradient, self.decay = np.zeros_like(self.weights), np.full_like(self.weights, _HIDDEN_DECAY)
        self._linear, self._hidden, self._output = self._layers(self.weights)
        self._hidden[:] = np.random.default_rng(seed).standard_normal((inputs, hidden)) / min(inputs, 30) ** 0.5
        linear, hidden_decay, _ = self._layers(self.decay)
        linear[:-1], linear[-1], hidden_decay[-1] = 1, 0, 0

    def forward(self, inputs: Matrix, training: bool) -> Array:
        self._inputs, self._active = inputs, np.maximum(inputs @ self._hidden, 0)
        return inputs @ self._linear + self._active @ self._output

    def backward(self, output_grads: Array) -> Array:
        linear, hidden, output = self._layers(self._gradient)
        transposed = self._inputs.T
        linear[:], hidden[:] = transposed @ output_grads, transposed @ self._inner(output_grads)
        output[:] = self._active.T @ output_grads
        return self._gradient

    def squared_norms(self, output_grads: Array) -> Array:
        """The squared norm of each row's own gradient, which for a dense layer is an outer product."""
        factors = self._inputs, output_grads, self._inner(output_grads), self._active
        inputs, outer, inner, active = (squares(values).sum(axis=1) for values in factors)
        return inputs * (outer + inner) + active * outer

    def state(self, weights: Array) -> Arrays:
        return dict(zip(self._shapes, self._layers(weights), strict=True))

    def load(self, state: Arrays) -> None:
        for name, layer in self.state(self.weights).items():
            layer[:] = state[name]

    def _inner(self, output_grads: Array) -> Array:
        return np.dot(output_grads, self._output.T) * (self._active > 0)

    def _layers(self, flat: Array) -> list[Array]:
        ends = np.cumsum([0, *(rows * columns for rows, columns in self._shapes.values())])
        return [flat[ends[at] : ends[at + 1]].reshape(shape) for at, shape in enumerate(self._shapes.values())]
