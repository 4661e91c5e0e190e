"""A party with a table, through the set-up, the rounds and the evaluation."""

from dataclasses import replace
from typing import Any

import numpy as np

from oxteam import storage
from oxteam.federate import privacy
from oxteam.federate.job import NEWEST_VERSION
from oxteam.federate.keys import derive
from oxteam.federate.layout import ColumnBlock, param_name
from oxteam.federate.learn import trees
from oxteam.federate.learn.boosting import TreeLearner
from oxteam.federate.learn.linear import LinearLearner
from oxteam.federate.learn.problem import ExactLoss, FitConfig, Loss, RandomisedLoss
from oxteam.federate.net.delta_streams import DeltaStreams, residual_curvature
from oxteam.federate.net.wire import Array, Arrays, Message, pack_bits
from oxteam.federate.party import requests
from oxteam.federate.party.agreement import AgreementParty
from oxteam.federate.party.budget import open_budget
from oxteam.federate.party.folder import MODEL, PartyFolder
from oxteam.federate.party.held_out import HeldOut
from oxteam.federate.party.label_owner import LabelOwner, admm_rho, make_surrogate
from oxteam.federate.party.linear_report import LinearReport
from oxteam.federate.party.options import Party, Refusal, require_bounded
from oxteam.federate.party.preprocessing import ColumnStats, Preprocessor
from oxteam.federate.party.readings import describe_readings
from oxteam.federate.party.requests import require
from oxteam.federate.party.stored_model import describe_model
from oxteam.federate.party.table_party import Handlers, RowSubset, TableParty, Terms
from oxteam.federate.routes import HELD_OUT, TRAIN
from oxteam.federate.tasks import LabelTask


