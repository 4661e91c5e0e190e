"""Scoring new rows: match them, add up the parties' outputs, and hand the sums to those who are to get them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from oxteam import storage
from oxteam.errors import UserError, some
from oxteam.federate import layout
from oxteam.federate.coordinator import matching
from oxteam.federate.coordinator.layout_text import describe_matches
from oxteam.federate.coordinator.plan import FederationPlan
from oxteam.federate.coordinator.training import PLAN, RESULT
from oxteam.federate.job import FORMAT_VERSION, FederationJob
from oxteam.federate.net.server import FederationServer, PartyLeft, validating
from oxteam.federate.net.wire import Message
from oxteam.federate.routes import HELD_OUT, Route, count_statuses, find_route, route_name


def load_plan(run: Path) -> FederationPlan:
    if not (run / PLAN).exists():
        raise UserError(f"{run} holds no trained federation. Give the folder that --out named in training.")
    if not (plan := FederationPlan.load(run / PLAN)).tasks:
        raise UserError(f"The parties of {run} trained modules of their own. Each scores with its module, at home.")
    return plan


def parties_needed(plan: FederationPlan, receivers: list[str]) -> list[str]:
    """The receivers, and whoever has a block that one of them lacks."""
    lacking = [block for block in plan.blocks if plan.linked and not set(receivers) <= set(block.holders)]
    needed = {*receivers, *(name for block in lacking for name in block.holders)}
    return [name for name in plan.setup_messages if name in needed]


class ScoringRun:
    def __init__(self, server: FederationServer, job: FederationJob, run: Path) -> None:
        self._server, self._job, self._plan = server, job, load_plan(run)
        self._width = sum(task.width for task in self._plan.tasks)
        finished = (run / RESULT).exists()
        self._mean_outputs = storage.read_json(run / RESULT, FORMAT_VERSION)["stand_ins"] if finished else {}
        if not finished:
            server.say(f"The training in {run} did not finish. Scoring with its last good model.")

    def run(self) -> dict[str, Any]:
        while True:
            with suppress(PartyLeft):
                result, deliveries = self._score()
                break
        for name in deliveries.keys() - self._server.gather(deliveries).keys():
            if name in self._job.to:
                raise UserError(f"{name} left before it had its predictions. Score again.")
        return result

    def _score(self) -> tuple[dict[str, Any], dict[str, Message]]:
        server, job, blocks = self._server, self._job, self._plan.blocks
        infos = layout.without_lone_guesses(matching.read_infos(server, job.parties))
        by_id = {name for found in self._plan.summary["matches"] if found["by"] == "id" for name in found["parties"]}
        if len(infos) > 1 and (lacking := [name for name in infos if name in by_id and not infos[name].has_ids]):
            raise UserError(
                f"The model was trained on rows that were matched by id, but {some(lacking)} now has no column of ids. "
                "Give it the name that it had in training."
            )
        connections = dict(server.connections)
        pairs = layout.find_pairs(replace(job, epsilon=None), infos, blocks, list(job.to)) if self._plan.linked else []
        matched = {name for pair in pairs for name in pair}
        for name, connection in connections.items():
            connection.send(Message("layout", {"matched": name in matched, "by_position": not infos[name].has_ids}))
        matches = matching.match(server, infos, pairs)
        counts = matching.match_counts(infos, pairs, matches)
        for line in describe_matches(infos, counts):
            server.say(line.strip())
        if counts and not any(found["rows"] for found in counts):
            raise UserError(f"No ids match among {some(sorted(matched))}. Check that they are written alike.")
        routes = {
            route_name(HELD_OUT, 0, name): find_route(name, np.ones(infos[name].rows, bool), blocks, matches, False)
            for name in job.to
        }
        server.require_unchanged(connections)
        requests = {name: Message("score", {}, matching.bitmaps(name, routes)) for name in infos}
        replies = server.gather_all(requests, 4 * self._width * sum(len(route.rows) for route in routes.values()))
        deliveries, rows = dict.fromkeys(infos, Message("finish")), {}
        for name, route in routes.items():
            message = deliveries[route.owner] = self._delivery(name, route, replies)
            rows[route.owner] = count_statuses(message.arrays["statuses"])
        server.require_unchanged(connections)
        return {"matches": counts, "rows": rows}, deliveries

    def _delivery(self, name: str, route: Route, replies: dict[str, Message]) -> Message:
        total, linked_rows = np.zeros((len(route.rows), self._width), np.float32), np.flatnonzero(route.linked_rows)
        for passive, one in route.passive_parties.items():
            with validating(passive):
                total[linked_rows[one.slots]] += replies[passive].array(name, np.float32, (len(one.slots), self._width))
        present = route.sources >= 0
        for block, has in zip(self._plan.blocks, present, strict=True):
            tasks = enumerate(self._plan.tasks)
            means = [self._mean_outputs.get(f"{block.name}/{at}", [0] * task.width) for at, task in tasks]
            total[~has] += np.concatenate(means)
        statuses = present.any(axis=0).astype(np.uint8) + present.all(axis=0)
        return Message("finish", {}, {"others": total, "statuses": statuses})
