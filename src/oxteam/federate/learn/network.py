"""Sub-models that are fitted by minibatch Adam: MLPs, torch modules, and any under differential privacy."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oxteam.federate.learn.adam import Adam, Sharing, falling
from oxteam.federate.learn.problem import Course, Examples, Loss, Matrix
from oxteam.federate.net.wire import Array, Arrays, prefixed, under
from oxteam.federate.privacy import Budget

_FEWEST_STEPS, _SMALLEST_BATCH, _LARGEST_BATCH = 24, 32, 256
_CHUNK = 8192  # rows that are scored at once

Batch = tuple[int, Array, dict[str, Matrix]]  # a task, rows of its examples, and their inputs by block


class Averaged:
    """What all networks do with the pieces that they share."""

    def __init__(self, optimisers: Mapping[str, Sharing]) -> None:
        self._optimisers = optimisers
        self._shared = {piece: optimiser for piece, optimiser in optimisers.items() if len(optimiser.origin)}

    def sizes(self) -> dict[str, int]:
        return {piece: len(origin) for piece, origin in self.origins().items()}

    def origins(self) -> Arrays:
        return {piece: optimiser.origin for piece, optimiser in self._shared.items()}

    def begin(self, given: Arrays) -> None:
        for piece in given.keys() & self._shared.keys():
            self._shared[piece].origin = given[piece]

    def adopt(self, shared: Arrays) -> None:
        for piece, offset in shared.items():
            self._shared[piece].adopt(offset)

    def moves(self) -> Arrays:
        return {piece: optimiser.move() for piece, optimiser in self._shared.items()}

    def bends(self) -> Arrays:
        return {piece: optimiser.bend() for piece, optimiser in self._shared.items()}

    def penalty(self) -> float:
        return 0.0

    def state(self) -> Arrays:
        return {
            name: values
            for piece, optimiser in self._optimisers.items()
            for name, values in prefixed(f"{piece}/", optimiser.state()).items()
        }

    def load(self, state: Arrays) -> None:
        for piece, optimiser in self._optimisers.items():
            optimiser.load(under(f"{piece}/", state))


class Network(Averaged):
    def __init__(
        self, models: dict[str, Any], course: Course, examples: Mapping[int, Examples], budget: Budget | None = None
    ) -> None:
        """`models`, by block, each give all tasks' outputs side by side."""
        self._adams = {block: Adam(model, block in course.shares) for block, model in models.items()}
        super().__init__(self._adams)
        self._models, self._course, self._examples, self._budget = models, course, examples, budget
        self._edges = np.cumsum([0, *(task.width for task in course.tasks)])
        self._random = np.random.default_rng(course.seed)
        self._batches = [] if budget else [batch for task in examples for batch in self._cut(task)]

    def improve(self, losses: Mapping[int, Loss], turn: int, rounds: int) -> Arrays:
        for task, rows, inputs in self._sampled(self._budget) if self._budget else self._shuffled():
            own = slice(*self._edges[task : task + 2])
            served = {block: mask[rows, None] for block, mask in self._examples[task].served.items()}
            outputs: Any = sum(self._models[block].forward(inputs[block], True) * served[block] for block in inputs)
            slopes = np.zeros_like(outputs)
            slopes[:, own] = losses[task].gradient(outputs[:, own], rows)
            if self._budget:
                norms = sum(self._models[block].squared_norms(slopes * served[block]) for block in inputs)
                slopes *= self._budget.clipping(np.asarray(norms))
            for block, model in self._models.items():
                gradient = model.backward(slopes * served[block])
                if self._budget:
                    self._budget.add_noise(gradient, len(self._examples[task].rows))
                else:
                    gradient /= len(rows)
                rate = (self._course.lr or model.rate) * falling(turn, rounds)
                self._adams[block].step(gradient, rate, self._course.l2[task], self._course.proximal)
        return self.moves()

    def fit(self, losses: Mapping[int, Loss], rounds: int) -> None:
        for turn in range(rounds):
            self.improve(losses, turn, rounds)

    def outputs(self, task: int, examples: Examples) -> Arrays:
        found = {}
        for block, inputs in examples.inputs.items():
            chunks = (inputs[at : at + _CHUNK].astype(np.float32) for at in range(0, inputs.shape[0], _CHUNK))
            every = np.vstack([self._models[block].forward(chunk, False) for chunk in chunks], dtype=np.float64)
            found[block] = every[:, self._edges[task] : self._edges[task + 1]] * examples.served[block][:, None]
        return found

    def _cut(self, task: int) -> list[Batch]:
        size = min(max(len(self._examples[task].rows) // _FEWEST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
        return [self._batch(task, rows) for rows in self._examples[task].batches(size, self._course.seed)]

    def _batch(self, task: int, rows: Array) -> Batch:
        return task, rows, {block: one[rows].astype(np.float32) for block, one in self._examples[task].inputs.items()}

    def _shuffled(self) -> Iterator[Batch]:
        passes = -(-_FEWEST_STEPS // len(self._batches)) if self._batches else 0
        order = itertools.chain.from_iterable(self._random.permutation(len(self._batches)) for _ in range(passes))
        return (self._batches[at] for at in order)

    def _sampled(self, budget: Budget) -> Iterator[Batch]:
        for _ in range(budget.spend_round()):
            for task, examples in self._examples.items():
                yield self._batch(task, budget.sample(len(examples.rows)))
