"""A party with a table, through set-up, rounds and assessment."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from oxteam.federate import privacy
from oxteam.federate.keys import derive
from oxteam.federate.layout import TEXT, Block, piece_name
from oxteam.federate.learn.linear import Linear
from oxteam.federate.learn.problem import Course, Exact, Loss
from oxteam.federate.net.delta_streams import Streams, residual_bend
from oxteam.federate.net.wire import Array, Arrays, Malformed, Message, pack_bits
from oxteam.federate.party.folder import Folder
from oxteam.federate.party.label_owner import Referee, surrogate
from oxteam.federate.party.options import Party, Refusal, require_sound
from oxteam.federate.party.preprocessing import Survey
from oxteam.federate.party.table_party import Handlers, Site, Terms, Work
from oxteam.federate.routes import HELD_OUT, TRAIN
from oxteam.federate.tasks import Task


class TableTrainer(Site):
    def __init__(self, party: Party, terms: Terms, folder: Folder) -> None:
        super().__init__(party, terms, folder.secret)
        self._folder = folder
        self._budget: privacy.Budget | None = None
        self._fingerprint = self.offer().fingerprint
        self._held_out = self.holding.held_out() if self.holding.labels else np.zeros(0, bool)
        self.linked = False
        if self.job.epsilon and self.kind == "module":
            raise Refusal("--epsilon needs each row's own gradient, which only linear and mlp sub-models give.")

    def handlers(self) -> Handlers:
        return {"census": self._census, "survey": self._survey} | self.matching_handlers()

    # Set-up.

    def take_layout(self, layout: Message) -> None:
        self.blocks = [Block(**block) for block in layout.get("blocks", list)]
        self.tasks = [Task.parse(task) for task in layout.get("tasks", list)]
        self._publics, self._matched = layout.get("keys", dict), layout.get("matched", bool)
        if self._matched and (self.job.split == "samples" or self.job.epsilon):
            raise Malformed("it would match rows, which the job does not allow")
        if self.job.split == "features" and any(len(block.holders) > 1 for block in self.blocks):
            raise Malformed("it would share parameters, which the job does not allow")
        self.arrange(self._matched)

    def statistics(self) -> Arrays:
        shared = [block for block in self.blocks if len(block.holders) > 1]
        found = {block.name: Survey(self.holding, block, self.job, None).sums(self._noise_key) for block in shared}
        return {block: sums for block, sums in found.items() if len(sums)}

    def take_plan(self, plan: Message) -> None:
        self.tasks = [Task.parse(task) for task in plan.get("tasks", list)]
        self._course = Course(tasks=self.tasks, **plan.get("course", dict))
        self._rounds, self._terms, self._admm = (
            plan.get("rounds", int),
            plan.get("terms", list),
            self._course.algorithm == "admm",
        )
        self._prepare(plan)
        self._work = {part: self._work_of(plan, part) for part in (TRAIN, HELD_OUT)}
        self.linked = any(len(work.helped) or list(work.spans) != [work.own] for work in self._work[TRAIN].values())
        if self.linked and not self._matched:
            raise Malformed("it would exchange values for rows that were not matched")
        if self.party.label_epsilon is None and any(len(work.helped) for work in self._work[TRAIN].values()):
            raise Refusal(
                "Its residuals would go to other parties, and they give away its labels. "
                "Choose --label-epsilon X to protect them, or --label-epsilon off to accept that."
            )
        self._true = {at: self.holding.labels[task.name].targets(task) for at, task in self._own_tasks()}
        self._shown = {at: self._protected(task, self._true[at]) for at, task in self._own_tasks()}
        self._exact = {
            at: Exact(self.tasks[at], self._shown[at][self._own_rows(work)]) for at, work in self._owned(TRAIN)
        }
        self._referees = {at: Referee(loss.task, loss.targets, self._admm) for at, loss in self._exact.items()}
        self._signals: dict[int, Array] = {}  # for its own rows
        self._slopes: dict[int, Array] = {}  # for all that it computes
        if self.job.epsilon:
            spending = self._folder.spent, self._folder.record_spent
            self._budget = privacy.Budget(self.job, self._rounds, max(len(self._exact), 1), *spending)
        examples = {at: work.examples for at, work in self._work[TRAIN].items()}
        self.learner = self.new_learner(self._course, examples, self._is_exact, self._budget)

    def energies(self) -> Arrays:
        return self.learner.energies() if isinstance(self.learner, Linear) else {}

    def describe(self) -> dict[str, Any]:
        """What scoring needs beside the weights."""
        return {
            "model": self.kind,
            "exact": self._is_exact,
            "tasks": [asdict(task) for task in self.tasks],
            "blocks": [asdict(block) for block in self.blocks],
            "recipes": {block: asdict(recipe) for block, recipe in self.recipes.items()},
        }

    # Rounds.

    def publish(self, streams: Streams, whole: bool) -> Arrays:
        """Its present outputs on the rows that others label."""
        self._published = {at: self._outputs(at, work) for at, work in self._work[TRAIN].items() if self.linked}
        require_sound(*self._published.values())
        packed: Arrays = {}
        for at, outputs in self._published.items():
            work, slope = self._work[TRAIN][at], self._slopes.get(at, outputs)
            for route, values in work.for_others(outputs).items():
                bend = self.tasks[at].curvature_bound(slope[work.spans[route]]) if streams.weighs else 1.0
                packed |= streams.pack(route, values, bend, whole)
                outputs[work.spans[route]] = streams.seen(route, values.shape)  # the next residuals are for these
        return packed

    def judge(self, request: Message, streams: Streams) -> Message:
        total, packed = 0.0, Arrays()
        for at, work in self._owned(TRAIN):
            route, task = str(work.own), self.tasks[at]
            joint = work.joint(self._published[at], streams.unpack(request, route, (len(work.helped), task.width)))
            total += self._exact[at].value(joint) / self._course.totals[at]
            self._signals[at] = self._referees[at].judge(joint)
            if request.get("share", bool):
                signal = self._signals[at][work.helped]
                bend = residual_bend(task.curvature_bound(signal)) if streams.weighs else 1.0
                packed |= streams.pack(route, signal, bend=bend, whole=request.get("whole", bool))
        return Message("judge", {"loss": total}, packed)

    def losses(self, request: Message, streams: Streams) -> dict[int, Loss]:
        if not self.linked:
            return dict(self._exact) if self.blocks else {}
        losses: dict[int, Loss] = {}
        for at, work in self._work[TRAIN].items() if self.blocks else ():
            slope = self._slopes[at] = np.empty_like(self._published[at])
            for route, span in work.spans.items():
                slope[span] = (
                    self._signals[at] if route == work.own else streams.unpack(request, route, slope[span].shape)
                )
            terms = min(self._terms[at], 1 + request.get("rivals", int))
            losses[at] = surrogate(self.tasks[at], self._published[at], slope, terms, self._admm)
        return losses

    def standing(self) -> dict[str, float]:
        """Its terms of the objective, but for the loss on linked rows, which `judge` gives."""
        if self.job.epsilon:
            return {}
        found = {"penalty": self.learner.penalty()}
        if not self.linked:
            losses = (
                self._exact[at].value(self._outputs(at, work)) / self._course.totals[at]
                for at, work in self._owned(TRAIN)
            )
            found["loss"] = sum(losses)
        return found

    # The end.

    def settle(self) -> Message:
        arrays, means = Arrays(), {}
        for part, works in self._work.items():
            for at, work in works.items():
                arrays |= work.for_others(self._outputs(at, work))
                for block, outputs in (
                    self.learner.outputs(at, work.examples).items() if self.linked and part == TRAIN else ()
                ):
                    means[f"{block}/{at}"] = (outputs.sum(axis=0) / max(work.examples.served[block].sum(), 1)).tolist()
        return Message("settle", {"means": means} | self.standing(), arrays)

    def assess(self, request: Message) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """What the coordinator is told, and the true figures, which stay here if the labels are protected."""
        joint: dict[tuple[str, int], Array] = {}
        for part in self._work:
            for at, work in self._owned(part):
                shape = (len(work.helped), self.tasks[at].width)
                others = request.array(str(work.own), np.float32, shape) if len(work.helped) else np.zeros(shape)
                joint[part, at] = work.joint(self._outputs(at, work), others)
        true, told = [], []
        for at, work in self._owned(HELD_OUT):
            task, rows = self.tasks[at], self._own_rows(work)
            about = {"party": self.terms.name, "task": task.name, "rows": len(rows)}
            figures = {"alone": self._alone(at, rows), "joint": task.figures(joint[HELD_OUT, at], self._true[at][rows])}
            true.append(about | figures)
            estimated = {
                "alone": {},
                "joint": task.figures(joint[HELD_OUT, at], self._shown[at][rows]),
                "estimated": True,
            }
            told.append(about | (estimated if self.party.protection else figures))
        loss = sum(exact.value(joint[TRAIN, at]) / self._course.totals[at] for at, exact in self._exact.items())
        return {"figures": []} if self.job.epsilon else {"figures": told, "loss": loss}, true

    def remarks(self) -> dict[str, Any]:
        """For its own report."""
        found: dict[str, Any] = {"label_epsilon": self.party.label_epsilon, "weights": []}
        found["epsilon"] = self._budget.epsilon() if self._budget else None
        for block, recipe in self.recipes.items() if self._is_exact else ():
            names, state = recipe.names(self.holding), self.learner.state()
            for at, task in enumerate(self.tasks):
                weights = state[piece_name(block, at, True)][:-1]
                largest = np.take_along_axis(weights, np.abs(weights).argmax(axis=1, keepdims=True), 1)[:, 0]
                ranked = np.argsort(-np.abs(largest))[:15]
                found["weights"] += [[task.name, names[row], float(largest[row])] for row in ranked if largest[row]]
        return found

    @property
    def _is_exact(self) -> bool:
        return self.kind == "linear" and not self.job.epsilon

    @property
    def _noise_key(self) -> bytes:
        return derive(self.secret, f"noise {self._fingerprint}")

    def _own_tasks(self) -> list[tuple[int, Task]]:
        return [(at, task) for at, task in enumerate(self.tasks) if task.name in self.holding.labels]

    def _labelled(self, task: Task, part: str) -> Array:
        return np.logical_and(self.holding.labels[task.name].present, self._held_out == (part == HELD_OUT))

    def _owned(self, part: str) -> list[tuple[int, Work]]:
        return [(at, work) for at, work in self._work[part].items() if work.own]

    def _own_rows(self, work: Work) -> Array:
        return work.examples.rows[work.spans[str(work.own)]]

    def _outputs(self, at: int, work: Work) -> Array:
        return work.outputs(self.learner, at, self.tasks[at].width)

    def _work_of(self, plan: Message, part: str) -> dict[int, Work]:
        own = {at: self._labelled(task, part) for at, task in self._own_tasks()}
        return {at: work for at in range(len(self.tasks)) if (work := self.work(plan, part, at, own.get(at)))}

    def _census(self, request: Message) -> Message:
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
                values = self.holding.labels[task.name].targets(task)[both[0], 0]
                moments[task.name] = [float(values.sum()), float(values @ values)]
        sealed = {
            block.name: {name: self.channel.seal(self._publics[name], self._drawn_key(block)) for name in block.holders}
            for block in self.blocks
            if block.holders[0] == self.terms.name and len(block.holders) > 1 and TEXT in block.columns.values()
        }
        return Message("census", {"counts": counts, "moments": moments, "sealed": sealed}, flags)

    def _drawn_key(self, block: Block) -> bytes:
        return derive(self.secret, f"tokens {block.name}")

    def _surveys(self, request: Message) -> dict[str, Survey]:
        sealed, surveys = request.get("sealed", dict), {}
        for block in self.blocks:
            hidden = len(block.holders) > 1 and TEXT in block.columns.values()
            key = self.channel.unseal(self._publics[block.holders[0]], sealed[block.name]) if hidden else None
            surveys[block.name] = Survey(self.holding, block, self.job, key)
        return surveys

    def _survey(self, request: Message) -> Message:
        surveys = self._surveys(request)
        return Message(
            "survey", {block.name: surveys[block.name].tokens() for block in self.blocks if len(block.holders) > 1}
        )

    def _prepare(self, plan: Message) -> None:
        self.recipes = {}
        for block, survey in zip(self.blocks, self._surveys(plan).values(), strict=True):
            if len(block.holders) > 1:
                pooled = plan.arrays.get(f"sums/{block.name}", np.zeros(0)), plan.get("tokens", dict)[block.name]
            else:
                pooled = survey.sums(self._noise_key), survey.tokens()
            self.recipes[block.name] = survey.recipe(*pooled)
        self.matrices = {block: recipe.matrix(self.holding) for block, recipe in self.recipes.items()}

    def _protected(self, task: Task, targets: Array) -> Array:
        if not self.party.protection:
            return targets
        epsilon = self.party.protection / len(self.holding.labels)
        return privacy.protect_labels(task, targets, epsilon, derive(self._noise_key, task.name))

    def _alone(self, at: int, held_out: Array) -> dict[str, float]:
        """The figures of the same kind of model, fitted to this party's own rows and true labels."""
        task, rows = self.tasks[at], np.flatnonzero(self._labelled(self.tasks[at], TRAIN))
        if not self.blocks or not len(rows):
            return {}
        l1, l2 = ([strength] for strength in self.job.strengths(len(rows), task.scale))
        course = replace(self._course, tasks=[task], totals=[len(rows)], l1=l1, l2=l2, shares={})
        learner = self.new_learner(course, {0: self.examples(rows)}, self.kind == "linear")
        learner.fit({0: Exact(task, self._true[at][rows])}, self._rounds)
        outputs: Any = sum(learner.outputs(0, self.examples(held_out)).values())
        return task.figures(outputs, self._true[at][held_out])
