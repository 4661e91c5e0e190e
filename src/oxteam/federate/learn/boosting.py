"""Gradient-boosted trees as a party's sub-model. Its methods mean what `LinearLearner`'s do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from oxteam.federate.learn import trees
from oxteam.federate.learn.binning import Binning, grid_counts
from oxteam.federate.learn.problem import Examples, FitConfig, Loss, QuadraticSurrogate
from oxteam.federate.learn.trees import Trees
from oxteam.federate.net.wire import Array, Arrays

_RATE, _ROWS_FOR_THE_RATE = 0.1, 10_000
_SURROGATE_FACTOR = 3  # about as much as its curvature is overstated, for safety
_LEAST_LEAF_ROWS = 5


def default_rate(has_classes: bool, rows: int) -> float:
    """Lower for classes of few rows, on which the whole rate ends in overconfidence."""
    return _RATE * (min(max(math.sqrt(rows / _ROWS_FOR_THE_RATE), 0.3), 1) if has_classes else 1)


def least_curvature(has_classes: bool, min_count: int) -> float:
    """That of a leaf. A row's is at most 1/4 for a class, so no leaf rests on fewer than `min_count` rows."""
    return max(min_count, _LEAST_LEAF_ROWS) * (0.25 if has_classes else 1)


@dataclass
class _Rows:
    """One task's examples, with the outputs of the forest's first `rounds`."""

    codes: Array
    outputs: Array
    rounds: int = 0
    slopes: tuple[int, Array, Array] | None = None  # at that round: the gradients and the curvatures
    nodes: dict[int, tuple[bytes, Array]] = field(
        default_factory=dict
    )  # by tree: the levels so far, and where they lead


