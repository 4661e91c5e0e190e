"""From the parties' offers to a plan: the layout, the matches, the shared recipes and the shared pieces."""

import time
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from oxteam.errors import UserError, some
from oxteam.federate import layout, privacy
from oxteam.federate.coordinator import matching
from oxteam.federate.coordinator.aggregation import add_up
from oxteam.federate.coordinator.layout_text import describe
from oxteam.federate.coordinator.plan import Channel, Piece, Plan
from oxteam.federate.coordinator.setup_messages import Briefing
from oxteam.federate.job import Job
from oxteam.federate.layout import Offer, by_consensus, piece_name
from oxteam.federate.net.server import Hub, blaming
from oxteam.federate.net.wire import SMALL, Array, Arrays, Malformed, Message, prefixed
from oxteam.federate.routes import HELD_OUT, TRAIN, Route, claim_once, find_route, route_name


class Setup:
    """It needs every party throughout, and raises Lost if one leaves."""

    def __init__(self, hub: Hub, job: Job, offers: dict[str, Offer]) -> None:
        self._hub, self._job, self._offers, self._briefing = hub, job, offers, Briefing(hub)
        self._blocks, self._tasks = layout.find_blocks(offers), layout.find_tasks(job, offers)
        self._shared = [block for block in self._blocks if len(block.holders) > 1]
        self._pairs = layout.find_pairs(job, offers, self._blocks, [name for name in offers if offers[name].labels])
        self._matched = {name for pair in self._pairs for name in pair}
        layout.check_sharing(job, self._shared)

    def run(self) -> Plan:
        seals = self._job.secure_aggregation or any(layout.TEXT in block.columns.values() for block in self._shared)
        keys = {name: offer.key for name, offer in self._offers.items() if seals}
        for name in self._offers:
            blocks = [asdict(block) for block in self._blocks if name in block.holders]
            told = {"blocks": blocks, "tasks": list(map(asdict, self._tasks)), "matched": name in self._matched}
            self._briefing.tell(name, Message("layout", told | {"keys": keys}))
        labelled = self._census()
        began = time.monotonic()
        self._matches = matching.match(self._hub, self._offers, self._pairs)
        shown: dict[str, Any] = {"matches": matching.match_counts(self._offers, self._pairs, self._matches)}
        shown["matching_seconds"] = time.monotonic() - began
        self._find_routes(labelled)
        self._method = layout.choose_method(self._job, self._offers, self._blocks, bool(self._linked))
        shown["layout"] = describe(
            self._offers, self._blocks, self._tasks, self._training, shown["matches"], self._method
        )
        shown["owners"] = list(dict.fromkeys(route.owner for own in self._training for route in own))
        self._hub.say(shown["layout"])
        self._send_plans(shown["layout"])
        pieces, origins = self._briefing.agree(self._piece_shares, self._consensus)
        return self._plan(pieces, self._briefing.end(pieces, origins | self._energies(pieces)), shown)

    def _census(self) -> list[dict[str, Array]]:
        """For each task and owner, which rows train and which are held out. Also scales the labels that are numbers."""
        room = len(self._tasks) * max(offer.rows for offer in self._offers.values())
        replies = self._hub.gather_all(dict.fromkeys(self._offers, Message("census")), room)
        self._sealed: dict[str, dict[str, str]] = {name: {} for name in self._offers}
        labelled: list[dict[str, Array]] = [{} for _ in self._tasks]
        moments = np.zeros((len(self._tasks), 2))
        for name, reply in replies.items():
            with blaming(name):
                for block, sealed in reply.get("sealed", dict).items():
                    for holder, key in sealed.items():
                        self._sealed[holder][block] = str(key)
                for at, task in enumerate(self._tasks):
                    if task.name in self._offers[name].labels:
                        labelled[at][name] = self._flags(name, reply, at)
                        moments[at] += reply.get("moments", dict).get(task.name, 0)
        for at, task in enumerate(self._tasks):
            if not task.classes and self._job.label_range:
                low, high = self._job.label_range
                self._tasks[at] = replace(task, centre=(low + high) / 2, scale=(high - low) / 2)
            elif not task.classes:
                mean, square = moments[at] / max(sum(flags[0].sum() for flags in labelled[at].values()), 1)
                self._tasks[at] = replace(task, centre=mean, scale=max(square - mean**2, 0) ** 0.5 or 1.0)
        return labelled

    def _flags(self, name: str, reply: Message, task: int) -> Array:
        if name in self._matched:
            return reply.bits(str(task), 2, self._offers[name].rows)
        training, held_out = reply.get("counts", dict)[self._tasks[task].name]  # which rows they are is not needed
        places = np.arange(self._offers[name].rows)
        return np.array([places < training, (places >= training) & (places < training + held_out)])

    def _find_routes(self, labelled: list[dict[str, Array]]) -> None:
        self._routes: dict[str, Route] = {}
        self._training: list[list[Route]] = [[] for _ in self._tasks]
        self._widths = {}
        for at, owners in enumerate(labelled):
            for owner, flags in claim_once(owners, self._matches).items():
                complete = self._job.complete_rows and owner in self._matched
                for part, wanted in zip((TRAIN, HELD_OUT), flags, strict=True):
                    route = self._routes[route_name(part, at, owner)] = find_route(
                        owner, wanted, self._blocks, self._matches, complete
                    )
                    self._widths[route_name(part, at, owner)] = self._tasks[at].width
                    if part == TRAIN and route.rows.any():
                        self._training[at].append(route)
        routes = [route for own in self._training for route in own]
        spread = {name for route in routes if route.helpers for name in (route.owner, *route.helpers)}
        self._linked = [name for name in self._offers if name in spread]
        self._check_everyone_counts(spread | {route.owner for route in routes})

    def _check_everyone_counts(self, working: set[str]) -> None:
        for name in self._offers:
            shares = any(name in block.holders for block in self._shared)
            if len(self._offers) > 1 and name not in self._linked and not (shares and name in working):
                if partners := [other for pair in self._pairs if name in pair for other in pair if other != name]:
                    raise UserError(
                        f"No row of {name} that could train matches one of {some(partners)}. Check that their id "
                        "columns hold the same ids, written alike, and that --holdout leaves some."
                    )
                raise UserError(
                    f"{name} has no labelled rows to train on, and no columns that others lack. Leave it out."
                )
        for task, routes in zip(self._tasks, self._training, strict=True):
            if not routes:
                raise UserError(f"No row is left to train {task.name!r} on. Lower --holdout.")

    def _rows_served(self, block: layout.Block, task: int) -> dict[str, int]:
        at = self._blocks.index(block)
        return {
            holder: sum(int((route.sources[at] == place).sum()) for route in self._training[task])
            for place, holder in enumerate(block.holders)
        }

    def _is_exact(self, block: layout.Block) -> bool:
        return self._offers[block.holders[0]].model == "linear" and not self._job.epsilon

    def _shares(self) -> dict[str, dict[str, float]]:
        rows: dict[str, dict[str, int]] = {}
        for block in self._shared:
            for at in range(len(self._tasks)):
                own = rows.setdefault(
                    piece_name(block.name, at, self._is_exact(block)), dict.fromkeys(block.holders, 0)
                )
                own |= {holder: own[holder] + more for holder, more in self._rows_served(block, at).items()}
        for own in rows.values():
            if self._job.secure_aggregation and len(training := [name for name in own if own[name]]) < 3:
                raise UserError(
                    f"Only {some(training)} would train a shared sub-model; secure aggregation needs three."
                )
        return {
            piece: {name: one / max(sum(own.values()), 1) for name, one in own.items()} for piece, own in rows.items()
        }

    def _pool_recipes(self) -> tuple[dict[str, dict[str, list[str]]], Arrays]:
        """The union of each shared column's tokens, and the totals of its sums."""
        holders = dict.fromkeys(name for block in self._shared for name in block.holders)
        requests = {name: Message("survey", {"sealed": self._sealed[name]}) for name in holders}
        tokens: dict[str, dict[str, list[str]]] = {block.name: {} for block in self._shared}
        for name, reply in self._hub.gather_all(requests, 64 * SMALL).items():
            with blaming(name):
                for block in (block for block in self._shared if name in block.holders):
                    for column, own in reply.get(block.name, dict).items():
                        if len(own) > layout.MAX_CATEGORIES or column not in block.columns:
                            raise Malformed("it has too many categories")
                        tokens[block.name][column] = sorted({*tokens[block.name].get(column, ()), *map(str, own)})
        each = privacy.HISTOGRAM_BINS if self._job.epsilon else 4
        sizes = {block.name: each * list(block.columns.values()).count(layout.NUMBERS) for block in self._shared}
        numeric = {block.name: block.holders for block in self._shared if sizes[block.name]}
        return tokens, add_up(self._hub, "statistics", numeric, sizes, self._job.secure_aggregation)

    def _send_plans(self, shown: str) -> None:
        job, (tokens, sums), self._piece_shares = self._job, self._pool_recipes(), self._shares()
        totals = [sum(int(route.rows.sum()) for route in routes) for routes in self._training]
        l1, l2 = zip(*map(job.strengths, totals, (task.scale for task in self._tasks), self._noises()), strict=True)
        course = {"totals": totals, "l1": l1, "l2": l2, "algorithm": self._method.algorithm, "proximal": job.proximal}
        exact = {piece_name(block.name, at, True) for block in self._shared for at in range(len(totals))}
        self._exact_pieces = [piece for piece in self._piece_shares if piece in exact]
        self._consensus = self._exact_pieces if by_consensus(self._method.algorithm) else []
        common = {
            "tasks": list(map(asdict, self._tasks)),
            "rounds": self._method.rounds,
            "terms": [max(route.most_terms for route in routes) for routes in self._training],
            "consensus": self._consensus,
            "layout": shown,
        }
        for name in self._offers:
            own = [block.name for block in self._shared if name in block.holders]
            shares = {piece: held[name] for piece, held in self._piece_shares.items() if name in held}
            told = {"course": course | {"lr": job.lr, "seed": job.seed, "shares": shares}, "sealed": self._sealed[name]}
            arrays = prefixed("sums/", {block: sums[block] for block in own if block in sums})
            arrays |= matching.bitmaps(name, self._routes) if name in self._matched else {}
            self._briefing.tell(
                name, Message("plan", common | told | {"tokens": {block: tokens[block] for block in own}}, arrays)
            )

    def _noises(self) -> list[float]:
        """For each task, how many times noisier than true labels the protected ones are."""
        found = []
        for task, routes in zip(self._tasks, self._training, strict=True):
            offers = [self._offers[route.owner] for route in routes]
            factors = [
                1.0
                if isinstance(one.label_epsilon, str | None)
                else privacy.label_noise(task, one.label_epsilon / len(one.labels))
                for one in offers
            ]
            found.append(float(np.average(factors, weights=[route.rows.sum() for route in routes])))
        return found

    def _energies(self, pieces: dict[str, Piece]) -> Arrays:
        widths = {piece: self._tasks[int(piece.partition("/")[2])].width for piece in self._exact_pieces}
        inputs = {piece: pieces[piece].size // width for piece, width in widths.items()}
        holders = {piece: list(pieces[piece].shares) for piece in inputs}
        return add_up(self._hub, "energies", holders, inputs, self._job.secure_aggregation)

    def _plan(self, pieces: dict[str, Piece], briefings: dict[str, list[Message]], shown: dict[str, Any]) -> Plan:
        spread = {name: route for name, route in self._routes.items() if route.helpers}
        channels = {
            name: Channel(
                name.partition("/")[0], route.owner, [int(route.helped.sum()), self._widths[name]], list(route.helpers)
            )
            for name, route in spread.items()
        }
        slots = {
            f"{name}/{helper}": one.slots for name, route in spread.items() for helper, one in route.helpers.items()
        }
        served = {}
        for at, routes in enumerate(self._training):
            total = sum(int(route.rows.sum()) for route in routes)
            for block in self._blocks:
                if sum((rows := self._rows_served(block, at)).values()) == total:
                    served[f"{block.name}/{at}"] = {holder: own / total for holder, own in rows.items() if own}
        fingerprints = {name: offer.fingerprint for name, offer in self._offers.items()}
        judges = [name for name in self._linked if name in shown["owners"]]
        return Plan(
            self._blocks,
            self._tasks,
            self._method,
            pieces,
            briefings,
            fingerprints,
            shown,
            channels,
            slots,
            self._linked,
            judges,
            served,
        )
