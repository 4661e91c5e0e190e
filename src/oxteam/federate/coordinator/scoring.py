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
from oxteam.federate.coordinator.plan import Plan
from oxteam.federate.coordinator.training import PLAN, RESULT
from oxteam.federate.job import FORMAT_VERSION, Job
from oxteam.federate.net.server import Hub, Lost, blaming
from oxteam.federate.net.wire import Message
from oxteam.federate.routes import HELD_OUT, STATUSES, Route, find_route, route_name


def load_plan(run: Path) -> Plan:
    if not (run / PLAN).exists():
        raise UserError(f"{run} holds no trained federation. Give the folder that --out named in training.")
    if not (plan := Plan.load(run / PLAN)).tasks:
        raise UserError(f"The parties of {run} trained modules of their own. Each scores with its module, at home.")
    return plan


def parties_needed(plan: Plan, receivers: list[str]) -> list[str]:
    """The receivers, and whoever has a block that one of them lacks."""
    lacking = [block for block in plan.blocks if plan.linked and not set(receivers) <= set(block.holders)]
    return [name for name in plan.briefings if name in receivers or any(name in block.holders for block in lacking)]


class Scoring:
    def __init__(self, hub: Hub, job: Job, run: Path) -> None:
        self._hub, self._job, self._plan = hub, job, load_plan(run)
        self._stand_ins = (
            storage.read_json(run / RESULT, FORMAT_VERSION)["stand_ins"] if (run / RESULT).exists() else {}
        )
        self._width = sum(task.width for task in self._plan.tasks)
        if not (run / RESULT).exists():
            hub.say(f"The training in {run} did not finish. Scoring with its last good model.")

    def run(self) -> dict[str, Any]:
        while True:
            with suppress(Lost):
                result, deliveries = self._score()
                break
        for name in deliveries.keys() - self._hub.gather(deliveries).keys():
            if name in self._job.to:
                raise UserError(f"{name} left before it had its predictions. Score again.")
        return result

    def _score(self) -> tuple[dict[str, Any], dict[str, Message]]:
        hub, job, blocks = self._hub, self._job, self._plan.blocks
        offers = matching.read_offers(hub, job.parties)
        links = dict(hub.links)
        pairs = layout.find_pairs(replace(job, epsilon=None), offers, blocks, list(job.to)) if self._plan.linked else []
        matched = {name for pair in pairs for name in pair}
        for name, link in links.items():
            link.tell(Message("layout", {"matched": name in matched}))
        matches = matching.match(hub, offers, pairs)
        counts = matching.match_counts(offers, pairs, matches)
        for line in describe_matches(offers, counts):
            hub.say(line.strip())
        if counts and not any(found["rows"] for found in counts):
            raise UserError(f"No ids match among {some(sorted(matched))}. Check that they are written alike.")
        routes = {
            route_name(HELD_OUT, 0, name): find_route(name, np.ones(offers[name].rows, bool), blocks, matches, False)
            for name in job.to
        }
        if hub.links != links:
            raise Lost
        requests = {name: Message("score", {}, matching.bitmaps(name, routes)) for name in offers}
        replies = hub.gather_all(requests, 4 * self._width * sum(len(route.rows) for route in routes.values()))
        deliveries, rows = dict.fromkeys(offers, Message("finish")), {}
        for name, route in routes.items():
            told = deliveries[route.owner] = self._delivery(name, route, replies)
            tally = np.bincount(told.arrays["statuses"], minlength=len(STATUSES)).tolist()
            rows[route.owner] = dict(zip(STATUSES, tally, strict=True))
        if hub.links != links:
            raise Lost
        return {"matches": counts, "rows": rows}, deliveries

    def _delivery(self, name: str, route: Route, replies: dict[str, Message]) -> Message:
        total, helped = np.zeros((len(route.rows), self._width), np.float32), np.flatnonzero(route.helped)
        for helper, one in route.helpers.items():
            with blaming(helper):
                total[helped[one.slots]] += replies[helper].array(name, np.float32, (len(one.slots), self._width))
        present = route.sources >= 0
        for block, has in zip(self._plan.blocks, present, strict=True):
            tasks = enumerate(self._plan.tasks)
            total[~has] += np.concatenate(
                [self._stand_ins.get(f"{block.name}/{at}", [0] * one.width) for at, one in tasks]
            )
        statuses = present.any(axis=0).astype(np.uint8) + present.all(axis=0)
        return Message("finish", {}, {"others": total, "statuses": statuses})
