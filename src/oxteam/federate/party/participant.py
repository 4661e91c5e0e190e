"""A party in training, whatever its data: shared pieces, secure sums, checkpoints and the end."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Protocol

import numpy as np

from oxteam import storage
from oxteam.federate import secure_aggregation
from oxteam.federate.job import FORMAT_VERSION
from oxteam.federate.keys import KeyPair
from oxteam.federate.layout import Offer
from oxteam.federate.learn.problem import Learner, Loss
from oxteam.federate.net.delta_streams import Streams, pack_hint
from oxteam.federate.net.wire import Arrays, Malformed, Message
from oxteam.federate.party.folder import MODEL, REPORT, RESULT, Folder
from oxteam.federate.party.options import require_sound
from oxteam.federate.party.table_party import Handlers, Terms

_SAVE_EVERY = 2.0  # seconds
_HINT_STEPS = (1, 64)  # curvature changes slowly
_AFTER_PLAN = ("pieces", "origins", "energies", "start")
_AFTER_START = ("publish", "judge", "step", "settle", "assess", "finish")


class Trainer(Protocol):
    """What depends on the kind of data."""

    channel: KeyPair

    @property
    def learner(self) -> Learner: ...
    def offer(self) -> Offer: ...
    def handlers(self) -> Handlers: ...
    def take_layout(self, layout: Message) -> None: ...
    def statistics(self) -> Arrays: ...
    def take_plan(self, plan: Message) -> None: ...
    def energies(self) -> Arrays: ...
    def describe(self) -> dict[str, Any]: ...
    def publish(self, streams: Streams, whole: bool) -> Arrays: ...
    def judge(self, request: Message, streams: Streams) -> Message: ...
    def losses(self, request: Message, streams: Streams) -> dict[int, Loss]: ...
    def standing(self) -> dict[str, float]: ...
    def settle(self) -> Message: ...
    def assess(self, request: Message) -> tuple[dict[str, Any], list[dict[str, Any]]]: ...
    def remarks(self) -> dict[str, Any]: ...


class Member:
    def __init__(self, trainer: Trainer, terms: Terms, folder: Folder, say: Callable[[str], None]) -> None:
        self._trainer, self._terms, self._folder, self._say = trainer, terms, folder, say
        self._plan, self._started = Message(""), False
        self._good: Arrays | None = None  # the latest state that is known to be sound, until it is saved
        self._figures: list[dict[str, Any]] = []
        self._saved_at, self._holders = 0.0, dict[str, list[str]]()
        self._laid_out = False
        self.result: dict[str, Any] | None = None

    def greet(self) -> tuple[Message, Handlers]:
        """At the start of each connection."""
        self._streams, self._moved = Streams(self._terms.job), dict[str, Any]()
        self._steps = 0  # on this connection
        self._masker: secure_aggregation.Masker | None = None
        handlers: Handlers = {
            "layout": self._layout,
            "statistics": lambda request: self._summand(request, self._trainer.statistics()),
            "plan": self._take_plan,
            "pieces": self._pieces,
            "origins": lambda request: Message("origins", {}, self._trainer.learner.origins()),
            "energies": lambda request: self._summand(request, self._trainer.energies()),
            "start": self._start,
            "deal": self._deal,
            "reveal": lambda request: self._dealt().reveal(request.get("answered", list)),
            "publish": lambda request: Message("publish", {}, self._trainer.publish(self._streams, True)),
            "judge": lambda request: self._trainer.judge(request, self._streams),
            "step": self._step,
            "settle": self._settle,
            "assess": self._assess,
            "finish": self._finish,
        }
        self._handlers = handlers | self._trainer.handlers()
        return Message("hello", asdict(self._trainer.offer())), dict.fromkeys(self._handlers, self._handle)

    def save(self) -> None:
        if self._good is not None:
            about = {"version": FORMAT_VERSION, "federation": self._terms.federation, "name": self._terms.name}
            progress = {"figures": self._figures, "finished": self.result is not None}
            header = about | progress | self._trainer.describe()
            storage.write_tensors(self._folder.path / MODEL, self._good, header, "numpy", private=True)
        self._good, self._saved_at = None, time.monotonic()

    def _handle(self, request: Message) -> Message | None:
        needs = {**dict.fromkeys(_AFTER_PLAN, self._plan.kind), **dict.fromkeys(_AFTER_START, self._started)}
        if not needs.get(request.kind, request.kind == "layout" or self._laid_out):
            raise Malformed(f"{request.kind!r} came out of turn")
        return self._handlers[request.kind](request)

    def _layout(self, layout: Message) -> None:
        self._publics, self._laid_out = layout.get("keys", dict), True
        self._holders = {block["name"]: block["holders"] for block in layout.get("blocks", list)}
        if not self._started:
            self._trainer.take_layout(layout)

    def _take_plan(self, plan: Message) -> None:
        if not self._started:
            self._trainer.take_plan(plan)
            self._plan = plan
            self._say(plan.get("layout", str))

    def _pieces(self, request: Message) -> Message:
        learner = self._trainer.learner
        digests = {piece: hashlib.sha256(origin).hexdigest()[:16] for piece, origin in learner.origins().items()}
        return Message("pieces", {"sizes": learner.sizes(), "origins": digests})

    def _start(self, request: Message) -> None:
        if self._started:
            return
        if not self._folder.bind(self._plan.fields):
            raise Malformed("it changed the plan after training began")
        self._trainer.learner.begin(request.arrays)
        if (path := self._folder.path / MODEL).exists():
            state, header = storage.read_tensors(path, FORMAT_VERSION, "numpy")
            self._trainer.learner.load(state)
            self._figures = header["figures"]
            self._say(f"Resuming from {path}.")
        self._started = True

    def _deal(self, request: Message) -> Message:
        self._masker = secure_aggregation.Masker(
            self._terms.name, self._trainer.channel, self._publics, request.get("members", list)
        )
        return self._masker.deal()

    def _dealt(self) -> secure_aggregation.Masker:
        if self._masker is None:
            raise Malformed("it skipped a step of secure aggregation")
        return self._masker

    def _masked(self, request: Message, values: Arrays, units: tuple[float, ...]) -> Arrays:
        words = {name: secure_aggregation.to_words(one, units) for name, one in values.items()}
        holders = {name: self._holders[name.partition("/")[0]] for name in values}
        return self._dealt().mask(words, holders, request.get("dealt", dict)) if values else {}

    def _summand(self, request: Message, values: Arrays) -> Message:
        secure = self._terms.job.secure_aggregation
        return Message(
            request.kind, {}, self._masked(request, values, secure_aggregation.STATISTIC_UNITS) if secure else values
        )

    def _step(self, request: Message) -> Message:
        learner, streams = self._trainer.learner, self._streams
        learner.adopt({piece: streams.unpack(request, piece, (size,)) for piece, size in learner.sizes().items()})
        standing = self._trainer.standing()
        require_sound(list(standing.values()))
        self._good = learner.state()
        if time.monotonic() - self._saved_at > _SAVE_EVERY:
            self.save()
        losses = self._trainer.losses(request, streams)
        contributions = learner.improve(losses, request.get("round", int), self._plan.get("rounds", int))
        require_sound(*contributions.values())
        arrays = self._trainer.publish(streams, False)
        shares = self._plan.get("course", dict)["shares"]
        if self._terms.job.secure_aggregation:
            weighted = {piece: shares[piece] * values for piece, values in contributions.items()}
            return Message(
                "step", standing, arrays | self._masked(request, weighted, secure_aggregation.PARAMETER_UNITS)
            )
        return Message("step", standing, arrays | self._packed(contributions))

    def _packed(self, contributions: Arrays) -> Arrays:
        arrays, self._steps = Arrays(), self._steps + 1
        bends = self._trainer.learner.bends() if self._streams.weighs else {}
        for piece, values in contributions.items():
            if not (consensus := piece in self._plan.get("consensus", list)):  # moves travel as their running total
                values = self._moved[piece] = self._moved.get(piece, 0) + values
            arrays |= self._streams.pack(
                piece, values, bend=bends.get(piece, 1.0), whole=consensus and self._steps == 1
            )
            if piece in bends and self._steps in _HINT_STEPS:
                arrays |= pack_hint(piece, bends[piece])
        return arrays

    def _settle(self, request: Message) -> Message:
        learner = self._trainer.learner
        learner.adopt({piece: request.array(piece, np.float32, (size,)) for piece, size in learner.sizes().items()})
        return self._trainer.settle()

    def _assess(self, request: Message) -> Message:
        told, self._figures = self._trainer.assess(request)
        self._good = self._trainer.learner.state()
        self.save()
        return Message("assess", told)

    def _finish(self, request: Message) -> Message:
        from oxteam.federate.party.report import write_report

        others = [entry for entry in request.get("figures", list) if entry["party"] != self._terms.name]
        self.result = request.fields | {"party": self._terms.name, "figures": self._figures + others}
        self.result |= self._trainer.remarks()
        self._good = self._trainer.learner.state()
        self.save()
        storage.write_json(self._folder.path / RESULT, self.result)
        write_report(self._folder.path / REPORT, self.result)
        return Message("finish")
