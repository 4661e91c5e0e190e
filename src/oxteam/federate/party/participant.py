"""A party in training, whatever its data: shared parameters, secure sums, checkpoints and the end."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from oxteam import storage
from oxteam.federate.job import FORMAT_VERSION, NEWEST_VERSION
from oxteam.federate.net.delta_streams import DeltaStreams, pack_hint
from oxteam.federate.net.wire import Arrays, Malformed, Message
from oxteam.federate.party.coefficients import HEADER
from oxteam.federate.party.folder import COEFFICIENTS, MODEL, REPORT, RESULT, PartyFolder
from oxteam.federate.party.linear_report import LinearReport
from oxteam.federate.party.options import require_bounded
from oxteam.federate.party.own_model import OwnTrainer
from oxteam.federate.party.requests import require
from oxteam.federate.party.table_party import Handlers, Terms
from oxteam.federate.party.training import TableTrainer
from oxteam.federate.secure_aggregation import PARAMETER_UNITS, STATISTIC_UNITS, SecureSumParty, Units, to_words
from oxteam.federate.summary import cells, figure_rows
from oxteam.tables import csv_text

_SAVE_EVERY = 2.0  # seconds
_HINT_STEPS = (1, 64)  # the steps that send a curvature hint; few, as curvature changes slowly
_AFTER_PLAN = ("pieces", "origins", "energies", "tree_inputs", "start")
_AFTER_START = ("publish", "judge", "step", "histograms", "may_derive", "derivatives", "settle", "assess", "finish")
_COEFFICIENTS_SHOWN = 300

PartyTrainer = TableTrainer | OwnTrainer  # all that depends on the kind of data


class Participant:
    def __init__(self, trainer: PartyTrainer, terms: Terms, folder: PartyFolder, say: Callable[[str], None]) -> None:
        self._trainer, self._terms, self._folder, self._say = trainer, terms, folder, say
        self._plan, self._started = Message(""), False
        self._unsaved_state: Arrays | None = None  # the latest state that passed `require_bounded`
        self._figures: list[dict[str, Any]] = []
        self._saved_at, self._holders = 0.0, dict[str, list[str]]()
        self._has_layout = False
        self._linear_fields: dict[str, Any] = {}  # for the report
        self.result: dict[str, Any] | None = None

    def start_session(self) -> tuple[Message, Handlers]:
        """At the start of each connection."""
        self._streams, self._total_updates = DeltaStreams(self._terms.job), dict[str, Any]()
        self._steps = 0  # on this connection
        self._secure_sum: SecureSumParty | None = None
        handlers: Handlers = {
            "layout": self._layout,
            "statistics": lambda request: self._summand(request, self._trainer.statistics()),
            "plan": self._take_plan,
            "pieces": self._params,
            "origins": lambda request: Message("origins", {}, self._trainer.learner.initial_values()),
            "energies": lambda request: self._summand(request, self._trainer.sums_of_squares()),
            "start": self._start,
            "deal": self._deal,
            "reveal": lambda request: self._current_secure_sum().reveal(request.get("answered", list)),
            "publish": lambda request: Message("publish", {}, self._trainer.publish(self._streams, True)),
            "judge": lambda request: self._trainer.compute_residuals(request, self._streams),
            "step": self._step,
            "tree_inputs": self._tree_inputs,
            "histograms": self._histograms,
            "may_derive": lambda request: Message("may_derive", {"objection": self._linear().objection()}),
            "derivatives": lambda request: self._summand(request, self._linear().derivatives(request)),
            "settle": self._final_outputs,
            "assess": self._evaluate,
            "finish": self._finish,
        }
        self._handlers = handlers | self._trainer.handlers()
        return Message("hello", asdict(self._trainer.info())), dict.fromkeys(self._handlers, self._handle)

    def save(self) -> None:
        if self._unsaved_state is not None:
            about = {"version": FORMAT_VERSION, "federation": self._terms.federation, "name": self._terms.name}
            progress = {"figures": self._figures, "linear": self._linear_fields, "finished": self.result is not None}
            header = about | progress | self._trainer.describe()
            storage.write_tensors(self._folder.path / MODEL, self._unsaved_state, header, "numpy", private=True)
        self._unsaved_state, self._saved_at = None, time.monotonic()

    def _handle(self, request: Message) -> Message | None:
        needs = {**dict.fromkeys(_AFTER_PLAN, self._plan.kind), **dict.fromkeys(_AFTER_START, self._started)}
        if not needs.get(request.kind, request.kind == "layout" or self._has_layout):
            raise Malformed(f"{request.kind!r} came out of turn")
        return self._handlers[request.kind](request)

    def _layout(self, layout: Message) -> None:
        if not self._started:
            self._trainer.take_layout(layout)
            self._publics, self._has_layout, self._plan = layout.get("keys", dict), True, Message("")
            self._holders = {block["name"]: block["holders"] for block in layout.get("blocks", list)}

    def _take_plan(self, plan: Message) -> None:
        if not self._started:
            self._trainer.take_plan(plan)
            self._plan = plan
            self._say(plan.get("layout", str))
            for warning in plan.fields.get("warnings", ()):
                self._say(f"Warning: {warning}")

    def _params(self, request: Message) -> Message:
        learner = self._trainer.learner
        digests = {param: hashlib.sha256(values).hexdigest()[:16] for param, values in learner.initial_values().items()}
        return Message("pieces", {"sizes": learner.sizes(), "origins": digests})

    def _start(self, request: Message) -> None:
        if self._started:
            return
        job, bind = self._terms.job, self._folder.bind
        noise = [self._trainer.info().fingerprint, job.epsilon, job.delta, job.clip, job.rounds]
        if not (bind("plan", self._plan.fields) and bind("noise", noise)):
            raise Malformed("it changed the plan, or took other data, after training began")
        self._trainer.learner.begin(request.arrays)
        if (path := self._folder.path / MODEL).exists():
            state, header = storage.read_tensors(path, NEWEST_VERSION, "numpy")
            self._trainer.learner.load(state)
            self._figures, self._linear_fields = header["figures"], header.get("linear", {})
            self._say(f"Resuming from {path}.")
        self._started = True

    def _deal(self, request: Message) -> Message:
        members = request.get("members", list)
        self._secure_sum = SecureSumParty(self._terms.name, self._trainer.key_pair, self._publics, members)
        return self._secure_sum.deal()

    def _current_secure_sum(self) -> SecureSumParty:
        if self._secure_sum is None:
            raise Malformed("it skipped a step of secure aggregation")
        return self._secure_sum

    def _masked(self, request: Message, values: Arrays, units: Units) -> Arrays:
        words = {name: to_words(one, units) for name, one in values.items()}
        holders = {name: self._holders[name.partition("/")[0]] for name in values}
        return self._current_secure_sum().mask(words, holders, request.get("dealt", dict)) if values else {}

    def _summand(self, request: Message, values: Arrays) -> Message:
        secure = self._terms.job.secure_aggregation
        return Message(request.kind, {}, self._masked(request, values, STATISTIC_UNITS) if secure else values)

    def _table_trainer(self) -> TableTrainer:
        require(isinstance(self._trainer, TableTrainer), "treat a module as a table")
        assert isinstance(self._trainer, TableTrainer)
        return self._trainer

    def _linear(self) -> LinearReport:
        require(linear := self._table_trainer().linear, "treat another sub-model as a linear one")
        assert linear is not None
        return linear

    def _tree_inputs(self, request: Message) -> Message:
        (trainer := self._table_trainer()).shared_trees()
        return Message(
            "tree_inputs", {"categories": trainer.preprocessors[trainer.blocks[0].name].tree_categories().tolist()}
        )

    def _histograms(self, request: Message) -> Message:
        sums = self._table_trainer().histograms(request)
        if not request.get("level", int):
            self._keep_state()
        if self._terms.job.secure_aggregation:
            return Message("histograms", {}, self._masked(request, sums, PARAMETER_UNITS))
        return Message("histograms", {}, {name: values.astype(np.float32) for name, values in sums.items()})

    def _keep_state(self) -> None:
        self._unsaved_state = self._trainer.learner.state()
        if time.monotonic() - self._saved_at > _SAVE_EVERY:
            self.save()

    def _step(self, request: Message) -> Message:
        learner, streams = self._trainer.learner, self._streams
        learner.set_shared({param: streams.unpack(request, param, (size,)) for param, size in learner.sizes().items()})
        terms = self._trainer.objective_terms()
        require_bounded(list(terms.values()))
        self._keep_state()
        losses = self._trainer.losses(request, streams)
        contributions = learner.local_step(losses, request.get("round", int), self._plan.get("rounds", int))
        require_bounded(*contributions.values())
        arrays = self._trainer.publish(streams, False)
        shares = self._plan.get("course", dict)["shares"]
        if self._terms.job.secure_aggregation:
            weighted = {param: shares[param] * values for param, values in contributions.items()}
            return Message("step", terms, arrays | self._masked(request, weighted, PARAMETER_UNITS))
        return Message("step", terms, arrays | self._packed(contributions))

    def _packed(self, contributions: Arrays) -> Arrays:
        arrays, self._steps = Arrays(), self._steps + 1
        curvatures = self._trainer.learner.curvatures() if self._streams.uses_curvature else {}
        for param, values in contributions.items():
            if not (consensus := param in self._plan.get("consensus", list)):  # send the running total
                values = self._total_updates[param] = self._total_updates.get(param, 0) + values
            whole = consensus and self._steps == 1
            arrays |= self._streams.pack(param, values, curvatures.get(param, 1.0), whole)
            if param in curvatures and self._steps in _HINT_STEPS:
                arrays |= pack_hint(param, curvatures[param])
        return arrays

    def _final_outputs(self, request: Message) -> Message:
        sizes = self._trainer.learner.sizes()
        self._trainer.learner.set_shared({param: request.array(param, np.float32, (sizes[param],)) for param in sizes})
        if "forest/leaves" in request.arrays:
            self._table_trainer().follow_trees(request)
        return self._trainer.final_outputs()

    def _evaluate(self, request: Message) -> Message:
        reported, self._figures = self._trainer.evaluate(request)
        if isinstance(self._trainer, TableTrainer) and self._trainer.linear:
            table, why = self._trainer.linear.table(request, self._trainer.linked)
            storage.write_text(self._folder.path / COEFFICIENTS, csv_text([HEADER, *cells(table, HEADER, digits=10)]))
            self._linear_fields = {"coefficients": table[:_COEFFICIENTS_SHOWN], "no_standard_errors": why or None}
        self._unsaved_state = self._trainer.learner.state()
        self.save()
        return Message("assess", reported)

    def _finish(self, request: Message) -> Message:
        from oxteam.report.page import write_page  # Jinja is needed only now

        others = [entry for entry in request.get("figures", list) if entry["party"] != self._terms.name]
        self.result = request.fields | {"party": self._terms.name, "figures": self._figures + others}
        self.result |= self._trainer.report_fields() | self._linear_fields
        self.result["warnings"] = [*request.fields.get("warnings", ()), *self._trainer.warnings]
        self._unsaved_state = self._trainer.learner.state()
        self.save()
        storage.write_json(self._folder.path / RESULT, self.result)
        title, rows = f"{self._terms.name}: alone and in the federation", figure_rows(self.result["figures"])
        tables = {"rows": rows, "coefficients": cells(self.result.get("coefficients", []), HEADER, digits=4)}
        write_page(self._folder.path / REPORT, __package__, "report.html", title=title, run=self.result, **tables)
        return Message("finish")
