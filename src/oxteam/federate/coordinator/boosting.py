"""Training trees in a split by samples: the coordinator chooses each split, from the sum of the parties' histograms."""

from collections import Counter
from contextlib import suppress

import numpy as np

from oxteam.federate.coordinator.aggregation import add_up
from oxteam.federate.coordinator.plan import FederationPlan
from oxteam.federate.job import FederationJob
from oxteam.federate.learn import boosting, trees
from oxteam.federate.learn.binning import Binning
from oxteam.federate.net.server import Connection, FederationServer, PartyLeft
from oxteam.federate.net.wire import Array, Arrays, Message


class BoostingLoop:
    """It stands in for `RoundLoop`. Every request says all that a party needs, so one that comes back just goes on."""

    def __init__(self, server: FederationServer, job: FederationJob, plan: FederationPlan, values: Arrays) -> None:
        self._server, self._job, self._plan = server, job, plan
        *_, course, start = plan.setup_messages[job.parties[0]]
        has_classes = all(task.classes for task in plan.tasks)
        self._rate = job.lr or boosting.default_rate(has_classes, max(course.fields["course"]["totals"]))
        self._least = boosting.least_curvature(has_classes, job.min_count)
        self._bins = Binning(start.arrays["categories"], start.arrays["lookup"]).bins
        self._forest = trees.unstacked(values)
        self._rounds_known: dict[Connection, int] = {}
        self.steps: Counter[str] = Counter()

    @property
    def values(self) -> Arrays:
        return trees.stacked(self._forest)

    def missing(self) -> list[str]:
        return [name for name in self._job.parties if name not in self._server.connections]

    def run_round(self, round_number: int) -> float:
        del self._forest[round_number:]
        outputs = sum(task.width for task in self._plan.tasks)
        grown, loss = trees.grow(self._histograms, outputs, self._bins, self._rate, self._least)
        self._forest.append(grown)
        self.steps.update(self._job.parties)
        return loss

    def drain(self) -> None:
        """No step is ever under way between rounds."""

    def _histograms(self, grown: trees.Trees, level: int) -> Array:
        (block,), shape = self._plan.blocks, trees.histogram_shape(len(grown.inputs), level, self._bins)
        splits = {name: vars(grown)[name][:, : 2**level - 1] for name in ("inputs", "masks")}
        while True:
            while missing := self.missing():
                self._server.next(missing)
            connections = list(self._server.connections.values())
            first = min(self._rounds_known.get(each, 0) for each in connections)
            request = Message(
                "histograms", {"level": level, "first": first}, splits | trees.stacked(self._forest[first:])
            )
            with suppress(PartyLeft):
                sizes, secure = {block.name: int(np.prod(shape))}, self._job.secure_aggregation
                sums = add_up(self._server, request, {block.name: block.holders}, sizes, secure, is_precise=False)
                self._rounds_known = dict.fromkeys(connections, len(self._forest))
                return sums[block.name].reshape(shape)