class TableTrainer(TableParty):
    def __init__(self, party: Party, terms: Terms, folder: PartyFolder) -> None:
        super().__init__(party, terms, folder.secret)
        self._folder, self._offer, self.readings = folder, self.info(), describe_readings(self.dataset)
        self._budget: privacy.PrivacyBudget | None = None
        self._noise_key = derive(self.secret, f"noise {self._offer.fingerprint}")
        self._is_exact = self.kind == "linear" and not self.job.epsilon
        self.linked = False
        if self.job.epsilon and self.kind not in ("linear", "mlp"):
            raise Refusal("--epsilon needs each row's own gradient, which only linear and mlp sub-models give.")

    def handlers(self) -> Handlers:
        return self.matching_handlers() | {
            "census": self._count_labels,
            "survey": self._list_categories,
            "compare": lambda request: self._agreement.blind(request),
            "compare_again": lambda request: self._agreement.blind_again(request),
        }

    # Set-up.

    def take_layout(self, layout: Message) -> None:
        self.blocks = [ColumnBlock(**block) for block in layout.get("blocks", list)]
        self.tasks = [LabelTask.parse(task) for task in layout.get("tasks", list)]
        self._publics, self._matched = layout.get("keys", dict), layout.get("matched", bool)
        requests.check_layout(self.job, self.terms.name, self._offer, self.blocks, self._matched)
        requests.check_tasks(self.job, self._offer, self.tasks, is_scaled=False)
        self.set_row_order(self._matched, bool(layout.fields.get("by_position")))
        self._held_out = self.dataset.held_out() if self.dataset.labels else np.zeros(0, bool)
        comparable = self._offer.comparable if self._matched and self.job.version > 1 else []
        self._agreement = AgreementParty(self.dataset, self.order, set(comparable), self.job.min_count)
        for block in self.blocks:
            for name in ColumnStats(self.dataset, block, self.job, None).hold_back_scarce():
                self.warn(
                    f"{self.terms.name} has fewer than {self.job.min_count} values of {name!r}, which a sum would give "
                    "away. They are held back, and count as missing; see --min-count."
                )

    def statistics(self) -> Arrays:
        self._open_budget()
        shared = [block for block in self.blocks if block.is_shared]
        found = {block.name: ColumnStats(self.dataset, block, self.job, None).sums(self._noise_key) for block in shared}
        return {block: sums for block, sums in found.items() if len(sums)}

    def take_plan(self, plan: Message) -> None:
        self.tasks = [LabelTask.parse(task) for task in plan.get("tasks", list)]
        self._config = config = FitConfig(tasks=self.tasks, **plan.get("course", dict))
        requests.check_tasks(self.job, self._offer, self.tasks, is_scaled=True)
        requests.check_plan(self.job, plan, config, self.blocks, self._matched)
        self._rounds, self._summands = plan.get("rounds", int), plan.get("terms", list)
        self._folder.record("encoding", self.party.encoding)  # only now has the coordinator accepted this table
        self._open_budget()
        self._preprocess(plan)
        self._subsets = {part: self._subsets_of(plan, part) for part in (TRAIN, HELD_OUT)}
        sends_residuals = any(len(subset.linked_rows) for subset in self._subsets[TRAIN].values())
        self.linked = sends_residuals or any(list(one.spans) != [one.own] for one in self._subsets[TRAIN].values())
        if self.party.label_epsilon is None and sends_residuals:
            raise Refusal(
                "Its residuals would go to other parties, and they give away its labels. "
                "Choose --label-epsilon X to protect them, or --label-epsilon off to accept that."
            )
        examples = {at: subset.examples for at, subset in self._subsets[TRAIN].items()}
        for block in (block for block in self.blocks if block.is_shared and not self.job.epsilon):
            self._require_enough(
                min((rows for one in examples.values() if (rows := one.served[block.name].sum())), default=0)
            )
        self._true_targets = {at: self.dataset.labels[task.name].targets(task) for at, task in self._own_tasks()}
        self._protected_targets = {at: self._protected(task, self._true_targets[at]) for at, task in self._own_tasks()}
        self._exact_losses = {at: self._loss_on(at, self._own_rows(subset)) for at, subset in self._owned(TRAIN)}
        self._label_owners = {at: LabelOwner(loss, admm_rho(config, at)) for at, loss in self._exact_losses.items()}
        self._residuals: dict[int, Array] = {}  # for its own rows
        self._output_grads: dict[int, Array] = {}  # residuals for every row that it computes outputs for
        self.learner = self.new_learner(config, examples, self._is_exact, self._budget)
        training = {at: (examples[at], loss) for at, loss in self._exact_losses.items()}
        about = self.dataset, self.preprocessors, training, self._linear_weights, bool(self.party.protection)
        self.linear = LinearReport(self.job, config, *about) if self.kind == "linear" and self.blocks else None

    def sums_of_squares(self) -> Arrays:
        """Or for shared trees, what their bins are made from."""
        if isinstance(self.learner, TreeLearner) and self.blocks[0].is_shared:
            return {self.blocks[0].name: self.learner.grid_counts(self.job.min_count).ravel()}
        return self.learner.sums_of_squares(self.job.min_count) if isinstance(self.learner, LinearLearner) else {}

    def describe(self) -> dict[str, Any]:
        return describe_model(self, self.tasks, self._is_exact)

    # Rounds.

    def shared_trees(self) -> TreeLearner:
        require(isinstance(self.learner, TreeLearner) and self.blocks[0].is_shared, "grow trees that are not shared")
        assert isinstance(self.learner, TreeLearner)
        return self.learner

    def follow_trees(self, request: Message) -> None:
        learner, first, more = self.shared_trees(), request.fields.get("first", 0), trees.unstacked(request.arrays)
        require(
            first in range(len(learner.forest) + 1) and first + len(more) <= self._rounds,
            "grow more trees than planned",
        )
        require(all(map(learner.can_take, more)), "have trees that do not fit the columns")
        learner.follow(first, more)

    def histograms(self, request: Message) -> Arrays:
        self.follow_trees(request)
        learner, level = self.shared_trees(), request.get("level", int)
        require(level in range(trees.DEPTH), "grow trees that are too deep")
        grown = learner.new_trees()
        for name, whole in (("inputs", grown.inputs), ("masks", grown.masks)):
            whole[:, : 2**level - 1] = request.array(name, whole.dtype.type, whole[:, : 2**level - 1].shape)
        require(learner.can_take(grown), "have trees that do not fit the columns")
        return {self.blocks[0].name: learner.histograms(self._exact_losses, grown, level).ravel()}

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
        require(self.linked, "fetch residuals that no party needs")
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
            losses[at] = make_surrogate(
                self.tasks[at], self._published[at], output_grad, summands, admm_rho(self._config, at)
            )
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
        intercepts = self.linear.intercepts() if self.linear and self.linked and self.job.version > 1 else {}
        return Message("settle", {"means": means, "intercepts": intercepts} | self.objective_terms(), arrays)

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
            held_out = HeldOut(self.job, task, self._true_targets[at][rows], outputs, self._outputs_alone(at, rows))
            true_figures.append(about | (own := held_out.own()))
            protected = self._protected_targets[at][rows], self._label_epsilon
            reported.append(about | (held_out.estimated(*protected) if self.party.protection else held_out.told(own)))
        loss = self._loss(joint[TRAIN])
        return {"figures": []} if self.job.epsilon else {"figures": reported, "loss": loss}, true_figures

    def report_fields(self) -> dict[str, Any]:
        """For its own report."""
        found: dict[str, Any] = {"label_epsilon": self.party.label_epsilon, "weights": [], "readings": self.readings}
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
                self._require_enough(len(values) * (len(self.job.parties) > 1))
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

    def _open_budget(self) -> None:
        if self.job.epsilon and not self._budget:
            self._budget = open_budget(self.job, self._folder, self._noise_key, max(len(self.dataset.labels), 1))

    def _require_enough(self, rows: int) -> None:
        if 0 < rows < self.job.min_count:
            raise Refusal(
                f"It has fewer than {self.job.min_count} rows to train on, so that what it sends would give them away. "
                "Leave it out, or lower --min-count."
            )

    def _preprocess(self, plan: Message) -> None:
        found = {}
        for block, stats in zip(self.blocks, self._column_stats(plan).values(), strict=True):
            if block.is_shared:
                pooled = plan.arrays.get(f"sums/{block.name}", np.zeros(0)), plan.get("tokens", dict)[block.name]
                for warning in stats.disagreements(self.terms.name, pooled[0]):
                    self.warn(warning)
            else:
                pooled = stats.sums(self._noise_key), stats.tokens()
            found[block.name] = stats.preprocessor(*pooled)
        if self.job.epsilon and (path := self._folder.path / MODEL).exists():  # an earlier release drew other noise
            stored = storage.read_tensors(path, NEWEST_VERSION, "numpy")[1]["recipes"]
            found = {block: Preprocessor(**stored[block]) if block in stored else each for block, each in found.items()}
        self.use_preprocessors(found)

    @property
    def _label_epsilon(self) -> float:
        return (self.party.protection or 0) / len(self.dataset.labels)

    def _protected(self, task: LabelTask, targets: Array) -> Array:
        if not self.party.protection:
            return targets
        return privacy.protect_labels(task, targets, self._label_epsilon, derive(self._noise_key, task.name))

    def _loss_on(self, at: int, rows: Array) -> ExactLoss:
        task, targets = self.tasks[at], self._protected_targets[at][rows]
        if self.party.protection and task.classes and self.job.version > 1:
            return RandomisedLoss(
                task, 1.0 * (targets > 0.5), privacy.keep_share(len(task.classes), self._label_epsilon)
            )
        return ExactLoss(task, targets)

    def _linear_weights(self, block: str, at: int) -> Array:
        if self._is_exact:
            return self.learner.state()[param_name(block, at, True)]
        first = sum(task.width for task in self.tasks[:at])
        return self.learner.state()[f"{block}/weights/linear"][:, first : first + self.tasks[at].width].astype(float)

    def _outputs_alone(self, at: int, held_out: Array) -> Array | None:
        """Of the same kind of model, fitted to this party's own rows and true labels."""
        task, rows = self.tasks[at], np.flatnonzero(self._labelled(self.tasks[at], TRAIN))
        if not self.blocks or not len(rows):
            return None
        l1, l2 = ([strength] for strength in self.job.strengths(len(rows), task.scale))
        config = replace(self._config, tasks=[task], totals=[len(rows)], l1=l1, l2=l2, shares={})
        learner = self.new_learner(config, {0: self.examples(rows)}, self.kind == "linear")
        learner.fit({0: ExactLoss(task, self._true_targets[at][rows])}, self._rounds)
        return sum(learner.outputs(0, self.examples(held_out)).values())
