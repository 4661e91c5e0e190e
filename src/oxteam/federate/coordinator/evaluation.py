"""After the last round: send everyone the final model, and collect each label owner's figures."""

from typing import Any

import numpy as np

from oxteam.federate.coordinator.inference import exact_fits
from oxteam.federate.coordinator.plan import FederationPlan
from oxteam.federate.figures import TOO_FEW
from oxteam.federate.job import FederationJob
from oxteam.federate.net import printable
from oxteam.federate.net.server import FederationServer, PartyLeft, validating
from oxteam.federate.net.wire import Arrays, Message, prefixed


def evaluate_final_model(
    server: FederationServer, job: FederationJob, plan: FederationPlan, shared: Arrays
) -> dict[str, Any]:
    """With the parties that are here. Raises PartyLeft if one of them leaves."""
    fits, no_errors = exact_fits(server, job, plan, shared) if plan.tasks else ({}, "")
    shared = shared | {param: fit[: plan.params[param].size].astype(np.float32) for param, fit in fits.items()}
    requests = {
        name: Message(
            "settle",
            {},
            {key: one for key, one in shared.items() if key not in plan.params or name in plan.params[key].shares},
        )
        for name in plan.setup_messages
        if name in server.connections
    }
    connections = dict(server.connections)
    outputs = server.gather_all(requests, 4 * sum(one.shape[0] * one.shape[1] for one in plan.exchanges.values()))
    sums: dict[str, Arrays] = {name: {} for name in outputs}
    for route, exchange in plan.exchanges.items():
        if not {exchange.owner, *exchange.passive_parties} <= outputs.keys():
            raise PartyLeft
        total = sums[exchange.owner][route] = np.zeros(exchange.shape, np.float32)
        for passive in exchange.passive_parties:
            slots = plan.slots[f"{route}/{passive}"]
            with validating(passive):
                total[slots] += outputs[passive].array(route, np.float32, (len(slots), exchange.shape[1]))
    if any(server.connections.get(name) is not connections[name] for name in outputs):
        raise PartyLeft
    fields = {"no_errors": no_errors, "intercepts": _intercepts(plan, outputs)}
    evaluated = server.gather_all(
        {name: Message("assess", fields, own | prefixed("fit/", fits)) for name, own in sums.items()}
    )
    figures, objective = [], 0.0
    for name, reply in evaluated.items():
        with validating(name):
            figures += [_entry(name, entry) for entry in reply.get("figures", list)]
            objective += float(reply.fields.get("loss", 0)) + float(outputs[name].fields.get("penalty", 0))
    whole = len(evaluated) == len(plan.setup_messages) and all("loss" in reply.fields for reply in evaluated.values())
    return {
        "objective": objective if whole and plan.method.convex else None,
        "figures": figures,
        "absent": [name for name in plan.setup_messages if name not in evaluated],
        "stand_ins": _mean_outputs(plan, outputs) if plan.linked else {},
    }


def _entry(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    sides = {side: {printable(key): float(one) for key, one in entry[side].items()} for side in ("alone", "joint")}
    about = {"party": name, "task": printable(entry["task"]), "rows": int(entry["rows"])}
    about |= (
        {"events": {printable(one): int(rows) for one, rows in entry["events"].items()}} if "events" in entry else {}
    )
    return about | sides | {"estimated": bool(entry.get("estimated"))} | ({"note": TOO_FEW} if "note" in entry else {})


def _intercepts(plan: FederationPlan, outputs: dict[str, Message]) -> dict[str, list[float]]:
    """By task, the sum of the blocks' intercepts: if all are linear, and every training row has them all."""
    parts: Arrays = {}
    for name, reply in outputs.items():
        with validating(name):
            for key, own in reply.fields.get("intercepts", {}).items():
                parts[key] = np.array(own, float).reshape(plan.tasks[int(key.partition("/")[2])].width)
    by_task = {str(at): [f"{block.name}/{at}" for block in plan.blocks] for at in range(len(plan.tasks))}
    whole = {at: keys for at, keys in by_task.items() if all(key in parts and key in plan.served for key in keys)}
    return {at: np.sum([parts[key] for key in keys], axis=0).tolist() for at, keys in whole.items()}


def _mean_outputs(plan: FederationPlan, outputs: dict[str, Message]) -> dict[str, list[float]]:
    """The mean output of each block that every training row had.

    The model has not learnt to do without such a block, so scoring uses this mean for a row that lacks it.
    """
    found = {}
    for key, shares in plan.served.items():
        total = np.zeros(plan.tasks[int(key.partition("/")[2])].width)
        for name in shares.keys() & plan.linked:
            with validating(name):
                total += shares[name] * np.array(outputs[name].get("means", dict)[key], float)
        found[key] = total.tolist()
    return found
