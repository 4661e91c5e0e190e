"""A party with a table, through the set-up, the rounds and the evaluation."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from oxteam.federate import privacy
from oxteam.federate.keys import derive
from oxteam.federate.layout import ColumnBlock, param_name
from oxteam.federate.learn.linear import LinearLearner
from oxteam.federate.learn.problem import ExactLoss, FitConfig, Loss
from oxteam.federate.net.delta_streams import DeltaStreams, residual_curvature
from oxteam.federate.net.wire import Array, Arrays, Malformed, Message, pack_bits
from oxteam.federate.party.folder import PartyFolder
from oxteam.federate.party.label_owner import LabelOwner, make_surrogate
from oxteam.federate.party.options import Party, Refusal, require_bounded
from oxteam.federate.party.preprocessing import ColumnStats
from oxteam.federate.party.table_party import Handlers, RowSubset, TableParty, Terms
from oxteam.federate.routes import HELD_OUT, TRAIN
from oxteam.federate.tasks import LabelTask


class TableTrainer(TableParty):
    def __init__(self, party: Party, terms: Terms, folder: PartyFolder) -> None:
        super().__init__(party, terms, folder.secret)
        self._folder = folder
        self._budget: privacy.PrivacyBudget | None = None
        self._noise_key = derive(self.secret, f"noise {self.info().fingerprint}")
        self._is_exact = self.kind == "linear" and not self.job.epsilon
        self._held_out = self.dataset.held_out() if self.dataset.labels else np.zeros(0, bool)
        self.linked = False
        if self.job.epsilon and self.kind == "module":
            raise Refusal("--epsilon needs each row's own gradient, which only linear and mlp sub-models give.")

    def handlers(self) -> Handlers:
        return {"census": self._count_labels, "survey": self._list_categories} | self.matching_handlers()

    # Set-up.

    def take_layout(self, layout: Message) -> None:
        self.blocks = [ColumnBlock(**block) for block in layout.get("blocks", list)]
        self.tasks = [LabelTask.parse(task) for task in layout.get("tasks", list)]
        self._publics, self._matched = layout.get("keys", dict), layout.get("matched", bool)
        if self._matched and (self.job.split == "samples" or self.job.epsilon):
            raise Malformed("it would match rows, which the job does not allow")
        if self.job.split == "features" and any(block.is_shared for block in self.blocks):
            raise Malformed("it would share parameters, which the job does not allow")
        self.set_row_order(self._matched)

    def statistics(self) -> Arrays:
        shared = [block for block in self.blocks if block.is_shared]
        found = {block.name: ColumnStats(self.dataset, block, self.job, None).sums(self._noise_key) for block in shared}
        return {block: sums for block, sums in found.items() if len(sums)}

    def take_plan(self, plan: Message) -> None:
        self.tasks = [LabelTask.parse(task) for task in plan.get("tasks", list)]
        self._config = FitConfig(tasks=self.tasks, **plan.get("course", dict))
        self._rounds, self._summands = plan.get("rounds", int), plan.get("terms", list)
        self._admm = self._config.algorithm == "admm"
        self._folder.record("encoding", self.party.encoding)  # only now has the coordinator accepted this table
        self._preprocess(plan)
        self._subsets = {part: self._subsets_of(plan, part) for part in (TRAIN, HELD_OUT)}
        sends_residuals = any(len(subset.linked_rows) for subset in self._subsets[TRAIN].values())
        self.linked = sends_residuals or any(list(one.spans) != [one.own] for one in self._subsets[TRAIN].values())
        if self.linked and not self._matched:
            raise Malformed("it would exchange values for rows that were not matched")
        if self.party.label_epsilon is None and sends_residuals:
            raise Refusal(
                "Its residuals would go to other parties, and they give away its labels. "
                "Choose --label-epsilon X to protect them, or --label-epsilon off to accept that."
            )
        self._true_targets = {at: self.dataset.labels[task.name].targets(task) for at, task in self._own_tasks()}
        self._protected_targets = {at: self._protected(task, self._true_targets[at]) for at, task in self._own_tasks()}
        self._exact_losses = {
            at: ExactLoss(self.tasks[at], self._protected_targets[at][self._own_rows(subset)])
            for at, subset in self._owned(TRAIN)
        }
        self._label_owners = {at: LabelOwner(loss, self._admm) for at, loss in self._exact_losses.items()}
        self._residuals: dict[int, Array] = {}  # for its own rows
        self._output_grads: dict[int, Array] = {}  # residuals for every row that it computes outputs for
        if self.job.epsilon:
            spending = self._folder.spent, partial(self._folder.record, "spent")
            self._budget = privacy.PrivacyBudget(self.job, self._rounds, max(len(self._exact_losses), 1), *spending)
        examples = {at: subset.examples for at, subset in self._subsets[TRAIN].items()}
        self.learner = self.new_learner(self._config, examples, self._is_exact, self._budget)

    def sums_of_squares(self) -> Arrays:
        return self.learner.sums_of_squares() if isinstance(self.learner, LinearLearner) else {}

    def describe(self) -> dict[str, Any]:
        """What scoring needs beside the weights."""
        return {
            "model": self.kind,
            "exact": self._is_exact,
            "tasks": [asdict(task) for task in self.tasks],
            "blocks": [asdict(block) for block in self.blocks],
            "recipes": {block: asdict(preprocessor) for block, preprocessor in self.preprocessors.items()},
        }

    # Rounds.

    def publish(self, streams: DeltaStreams, whole: bool) -> Arrays:
        """Its present outputs on the rows that others label."""
        self._published = {at: self._outputs(at, subset) for at, subset in self._subsets[TRAIN].items() if self.linked}
        require_bounded(*self._published.values())
        packed: Arrays = {}
        for at, outputs in self._published.items():
            subset, output_grad = self._subsets[TRAIN][at], self._output_grads.get(at, outputs)
            for route, values in subset.for_others(outputs).items():
                span = subset.spans[route]
                curvature = self.tasks[at].curvature_bound(output_grad[span]) if streams.uses_curvature else 1.0
                packed |= streams.pack(route, values, curvature, whole)
                outputs[span] = streams.seen(route, values.shape)  # as the owner will see them
        return packed

    def compute_residuals(self, request: Message, streams: DeltaStreams) -> Message:
        total, packed = 0.0, Arrays()
        for at, subset in self._owned(TRAIN):
            route, task = str(subset.own), self.tasks[at]
            others = streams.unpack(request, route, (len(subset.linked_rows), task.width))
            joint = subset.joint(self._published[at], others)
            total += self._exact_losses[at].value(joint) / self._config.totals[at]
            self._residuals[at] = self._label_owners[at].compute_residuals(joint)
            if request.get("share", bool):
                residuals = self._residuals[at][subset.linked_rows]
                curvature = residual_curvature(task.curvature_bound(residuals)) if streams.uses_curvature else 1.0
                packed |= streams.pack(route, residuals, curvature=curvature, whole=request.get("whole", bool))
        return Message("judge", {"loss": total}, packed)

    def losses(self, request: Message, streams: DeltaStreams) -> dict[int, Loss]:
        if not self.linked:
            return dict(self._exact_losses) if self.blocks else {}
        losses: dict[int, Loss] = {}
        for at, subset in self._subsets[TRAIN].items() if self.blocks else ():
            output_grad = self._output_grads[at] = np.empty_like(self._published[at])
            for route, span in subset.spans.items():
                if route == subset.own:
                    output_grad[span] = self._residuals[at]
                else:
                    output_grad[span] = streams.unpack(request, route, output_grad[span].shape)
            summands = min(self._summands[at], 1 + request.get("rivals", int))
            losses[at] = make_surrogate(self.tasks[at], self._published[at], output_grad, summands, self._admm)
        return losses

    def objective_terms(self) -> dict[str, float]:
        """Its terms of the objective, except the loss on linked rows, which `compute_residuals` reports."""
        if self.job.epsilon:
            return {}
        found = {"penalty": self.learner.penalty()}
        if not self.linked:
            found["loss"] = self._loss({at: self._outputs(at, subset) for at, subset in self._owned(TRAIN)})
        return found

    # The end.

    def final_outputs(self) -> Message:
        arrays, means = Arrays(), {}
        for part, by_task in self._subsets.items():
            for at, subset in by_task.items():
                arrays |= subset.for_others(self._outputs(at, subset))
                if self.linked and part == TRAIN:
                    for block, outputs in self.learner.outputs(at, subset.examples).items():
                        rows = max(subset.examples.served[block].sum(), 1)
                        means[f"{block}/{at}"] = (outputs.sum(axis=0) / rows).tolist()
        return Message("settle", {"means": means} | self.objective_terms(), arrays)

    def evaluate(self, request: Message) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """What the coordinator is told, and the true figures, which stay here if the labels are protected."""
        joint: dict[str, dict[int, Array]] = {TRAIN: {}, HELD_OUT: {}}
        for part in joint:
            for at, subset in self._owned(part):
                shape = (len(subset.linked_rows), self.tasks[at].width)
                others = request.array(str(subset.own), np.float32, shape) if shape[0] else np.zeros(shape)
                joint[part][at] = subset.joint(self._outputs(at, subset), others)
        true_figures, reported = [], []
        for at, subset in self._owned(HELD_OUT):
            task, rows, outputs = self.tasks[at], self._own_rows(subset), joint[HELD_OUT][at]
            about = {"party": self.terms.name, "task": task.name, "rows": len(rows)}
            alone = self._figures_alone(at, rows)
            figures = {"alone": alone, "joint": task.figures(outputs, self._true_targets[at][rows])}
            true_figures.append(about | figures)
            estimates = task.figures(outputs, self._protected_targets[at][rows])
            estimated = {"alone": {}, "joint": estimates, "estimated": True}
            reported.append(about | (estimated if self.party.protection else figures))
        loss = self._loss(joint[TRAIN])
        return {"figures": []} if self.job.epsilon else {"figures": reported, "loss": loss}, true_figures

    def report_fields(self) -> dict[str, Any]:
        """For its own report."""
        found: dict[str, Any] = {"label_epsilon": self.party.label_epsilon, "weights": []}
        found["epsilon"] = self._budget.epsilon() if self._budget else None
        for block, preprocessor in self.preprocessors.items() if self._is_exact else ():
            names, state = preprocessor.names(self.dataset), self.learner.state()
            for at, task in enumerate(self.tasks):
                weights = state[param_name(block, at, True)][:-1]
                largest = np.take_along_axis(weights, np.abs(weights).argmax(axis=1, keepdims=True), 1)[:, 0]
                ranked = np.argsort(-np.abs(largest))[:15]
                found["weights"] += [[task.name, names[row], float(largest[row])] for row in ranked if largest[row]]
        return found

    def _own_tasks(self) -> list[tuple[int, LabelTask]]:
        return [(at, task) for at, task in enumerate(self.tasks) if task.name in self.dataset.labels]

    def _labelled(self, task: LabelTask, part: str) -> Array:
        return np.logical_and(self.dataset.labels[task.name].present, self._held_out == (part == HELD_OUT))

    def _owned(self, part: str) -> list[tuple[int, RowSubset]]:
        return [(at, subset) for at, subset in self._subsets[part].items() if subset.own]

    def _own_rows(self, subset: RowSubset) -> Array:
        return subset.examples.rows[subset.spans[str(subset.own)]]

    def _outputs(self, at: int, subset: RowSubset) -> Array:
        return subset.outputs(self.learner, at, self.tasks[at].width)

    def _loss(self, outputs: dict[int, Array]) -> float:
        """Its term of the objective, from each task's outputs on the training rows that it has labels for."""
        return sum(self._exact_losses[at].value(own) / self._config.totals[at] for at, own in outputs.items())

    def _subsets_of(self, plan: Message, part: str) -> dict[int, RowSubset]:
        own = {at: self._labelled(task, part) for at, task in self._own_tasks()}
        subsets = (self.select_rows(plan, part, at, own.get(at)) for at in range(len(self.tasks)))
        return {at: subset for at, subset in enumerate(subsets) if subset}

    def _count_labels(self, request: Message) -> Message:
        counts, moments, flags = {}, {}, {}
        for at, task in self._own_tasks():
            both = np.array([self._labelled(task, part) for part in (TRAIN, HELD_OUT)])
            counts[task.name] = both.sum(axis=1).tolist()
            if self._matched:
                flags[str(at)] = pack_bits(both[:, self.order])
            if not task.classes and not self.job.label_range:
                if self.party.protection or self.job.epsilon:
                    raise Refusal(
                        f"To protect the label {task.name!r}, a number, the job needs --label-range LOW,HIGH."
                    )
                values = self.dataset.labels[task.name].targets(task)[both[0], 0]
                moments[task.name] = [float(values.sum()), float(values @ values)]
        sealed = {}
        for block in self.blocks:
            if block.holders[0] == self.terms.name and block.has_shared_text:
                key = derive(self.secret, f"tokens {block.name}")
                sealed[block.name] = {name: self.key_pair.seal(self._publics[name], key) for name in block.holders}
        return Message("census", {"counts": counts, "moments": moments, "sealed": sealed}, flags)

    def _column_stats(self, request: Message) -> dict[str, ColumnStats]:
        sealed, column_stats = request.get("sealed", dict), {}
        for block in self.blocks:
            dealer = block.holders[0]
            key = self.key_pair.unseal(self._publics[dealer], sealed[block.name]) if block.has_shared_text else None
            column_stats[block.name] = ColumnStats(self.dataset, block, self.job, key)
        return column_stats

    def _list_categories(self, request: Message) -> Message:
        stats = self._column_stats(request)
        return Message("survey", {block.name: stats[block.name].tokens() for block in self.blocks if block.is_shared})

    def _preprocess(self, plan: Message) -> None:
        self.preprocessors = {}
        for block, stats in zip(self.blocks, self._column_stats(plan).values(), strict=True):
            if block.is_shared:
                pooled = plan.arrays.get(f"sums/{block.name}", np.zeros(0)), plan.get("tokens", dict)[block.name]
            else:
                pooled = stats.sums(self._noise_key), stats.tokens()
            self.preprocessors[block.name] = stats.preprocessor(*pooled)
        self.matrices = {block: preprocessor.matrix(self.dataset) for block, preprocessor in self.preprocessors.items()}

    def _protected(self, task: LabelTask, targets: Array) -> Array:
        if not self.party.protection:
            return targets
        epsilon = self.party.protection / len(self.dataset.labels)
        return privacy.protect_labels(task, targets, epsilon, derive(self._noise_key, task.name))

    def _figures_alone(self, at: int, held_out: Array) -> dict[str, float]:
        """The figures of the same kind of model, fitted to this party's own rows and true labels."""
        task, rows = self.tasks[at], np.flatnonzero(self._labelled(self.tasks[at], TRAIN))
        if not self.blocks or not len(rows):
            return {}
        l1, l2 = ([strength] for strength in self.job.strengths(len(rows), task.scale))
        config = replace(self._config, tasks=[task], totals=[len(rows)], l1=l1, l2=l2, shares={})
        learner = self.new_learner(config, {0: self.examples(rows)}, self.kind == "linear")
        learner.fit({0: ExactLoss(task, self._true_targets[at][rows])}, self._rounds)
        outputs: Any = sum(learner.outputs(0, self.examples(held_out)).values())
        return task.figures(outputs, self._true_targets[at][held_out])
