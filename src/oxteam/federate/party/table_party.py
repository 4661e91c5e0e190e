"""What training and scoring on a table have in common: the offer, the matching, and the share of the rows."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxteam.errors import UserError
from oxteam.federate.job import Job
from oxteam.federate.keys import KeyPair, derive
from oxteam.federate.layout import Block, Offer
from oxteam.federate.learn.linear import Linear
from oxteam.federate.learn.mlp import HIDDEN, Dense
from oxteam.federate.learn.network import Network
from oxteam.federate.learn.problem import Course, Examples, Matrix
from oxteam.federate.net.wire import Array, Message
from oxteam.federate.party.dataset import Holding
from oxteam.federate.party.options import Party
from oxteam.federate.party.psi import Matcher
from oxteam.federate.privacy import Budget
from oxteam.federate.routes import route_name

Handlers = dict[str, Callable[[Message], Message | None]]


@dataclass(frozen=True)
class Terms:
    """What the coordinator asks of this party."""

    federation: str
    name: str
    job: Job


@dataclass(frozen=True)
class Work:
    """The examples of one task: first the party's own labelled rows, then those it helps each other owner with."""

    examples: Examples
    spans: dict[str, slice]  # by route
    own: str | None  # the route of its own rows
    helped: Array  # the places among those that others add to

    def outputs(self, learner: Linear | Network, task: int, width: int) -> Array:
        return sum(learner.outputs(task, self.examples).values(), np.zeros((len(self.examples.rows), width)))

    def for_others(self, outputs: Array) -> dict[str, Array]:
        return {route: outputs[span].astype(np.float32) for route, span in self.spans.items() if route != self.own}

    def joint(self, outputs: Array, others: Array) -> Array:
        """The whole model's outputs on its own rows."""
        total = outputs[self.spans[str(self.own)]].copy()
        total[self.helped] += others
        return total


class Site:
    def __init__(self, party: Party, terms: Terms, secret: bytes) -> None:
        self.party, self.terms, self.job, self.secret = party, terms, terms.job, secret
        self.holding = Holding(party, terms.job)
        self.channel = KeyPair(derive(secret, "channel"))
        self.kind = party.model_kind(self.job.model)
        self.blocks: list[Block] = []
        self.matrices: dict[str, Matrix] = {}
        self.arrange(matched=False)

    def offer(self) -> Offer:
        holding = self.holding
        described: dict[str, Any] = {
            "rows": holding.table.rows,
            "model": self.kind,
            "columns": holding.kinds(),
            "span": holding.span,
            "exact_span": holding.exact_span,
            "labels": {task: labels.classes for task, labels in holding.labels.items()},
            "label_epsilon": self.party.label_epsilon if holding.labels else None,
        }
        fingerprint = derive(self.secret, holding.table.digest + json.dumps(described)).hex()[:32]
        return Offer(key=self.channel.public, fingerprint=fingerprint, **described, **holding.id_style())

    def arrange(self, matched: bool) -> None:
        if matched:
            self.holding.require_distinct_ids()
        ids = self.holding.ids if matched else None
        self._matcher = Matcher(self.holding.table.rows, ids, self.secret, self.terms.federation)
        self.order = self._matcher.order

    def matching_handlers(self) -> Handlers:
        return dict.fromkeys(("blind", "blind_again"), lambda request: self._matcher.answer(request))

    def work(self, plan: Message, part: str, task: int, own_rows: Array | None) -> Work | None:
        """`own_rows` are those it would label, unless the plan narrows them after matching."""
        length, own = len(self.order), route_name(part, task, self.terms.name)
        helped, serves = np.zeros(0, int), {}
        if own_rows is not None:
            rows = own_rows[self.order]
            if f"rows/{own}" in plan.arrays:
                kept, is_helped = plan.bits(f"rows/{own}", 2, length)
                rows &= kept
                helped = np.flatnonzero(is_helped[rows])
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
        return Work(self.examples(places, served), spans, own if own in serves else None, helped)

    def examples(self, rows: Array, served: Array | None = None) -> Examples:
        served = np.ones((len(self.blocks), len(rows)), bool) if served is None else served
        inputs = {block: matrix[rows] for block, matrix in self.matrices.items()}
        return Examples(inputs, dict(zip(self.matrices, served, strict=True)), rows)

    def new_learner(
        self, course: Course, examples: Mapping[int, Examples], exact: bool, budget: Budget | None = None
    ) -> Linear | Network:
        """`exact`: linear, and fitted by a convex solver."""
        if exact or not self.blocks:
            return Linear({block: matrix.shape[1] for block, matrix in self.matrices.items()}, course, examples)
        outputs = sum(task.width for task in course.tasks)
        models = {
            block: self._network(block, one.shape[1], outputs, course.seed) for block, one in self.matrices.items()
        }
        return Network(models, course, examples, budget)

    def _network(self, block: str, inputs: int, outputs: int, seed: int) -> Any:
        seed = int.from_bytes(hashlib.sha256(f"{seed}/{block}".encode()).digest()[:4])
        if self.kind != "module":
            return Dense(inputs, HIDDEN if self.kind == "mlp" else 0, outputs, seed)
        if self.party.model_kind("") != "module":
            raise UserError(f"{self.terms.name} trained a module of its own. Give the same --model again.")
        from oxteam.federate.learn import modules  # torch takes seconds to import

        return modules.OnTable(modules.build(self.party.model, inputs - 1, outputs, seed), outputs, self.party.personal)
