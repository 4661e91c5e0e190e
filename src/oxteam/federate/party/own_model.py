"""A party with a module of its own in place of a table. Nothing is exchanged but the shared parameters."""

import json
from typing import Any

import numpy as np

from oxteam.errors import UserError
from oxteam.federate.keys import KeyPair, derive
from oxteam.federate.layout import PartyInfo
from oxteam.federate.learn.problem import Loss
from oxteam.federate.net.delta_streams import DeltaStreams
from oxteam.federate.net.wire import Arrays, Malformed, Message
from oxteam.federate.party.options import OwnModel
from oxteam.federate.party.psi import PsiParty
from oxteam.federate.party.table_party import Handlers, Terms


class OwnTrainer:
    def __init__(self, own: OwnModel, terms: Terms, secret: bytes) -> None:
        job = terms.job
        if job.to or job.describe or job.epsilon or job.split == "features":
            raise UserError(
                "An OwnModel shares parameters, without --epsilon, and scores at home. This job is another."
            )
        self.warnings: list[str] = []
        self._own, self._job, self._secret, self._ids = own, job, secret, list(map(str, own.ids))
        self.key_pair = KeyPair(derive(secret, "channel"))
        self._psi = PsiParty(len(self._ids), self._ids or None, secret, terms.federation)

    def info(self) -> PartyInfo:
        own = self._own
        shapes = [(name, list(one.shape)) for name, one in own.module.named_parameters() if one.requires_grad]
        described = json.dumps([shapes, list(own.personal), list(own.by_id), self._ids, len(own.dataset)])
        known = self.key_pair.public, derive(self._secret, described).hex()[:32], "module"
        return PartyInfo(len(self._ids) or 1, *known, has_ids=bool(self._ids), samples=len(own.dataset))

    def shared_names(self) -> list[str]:
        """For the statement that is approved."""
        names = [name for name, one in self._own.module.named_parameters() if one.requires_grad]
        return [name for name in names if not any(f"{name}.".startswith(f"{kept}.") for kept in self._own.personal)]

    def handlers(self) -> Handlers:
        return dict.fromkeys(("blind", "blind_again"), self._psi.answer)

    def take_layout(self, layout: Message) -> None:
        """Own modules always have the same layout."""

    def take_plan(self, plan: Message) -> None:
        from oxteam.federate.learn.own_model import OwnLearner  # which imports torch

        places = plan.array("common", np.int32, (plan.get("common", int),)) if self._ids else None
        self.learner = OwnLearner(self._own, self._job, None if places is None else self._psi.order[places])
        self._share = sum(plan.get("course", dict)["shares"].values())

    def objective_terms(self) -> dict[str, float]:
        return {"loss": self._share * self.learner.loss} if self.learner.loss else {}

    def describe(self) -> dict[str, Any]:
        return {"model": "own"}

    def final_outputs(self) -> Message:
        return Message("settle")

    def evaluate(self, request: Message) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        return {"figures": []}, []

    def report_fields(self) -> dict[str, Any]:
        return {"label_epsilon": None, "epsilon": None, "weights": []}

    # What only tables have.

    def statistics(self) -> Arrays:
        return {}

    def sums_of_squares(self) -> Arrays:
        return {}

    def publish(self, streams: DeltaStreams, whole: bool) -> Arrays:
        return {}

    def losses(self, request: Message, streams: DeltaStreams) -> dict[int, Loss]:
        return {}

    def compute_residuals(self, request: Message, streams: DeltaStreams) -> Message:
        raise Malformed("it asks for residuals, which are no part of this job")
