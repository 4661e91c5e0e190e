"""From what the parties hold to a plan: the layout, the matches, the pooled statistics and the shared parameters."""

import time
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from oxteam.errors import UserError, some
from oxteam.federate import layout, privacy, sites
from oxteam.federate.coordinator import matching
from oxteam.federate.coordinator.aggregation import add_up
from oxteam.federate.coordinator.layout_text import describe
from oxteam.federate.coordinator.plan import Exchange, FederationPlan, SharedParam
from oxteam.federate.coordinator.plausibility import check_matches
from oxteam.federate.coordinator.setup_messages import SetupMessages
from oxteam.federate.job import FederationJob
from oxteam.federate.layout import PartyInfo, by_consensus, param_name
from oxteam.federate.learn.binning import GRID, MOST_INPUTS, Binning
from oxteam.federate.net.server import FederationServer, validating
from oxteam.federate.net.wire import SMALL, Array, Arrays, Malformed, Message, prefixed
from oxteam.federate.routes import HELD_OUT, TRAIN, Route, claim_once, find_route, route_name


class TableSetup:
    """It needs every party throughout, and raises PartyLeft if one leaves."""

    def __init__(self, server: FederationServer, job: FederationJob, infos: dict[str, PartyInfo]) -> None:
        infos = layout.without_lone_guesses(infos)
        self._server, self._job, self._infos, self._setup = server, job, infos, SetupMessages(server)
        self._blocks, self._tasks = layout.find_blocks(infos), layout.find_tasks(job, infos)
        self._shared = [block for block in self._blocks if block.is_shared]
        self._pairs = layout.find_pairs(job, infos, self._blocks, [name for name in infos if infos[name].labels])
        self._matched = {name for pair in self._pairs for name in pair}
        self._warnings = layout.unused_guesses(infos, self._matched)
        layout.check_sharing(job, self._shared)

    def run(self) -> FederationPlan:
        seals = self._job.secure_aggregation or any(block.has_shared_text for block in self._blocks)
        keys = {name: info.key for name, info in self._infos.items() if seals}
        for name in self._infos:
            blocks = [asdict(block) for block in self._blocks if name in block.holders]
            fields = {"blocks": blocks, "tasks": list(map(asdict, self._tasks)), "matched": name in self._matched}
            self._setup.send(
                name, Message("layout", fields | {"keys": keys, "by_position": not self._infos[name].has_ids})
            )
        labelled = self._count_labels()
        began = time.monotonic()
        self._matches = matching.match(self._server, self._infos, self._pairs)
        summary: dict[str, Any] = {"matches": matching.match_counts(self._infos, self._pairs, self._matches)}
        summary["matching_seconds"] = time.monotonic() - began
        if self._job.version > 1:
            self._warnings += check_matches(self._server, self._job, self._infos, self._pairs, self._matches)
        self._find_routes(labelled)
        self._method = layout.choose_method(self._job, self._infos, self._blocks, bool(self._linked))
        summary["layout"] = describe(
            self._infos, self._blocks, self._tasks, self._training, summary["matches"], self._method
        )
        summary["owners"] = list(dict.fromkeys(route.owner for own in self._training for route in own))
        self._server.say(summary["layout"])
        self._send_plans(summary["layout"])
        params, initial_values = self._setup.agree(self._param_shares, self._consensus)
        bins = self._agree_on_bins() if self._method.algorithm == layout.BOOSTING else {}
        messages = self._setup.end(params, initial_values | self._sums_of_squares(params), bins)
        return self._plan(params, messages, summary | {"warnings": self._warnings})

    def _count_labels(self) -> list[dict[str, Array]]:
        """For each task and owner, which rows train and which are held out. Also scales the labels that are numbers."""
        max_bytes = len(self._tasks) * max(info.rows for info in self._infos.values())
        replies = self._server.gather_all(dict.fromkeys(self._infos, Message("census")), max_bytes)
        self._sealed: dict[str, dict[str, str]] = {name: {} for name in self._infos}
        labelled: list[dict[str, Array]] = [{} for _ in self._tasks]
        moments = np.zeros((len(self._tasks), 2))
        for name, reply in replies.items():
            with validating(name):
                for block, sealed in reply.get("sealed", dict).items():
                    for holder, key in sealed.items():
                        self._sealed[holder][block] = str(key)
                for at, task in enumerate(self._tasks):
                    if task.name in self._infos[name].labels:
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
            return reply.bits(str(task), 2, self._infos[name].rows)
        training, held_out = reply.get("counts", dict)[self._tasks[task].name]  # only counts are needed
        places = np.arange(self._infos[name].rows)
        return np.array([places < training, (places >= training) & (places < training + held_out)])

    def _find_routes(self, labelled: list[dict[str, Array]]) -> None:
        self._routes: dict[str, Route] = {}
        self._training: list[list[Route]] = [[] for _ in self._tasks]
        for at, owners in enumerate(labelled):
            for owner, flags in claim_once(owners, self._matches).items():
                complete = self._job.complete_rows and owner in self._matched
                for part, wanted in zip((TRAIN, HELD_OUT), flags, strict=True):
                    route = find_route(owner, wanted, self._blocks, self._matches, complete)
                    self._routes[route_name(part, at, owner)] = route
                    if part == TRAIN and route.rows.any():
                        self._training[at].append(route)
        routes = [route for own in self._training for route in own]
        linked = {name for route in routes if route.passive_parties for name in (route.owner, *route.passive_parties)}
        self._linked = [name for name in self._infos if name in linked]
        self._check_every_party_contributes(linked | {route.owner for route in routes})

    def _check_every_party_contributes(self, working: set[str]) -> None:
        for name in self._infos:
            shares = any(name in block.holders for block in self._shared)
            if len(self._infos) > 1 and name not in self._linked and not (shares and name in working):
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

    def _rows_served(self, block: layout.ColumnBlock, task: int) -> dict[str, int]:
        at = self._blocks.index(block)
        return {
            holder: sum(int((route.sources[at] == place).sum()) for route in self._training[task])
            for place, holder in enumerate(block.holders)
        }

    def _is_exact(self, block: layout.ColumnBlock) -> bool:
        return self._infos[block.holders[0]].model == "linear" and not self._job.epsilon

    def _shares(self) -> dict[str, dict[str, float]]:
        rows: dict[str, dict[str, int]] = {}
        for block in self._shared if self._method.algorithm != layout.BOOSTING else ():
            for at in range(len(self._tasks)):
                own = rows.setdefault(
                    param_name(block.name, at, self._is_exact(block)), dict.fromkeys(block.holders, 0)
                )
                own |= {holder: own[holder] + more for holder, more in self._rows_served(block, at).items()}
        for own in rows.values():
            if self._job.secure_aggregation and len(training := [name for name in own if own[name]]) < 3:
                raise UserError(
                    f"Only {some(training)} would train a shared sub-model; secure aggregation needs three."
                )
        return {
            param: {name: one / max(sum(own.values()), 1) for name, one in own.items()} for param, own in rows.items()
        }

    def _pool_column_stats(self) -> tuple[dict[str, dict[str, list[str]]], Arrays]:
        """The union of each shared column's tokens, and the totals of its sums."""
        holders = dict.fromkeys(name for block in self._shared for name in block.holders)
        requests = {name: Message("survey", {"sealed": self._sealed[name]}) for name in holders}
        tokens: dict[str, dict[str, list[str]]] = {block.name: {} for block in self._shared}
        by_site: dict[str, dict[str, set[str]]] = {}
        for name, reply in self._server.gather_all(requests, 64 * SMALL).items():
            with validating(name):
                for block in (block for block in self._shared if name in block.holders):
                    for column, own in reply.get(block.name, dict).items():
                        if len(own) > layout.MAX_CATEGORIES or column not in block.columns:
                            raise Malformed("it has too many categories")
                        tokens[block.name][column] = sorted({*tokens[block.name].get(column, ()), *map(str, own)})
                        if block.columns[column] == layout.TEXT:
                            by_site.setdefault(column, {})[name] = set(filter(None, own))
        self._warnings += [each for column, own in by_site.items() for each in sites.categories_disagree(column, own)]
        each = privacy.HISTOGRAM_BINS if self._job.epsilon else 4
        sizes = {block.name: each * list(block.columns.values()).count(layout.NUMBERS) for block in self._shared}
        numeric = {block.name: block.holders for block in self._shared if sizes[block.name]}
        return tokens, add_up(self._server, Message("statistics"), numeric, sizes, self._job.secure_aggregation)

    def _send_plans(self, summary: str) -> None:
        job, (tokens, sums), self._param_shares = self._job, self._pool_column_stats(), self._shares()
        totals = [sum(int(route.rows.sum()) for route in routes) for routes in self._training]
        noises = self._noises()
        # The likelihood of randomised classes is flatter by itself. In trials, the root then calibrated it best.
        factors = [
            noise**0.5 if task.classes and job.version > 1 else noise
            for task, noise in zip(self._tasks, noises, strict=True)
        ]
        l1, l2 = zip(*map(job.strengths, totals, (task.scale for task in self._tasks), factors), strict=True)
        config: dict[str, Any] = {
            "totals": totals,
            "l1": l1,
            "l2": l2,
            "algorithm": self._method.algorithm,
            "proximal": job.proximal,
        }
        config["randomised"] = [
            job.version > 1 and bool(task.classes) and noise > 1
            for task, noise in zip(self._tasks, noises, strict=True)
        ]
        for warning in self._warnings:
            self._server.warn(warning)
        exact = {param_name(block.name, at, True) for block in self._shared for at in range(len(totals))}
        self._exact_params = [param for param in self._param_shares if param in exact]
        self._consensus = self._exact_params if by_consensus(self._method.algorithm) else []
        common = {
            "tasks": list(map(asdict, self._tasks)),
            "rounds": self._method.rounds,
            "terms": [max(route.max_summands for route in routes) for routes in self._training],
            "consensus": self._consensus,
            "layout": summary,
            "warnings": self._warnings,
        }
        for name in self._infos:
            own = [block.name for block in self._shared if name in block.holders]
            shares = {param: held[name] for param, held in self._param_shares.items() if name in held}
            fields = {
                "course": config | {"lr": job.lr, "seed": job.seed, "shares": shares},
                "sealed": self._sealed[name],
                "tokens": {block: tokens[block] for block in own},
            }
            arrays = prefixed("sums/", {block: sums[block] for block in own if block in sums})
            arrays |= matching.bitmaps(name, self._routes) if name in self._matched else {}
            self._setup.send(name, Message("plan", common | fields, arrays))

    def _noises(self) -> list[float]:
        """For each task, how many times noisier than true labels the protected ones are."""
        found = []
        for task, routes in zip(self._tasks, self._training, strict=True):
            infos = [self._infos[route.owner] for route in routes]
            factors = [
                1.0
                if isinstance(one.label_epsilon, str | None)
                else privacy.label_noise(task, one.label_epsilon / len(one.labels))
                for one in infos
            ]
            found.append(float(np.average(factors, weights=[route.rows.sum() for route in routes])))
        return found

    def _sums_of_squares(self, params: dict[str, SharedParam]) -> Arrays:
        widths = {param: self._tasks[int(param.partition("/")[2])].width for param in self._exact_params}
        inputs = {param: params[param].size // width for param, width in widths.items()}
        holders = {param: list(params[param].shares) for param in inputs}
        return add_up(self._server, Message("energies"), holders, inputs, self._job.secure_aggregation)

    def _agree_on_bins(self) -> Arrays:
        (block,), first = self._shared, self._job.parties[0]
        reply = self._server.gather_all({first: Message("tree_inputs")})[first]
        with validating(first):
            categories = np.array(reply.get("categories", list), np.int32)
            if not (0 < len(categories) <= MOST_INPUTS and 0 <= categories.min() <= categories.max() < 2**16):
                raise Malformed("it has too many inputs or categories for trees")
        size = GRID * int((categories == 0).sum())
        counts = add_up(
            self._server,
            Message("energies"),
            {block.name: block.holders},
            {block.name: size},
            self._job.secure_aggregation,
        )
        return vars(Binning.of(categories, counts[block.name].reshape(-1, GRID)))

    def _plan(
        self, params: dict[str, SharedParam], setup_messages: dict[str, list[Message]], summary: dict[str, Any]
    ) -> FederationPlan:
        fingerprints = {name: info.fingerprint for name, info in self._infos.items()}
        plan = FederationPlan(self._blocks, self._tasks, self._method, params, setup_messages, fingerprints, summary)
        for name, route in self._routes.items():
            if route.passive_parties:
                part, task, _ = name.split("/")
                shape = [int(route.linked_rows.sum()), self._tasks[int(task)].width]
                plan.exchanges[name] = Exchange(part, route.owner, shape, list(route.passive_parties))
                plan.slots.update({f"{name}/{passive}": rows.slots for passive, rows in route.passive_parties.items()})
        for at, routes in enumerate(self._training):
            total = sum(int(route.rows.sum()) for route in routes)
            for block in self._blocks:
                if sum((rows := self._rows_served(block, at)).values()) == total:
                    plan.served[f"{block.name}/{at}"] = {holder: own / total for holder, own in rows.items() if own}
        label_owners = [name for name in self._linked if name in summary["owners"]]
        return replace(plan, linked=self._linked, label_owners=label_owners)
