"""What training and scoring on a table have in common: describing it, matching its ids, and selecting rows."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxteam.errors import UserError
from oxteam.federate.job import FederationJob
from oxteam.federate.keys import KeyPair, derive
from oxteam.federate.layout import ColumnBlock, PartyInfo
from oxteam.federate.learn.boosting import TreeLearner
from oxteam.federate.learn.linear import LinearLearner
from oxteam.federate.learn.mlp import HIDDEN, NumpyMlp
from oxteam.federate.learn.network import NetworkLearner
from oxteam.federate.learn.problem import Examples, FitConfig, Matrix
from oxteam.federate.net import printable
from oxteam.federate.net.wire import Array, Message
from oxteam.federate.party.dataset import PartyDataset
from oxteam.federate.party.options import Party
from oxteam.federate.party.preprocessing import Preprocessor
from oxteam.federate.party.psi import PsiParty
from oxteam.federate.privacy import PrivacyBudget
from oxteam.federate.routes import route_name
from oxteam.report.progress import say
from oxteam.tables.reading import Reading

Handlers = dict[str, Callable[[Message], Message | None]]
Learner = LinearLearner | NetworkLearner | TreeLearner


@dataclass(frozen=True)
class Terms:
    """What the coordinator asks of this party."""

    federation: str
    name: str
    job: FederationJob


@dataclass(frozen=True)
class RowSubset:
    """A party's rows for one task: first those that it has labels for, then those that it computes for each owner."""

    examples: Examples
    spans: dict[str, slice]  # by route
    own: str | None  # the route of its own rows
    linked_rows: Array  # the indices, among its own rows, of those that passive parties add outputs to

    def outputs(self, learner: Learner, task: int, width: int) -> Array:
        return sum(learner.outputs(task, self.examples).values(), np.zeros((len(self.examples.rows), width)))

    def for_others(self, outputs: Array) -> dict[str, Array]:
        return {route: outputs[span].astype(np.float32) for route, span in self.spans.items() if route != self.own}

    def joint(self, outputs: Array, others: Array) -> Array:
        """The whole model's outputs on its own rows."""
        total = outputs[self.spans[str(self.own)]].copy()
        total[self.linked_rows] += others
        return total


class TableParty:
    def __init__(self, party: Party, terms: Terms, secret: bytes, trained: Mapping[str, Reading] | None = None) -> None:
        self.party, self.terms, self.job, self.secret = party, terms, terms.job, secret
        self.dataset = PartyDataset(party, terms.job, trained)
        self.key_pair = KeyPair(derive(secret, "channel"))
        self.kind = party.model_kind(self.job.model)
        self.blocks: list[ColumnBlock] = []
        self.preprocessors: dict[str, Preprocessor] = {}
        self.matrices: dict[str, Matrix] = {}
        self.warnings: list[str] = []
        self._ids, self._id_style = self.dataset.ids, self.dataset.id_style()
        self.set_row_order(matched=False)

    def info(self) -> PartyInfo:
        dataset = self.dataset
        described: dict[str, Any] = {
            "rows": dataset.table.rows,
            "model": self.kind,
            "columns": dataset.kinds(),
            "span": dataset.span,
            "exact_span": dataset.exact_span,
            "labels": {task: labels.classes for task, labels in dataset.labels.items()},
            "label_epsilon": self.party.label_epsilon if dataset.labels else None,
        }
        fingerprint = derive(self.secret, dataset.table.digest + json.dumps(described)).hex()[:32]
        return PartyInfo(key=self.key_pair.public, fingerprint=fingerprint, **described, **self._id_style)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            say(f"Warning: {printable(text)}")

    def use_preprocessors(self, preprocessors: dict[str, Preprocessor]) -> None:
        prepare = Preprocessor.tree_inputs if self.kind == "trees" else Preprocessor.matrix
        self.preprocessors = preprocessors
        self.matrices = {block: prepare(each, self.dataset) for block, each in preprocessors.items()}

    def set_row_order(self, matched: bool, by_position: bool = False) -> None:
        self.dataset.ids = None if by_position and self.dataset.guessed_id else self._ids
        if matched:
            self.dataset.require_distinct_ids()
        ids = self.dataset.ids if matched else None
        self._psi = PsiParty(self.dataset.table.rows, ids, self.secret, self.terms.federation)
        self.order = self._psi.order

    def matching_handlers(self) -> Handlers:
        return dict.fromkeys(("blind", "blind_again"), lambda request: self._psi.answer(request))

    def select_rows(self, plan: Message, part: str, task: int, own_rows: Array | None) -> RowSubset | None:
        """`own_rows` marks the rows that it has labels for. The plan may narrow them after matching."""
        length, own = len(self.order), route_name(part, task, self.terms.name)
        linked_rows, serves = np.zeros(0, int), {}
        if own_rows is not None:
            rows = own_rows[self.order]
            if f"rows/{own}" in plan.arrays:
                kept, is_linked = plan.bits(f"rows/{own}", 2, length)
                rows &= kept
                linked_rows = np.flatnonzero(is_linked[rows])
            if rows.any():
                serves[own] = (rows, np.tile(rows, (len(self.blocks), 1)))
        for owner in self.job.parties:
            if f"serves/{(route := route_name(part, task, owner))}" in plan.arrays and route != own:
                mask = plan.bits(f"serves/{route}", len(self.blocks), length)
                serves[route] = (mask.any(axis=0), mask)
        if not serves:
            return None
        ends = np.cumsum([0, *(rows.sum() for rows, _ in serves.values())])
        spans = {route: slice(ends[at], ends[at + 1]) for at, route in enumerate(serves)}
        places = np.concatenate([self.order[rows] for rows, _ in serves.values()])
        served = np.hstack([mask[:, rows] for rows, mask in serves.values()])
        return RowSubset(self.examples(places, served), spans, own if own in serves else None, linked_rows)

    def examples(self, rows: Array, served: Array | None = None) -> Examples:
        served = np.ones((len(self.blocks), len(rows)), bool) if served is None else served
        inputs = {block: matrix[rows] for block, matrix in self.matrices.items()}
        return Examples(inputs, dict(zip(self.matrices, served, strict=True)), rows)

    def new_learner(
        self, config: FitConfig, examples: Mapping[int, Examples], exact: bool, budget: PrivacyBudget | None = None
    ) -> Learner:
        """`exact`: linear, and fitted by a convex solver."""
        widths = {block: matrix.shape[1] for block, matrix in self.matrices.items()}
        if exact or not self.blocks:
            return LinearLearner(widths, config, examples)
        if self.kind == "trees":
            ((block, preprocessor),) = self.preprocessors.items()
            return TreeLearner(block, preprocessor.tree_categories(), config, examples)
        outputs = sum(task.width for task in config.tasks)
        models = {block: self._network(block, width, outputs, config.seed) for block, width in widths.items()}
        return NetworkLearner(models, config, examples, budget)

    def _network(self, block: str, inputs: int, outputs: int, seed: int) -> Any:
        seed = int.from_bytes(hashlib.sha256(f"{seed}/{block}".encode()).digest()[:4])
        if self.kind != "module":
            return NumpyMlp(inputs, HIDDEN if self.kind == "mlp" else 0, outputs, seed)
        if self.party.model_kind("") != "module":
            raise UserError(f"{self.terms.name} trained a module of its own. Give the same --model again.")
        from oxteam.federate.learn import modules  # torch takes seconds to import

        module = modules.build(self.party.model, inputs - 1, outputs, seed)
        return modules.TableModule(module, outputs, self.party.personal)