class TreeLearner:
    def __init__(self, block: str, categories: Array, config: FitConfig, examples: Mapping[int, Examples]) -> None:
        """`categories` is as in `Binning`."""
        self._block, self._categories, self._config, self._examples = block, categories, config, examples
        self._edges = np.cumsum([0, *(task.width for task in config.tasks)])
        self._rows: dict[int, _Rows] = {}
        self.forest: list[Trees] = []

    def sizes(self) -> dict[str, int]:
        return {}

    def initial_values(self) -> Arrays:
        return {}

    def set_shared(self, shared: Arrays) -> None:
        """Shared trees come through `follow`."""

    def curvatures(self) -> Arrays:
        return {}

    def penalty(self) -> float:
        return 0.0

    def grid_counts(self, least: int) -> Array:
        inputs = [np.zeros((0, len(self._categories))), *(each.inputs[self._block] for each in self._examples.values())]
        return grid_counts(max(inputs, key=len), self._categories, least)

    def begin(self, given: Arrays) -> None:
        is_shared = "lookup" in given
        self.binning = (
            Binning(self._categories, given["lookup"])
            if is_shared
            else Binning.of(self._categories, self.grid_counts(1))
        )

    def new_trees(self) -> Trees:
        return Trees.empty(self._edges[-1], self.binning.bins)

    def can_take(self, grown: Trees) -> bool:
        pairs = zip(vars(grown).values(), vars(self.new_trees()).values(), strict=True)
        is_shaped = all((one.shape, one.dtype) == (model.shape, model.dtype) for one, model in pairs)
        return is_shaped and 0 <= grown.inputs.min() <= grown.inputs.max() < len(self._categories)

    def follow(self, first: int, more: list[Trees]) -> None:
        """Take the coordinator's trees from round `first` on."""
        if first < len(self.forest):
            self._rows.clear()
        self.forest[first:] = more

    def local_step(self, losses: Mapping[int, Loss], round_number: int, rounds: int) -> Arrays:
        is_surrogate = any(isinstance(loss, QuadraticSurrogate) for loss in losses.values())
        has_classes = all(task.classes for task in self._config.tasks)
        rate = self._config.lr or default_rate(has_classes, max(self._config.totals))
        rate, least = rate * (_SURROGATE_FACTOR if is_surrogate else 1), least_curvature(has_classes, 1)
        grown, _ = trees.grow(partial(self.histograms, losses), self._edges[-1], self.binning.bins, min(rate, 1), least)
        self.forest.append(grown)
        return {}

    def fit(self, losses: Mapping[int, Loss], rounds: int) -> None:
        self.begin({})
        for round_number in range(rounds):
            self.local_step(losses, round_number, rounds)

    def histograms(self, losses: Mapping[int, Loss], grown: Trees, level: int) -> Array:
        """For trees of which the first `level` levels are grown."""
        bins = self.binning.bins
        sums = np.zeros(trees.histogram_shape(self._edges[-1], level, bins))
        for task, loss in losses.items():
            rows = self._updated(task)
            if not level or not rows.slopes or rows.slopes[0] != rows.rounds:
                rows.slopes = rows.rounds, loss.gradient(rows.outputs), loss.curvature(rows.outputs)
            for output, tree in enumerate(range(*self._edges[task : task + 2])):
                nodes = _nodes(rows, grown, tree, level)
                chosen = np.flatnonzero(nodes % 2) if level else slice(None)
                places = rows.codes[chosen] + bins.starts
                places += ((nodes[chosen] + 1 - 2**level) // 2 * sums.shape[2])[:, None]
                for side, values in enumerate(rows.slopes[1:]):
                    weights = np.repeat(values[chosen, output], places.shape[1])  # type: ignore[index]
                    sums[tree, ..., side] = np.bincount(places.ravel(), weights, sums[tree, ..., 0].size).reshape(
                        sums.shape[1:3]
                    )
                if not level:
                    sums[tree, 0, -1, 0] = np.square(rows.slopes[1][:, output]).sum()
            if not level:
                sums[self._edges[task], 0, -1, 1] = loss.value(rows.outputs) / self._config.totals[task]
        return sums

    def outputs(self, task: int, examples: Examples) -> Arrays:
        is_training = examples is self._examples.get(task)
        rows = self._updated(task) if is_training else self._add_rounds(task, self._unscored(task, examples))
        return {self._block: rows.outputs * examples.served[self._block][:, None]}

    def state(self) -> Arrays:
        return trees.stacked(self.forest) | {"lookup": self.binning.lookup}

    def load(self, state: Arrays) -> None:
        self.begin(state)
        self.follow(0, trees.unstacked(state))

    def _unscored(self, task: int, examples: Examples) -> _Rows:
        codes = self.binning.codes(examples.inputs[self._block])
        return _Rows(codes, np.zeros((len(codes), self._config.tasks[task].width)))

    def _updated(self, task: int) -> _Rows:
        if task not in self._rows:
            self._rows[task] = self._unscored(task, self._examples[task])
        return self._add_rounds(task, self._rows[task])

    def _add_rounds(self, task: int, rows: _Rows) -> _Rows:
        for grown in self.forest[rows.rounds :]:
            for output, tree in enumerate(range(*self._edges[task : task + 2])):
                rows.outputs[:, output] += grown.leaves[tree][
                    _nodes(rows, grown, tree, trees.DEPTH) + 1 - 2**trees.DEPTH
                ]
        rows.rounds = len(self.forest)
        return rows


def _nodes(rows: _Rows, grown: Trees, tree: int, level: int) -> Array:
    """Each row's node at `level`. A tree is mostly asked for one level more than it last was."""

    def levels(depth: int) -> bytes:
        return bytes(grown.inputs[tree, : 2**depth - 1].tobytes() + grown.masks[tree, : 2**depth - 1].tobytes())

    seen, nodes = rows.nodes.get(tree, (None, None))
    known = next((depth for depth in range(level, 0, -1) if seen == levels(depth)), 0)
    nodes = nodes if known else np.zeros(len(rows.codes), np.intp)
    for _ in range(known, level):
        nodes = grown.descend(tree, rows.codes, nodes)
    rows.nodes[tree] = levels(level), nodes
    return nodes
