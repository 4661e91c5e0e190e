"""Sub-models that are fitted by minibatch Adam: MLPs, torch modules, and any under differential privacy."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oxteam.federate.learn.adam import Adam, SharedWeights, cosine_decay
from oxteam.federate.learn.problem import Examples, FitConfig, Loss, Matrix
from oxteam.federate.net.wire import Array, Arrays, prefixed, under
from oxteam.federate.privacy import PrivacyBudget

_FEWEST_STEPS, _SMALLEST_BATCH, _LARGEST_BATCH = 24, 32, 256
_CHUNK = 8192  # rows that are scored at once

Batch = tuple[int, Array, dict[str, Matrix]]  # a task, rows of its examples, and their inputs by block


class AveragingLearner:
    """What all networks do with the parameters that they share. Its methods mean what `LinearLearner`'s do."""

    def __init__(self, optimisers: Mapping[str, SharedWeights]) -> None:
        self._optimisers = optimisers
        self._shared = {param: optimiser for param, optimiser in optimisers.items() if len(optimiser.initial)}

    def sizes(self) -> dict[str, int]:
        return {param: len(initial) for param, initial in self.initial_values().items()}

    def initial_values(self) -> Arrays:
        return {param: optimiser.initial for param, optimiser in self._shared.items()}

    def begin(self, given: Arrays) -> None:
        for param in given.keys() & self._shared.keys():
            self._shared[param].initial = given[param]

    def set_shared(self, shared: Arrays) -> None:
        for param, offset in shared.items():
            self._shared[param].set_shared(offset)

    def updates(self) -> Arrays:
        return {param: optimiser.update() for param, optimiser in self._shared.items()}

    def curvatures(self) -> Arrays:
        return {param: optimiser.curvature() for param, optimiser in self._shared.items()}

    def penalty(self) -> float:
        return 0.0

    def state(self) -> Arrays:
        state = Arrays()
        for param, optimiser in self._optimisers.items():
            state |= prefixed(f"{param}/", optimiser.state())
        return state

    def load(self, state: Arrays) -> None:
        for param, optimiser in self._optimisers.items():
            optimiser.load(under(f"{param}/", state))


class NetworkLearner(AveragingLearner):
    def __init__(
        self, models: dict[str, Any], config: FitConfig, examples: Mapping[int, Examples], budget: PrivacyBudget | None
    ) -> None:
        """`models`, by block, each give all tasks' outputs side by side."""
        self._adams = {block: Adam(model, block in config.shares) for block, model in models.items()}
        super().__init__(self._adams)
        self._models, self._config, self._examples, self._budget = models, config, examples, budget
        self._edges = np.cumsum([0, *(task.width for task in config.tasks)])
        self._random = np.random.default_rng(config.seed)
        self._batches = [] if budget else [batch for task in examples for batch in self._make_batches(task)]

    def local_step(self, losses: Mapping[int, Loss], round_number: int, rounds: int) -> Arrays:
        for task, rows, inputs in self._sampled(self._budget) if self._budget else self._shuffled():
            own = slice(*self._edges[task : task + 2])
            served = {block: mask[rows, None] for block, mask in self._examples[task].served.items()}
            outputs: Any = sum(self._models[block].forward(inputs[block], True) * served[block] for block in inputs)
            output_grads = np.zeros_like(outputs)
            output_grads[:, own] = losses[task].gradient(outputs[:, own], rows)
            if self._budget:
                norms = sum(self._models[block].squared_norms(output_grads * served[block]) for block in inputs)
                output_grads *= self._budget.clipping(np.asarray(norms))
            for block, model in self._models.items():
                gradient = model.backward(output_grads * served[block])
                if self._budget:
                    self._budget.add_noise(gradient, len(self._examples[task].rows))
                else:
                    gradient /= len(rows)
                rate = (self._config.lr or model.rate) * cosine_decay(round_number, rounds)
                self._adams[block].step(gradient, rate, self._config.l2[task], self._config.proximal)
        return self.updates()

    def fit(self, losses: Mapping[int, Loss], rounds: int) -> None:
        for round_number in range(rounds):
            self.local_step(losses, round_number, rounds)

    def outputs(self, task: int, examples: Examples) -> Arrays:
        found = {}
        for block, inputs in examples.inputs.items():
            chunks = (inputs[at : at + _CHUNK].astype(np.float32) for at in range(0, inputs.shape[0], _CHUNK))
            every = np.vstack([self._models[block].forward(chunk, False) for chunk in chunks], dtype=np.float64)
            found[block] = every[:, self._edges[task] : self._edges[task + 1]] * examples.served[block][:, None]
        return found

    def _make_batches(self, task: int) -> list[Batch]:
        size = min(max(len(self._examples[task].rows) // _FEWEST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
        return [self._batch(task, rows) for rows in self._examples[task].batches(size, self._config.seed)]

    def _batch(self, task: int, rows: Array) -> Batch:
        return task, rows, {block: one[rows].astype(np.float32) for block, one in self._examples[task].inputs.items()}

    def _shuffled(self) -> Iterator[Batch]:
        passes = -(-_FEWEST_STEPS // len(self._batches)) if self._batches else 0
        order = itertools.chain.from_iterable(self._random.permutation(len(self._batches)) for _ in range(passes))
        return (self._batches[at] for at in order)

    def _sampled(self, budget: PrivacyBudget) -> Iterator[Batch]:
        for _ in range(budget.spend_round()):
            for task, examples in self._examples.items():
                yield self._batch(task, budget.sample(len(examples.rows)))
