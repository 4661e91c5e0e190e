"""A party's part in `coefficients.csv`: the sums for standard errors, and the table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from oxteam.federate.job import FederationJob
from oxteam.federate.layout import param_name
from oxteam.federate.learn import likelihood
from oxteam.federate.learn.problem import ExactLoss, Examples, FitConfig
from oxteam.federate.net.wire import Array, Arrays, Message
from oxteam.federate.party import coefficients
from oxteam.federate.party.coefficients import ExactFit, Terms
from oxteam.federate.party.dataset import PartyDataset
from oxteam.federate.party.preprocessing import Preprocessor
from oxteam.federate.party.requests import require


@dataclass(frozen=True)
class LinearReport:
    job: FederationJob
    config: FitConfig
    dataset: PartyDataset
    preprocessors: Mapping[str, Preprocessor]
    training: Mapping[int, tuple[Examples, ExactLoss]]  # by task, where it has labels
    weights: Callable[[str, int], Array]  # of a block, for a task
    is_protected: bool

    def objection(self) -> str:
        """Why it sends no derivatives, as the end of a sentence about this party."""
        job = self.job
        if job.l2 != 0 or job.epsilon or job.version == 1 or len(self.preprocessors) != 1:
            return "has not approved sending what they need"
        if self.is_protected:
            return "protects its labels"
        ((block, preprocessor),) = self.preprocessors.items()
        for examples, _ in self.training.values() if self.config.shares and not job.secure_aggregation else ():
            if rare := preprocessor.rarest(examples.inputs[block], job.min_count):
                return (
                    f"has fewer than {job.min_count} rows in a level of {rare!r}, which the sums for them would "
                    "expose. "
                    "Merge rare levels, lower --min-count, or give --secure-aggregation"
                )
        return ""

    def derivatives(self, request: Message) -> Arrays:
        param = request.get("param", str)
        require(param in self.config.shares and not self.objection(), "fetch sums that this party holds back")
        block, _, task = param.partition("/")
        weights = request.array("weights", np.float64, (self.weights(block, int(task)).size,))
        return {param: self._derivatives(block, int(task), weights)}

    def intercepts(self) -> dict[str, list[float]]:
        """Each block's part of each task's."""
        return {
            param_name(block, at, True): coefficients.value_of(
                self._terms(block, at).intercept, self.weights(block, at)
            ).tolist()
            for block in self.preprocessors
            for at in range(len(self.config.tasks))
        }

    def table(self, request: Message, is_linked: bool) -> tuple[list[dict[str, Any]], str]:
        """The rows, and why they have no standard errors, if they have none."""
        why, totals, own, rows = request.get("no_errors", str), request.get("intercepts", dict), self.intercepts(), []
        for at, task in enumerate(self.config.tasks):
            fit = None if why else self._fit(request, at)
            why = why or ("" if fit else likelihood.SEPARATED)
            total = totals.get(str(at)) or sum(
                np.array(own[param_name(block, at, True)]) for block in self.preprocessors
            )
            for name, factors in coefficients.by_class(task):
                found = []
                for block in self.preprocessors:
                    terms, weights = self._terms(block, at), self.weights(block, at)
                    found += [coefficients.row(term, weights, factors, fit) for term in terms.listed]
                level = "(this party's part)" if is_linked and str(at) not in totals else ""
                intercept = coefficients.row(
                    (coefficients.INTERCEPT, level, terms.intercept), weights, factors, fit, task.centre
                )
                intercept |= {} if fit else {"estimate": float(total @ factors + task.centre)}
                rows += [{"task": task.name, "class": name} | each for each in (intercept, *found)]
        return rows, why

    def _terms(self, block: str, task: int) -> Terms:
        return Terms(self.preprocessors[block], self.dataset, self.weights(block, task))

    def _derivatives(self, block: str, task: int, weights: Array) -> Array:
        if task not in self.training:
            return np.zeros(1 + len(weights) + len(weights) ** 2)
        examples, loss = self.training[task]
        return likelihood.derivatives(loss.task, examples.inputs[block], loss.targets, weights)

    def _fit(self, request: Message, task: int) -> ExactFit | None:
        (block,) = self.preprocessors
        weights, param = self.weights(block, task), param_name(block, task, True)
        if param in self.config.shares:
            maximum = request.array(f"fit/{param}", np.float64, ((weights.size + 1) ** 2,), largest=1e70)
        elif (
            weights.size > likelihood.MOST_WEIGHTS
            or (maximum := likelihood.maximise(partial(self._derivatives, block, task), weights.ravel())) is None
        ):
            return None
        return ExactFit.of(maximum, self.config.tasks[task], len(weights), self.config.totals[task])
