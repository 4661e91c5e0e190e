"""After the last round: the final model for everyone, and each label owner's verdict on it."""

from typing import Any

import numpy as np

from oxteam.federate.coordinator.plan import Plan
from oxteam.federate.net import printable
from oxteam.federate.net.server import Hub, Lost, blaming
from oxteam.federate.net.wire import Arrays, Message


def conclude(hub: Hub, plan: Plan, shared: Arrays) -> dict[str, Any]:
    """With the parties that are here. Raises Lost if one of them leaves."""
    requests = {
        name: Message("settle", {}, {piece: shared[piece] for piece, one in plan.pieces.items() if name in one.shares})
        for name in plan.briefings
        if name in hub.links
    }
    links = dict(hub.links)
    settled = hub.gather_all(requests, 4 * sum(one.shape[0] * one.shape[1] for one in plan.channels.values()))
    sums: dict[str, Arrays] = {name: {} for name in settled}
    for route, channel in plan.channels.items():
        if not {channel.owner, *channel.helpers} <= settled.keys():
            raise Lost
        total = sums[channel.owner][route] = np.zeros(channel.shape, np.float32)
        for helper in channel.helpers:
            slots = plan.slots[f"{route}/{helper}"]
            with blaming(helper):
                total[slots] += settled[helper].array(route, np.float32, (len(slots), channel.shape[1]))
    if any(hub.links.get(name) is not links[name] for name in settled):
        raise Lost
    assessed = hub.gather_all({name: Message("assess", {}, own) for name, own in sums.items()})
    figures, objective = [], 0.0
    for name, reply in assessed.items():
        with blaming(name):
            figures += [_entry(name, entry) for entry in reply.get("figures", list)]
            objective += float(reply.fields.get("loss", 0)) + float(settled[name].fields.get("penalty", 0))
    whole = len(assessed) == len(plan.briefings) and all("loss" in reply.fields for reply in assessed.values())
    return {
        "objective": objective if whole and plan.method.convex else None,
        "figures": figures,
        "absent": [name for name in plan.briefings if name not in assessed],
        "stand_ins": _stand_ins(plan, settled) if plan.linked else {},
    }


def _entry(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    sides = {side: {printable(key): float(one) for key, one in entry[side].items()} for side in ("alone", "joint")}
    about = {"party": name, "task": printable(entry["task"]), "rows": int(entry["rows"])}
    return about | sides | {"estimated": bool(entry.get("estimated"))}


def _stand_ins(plan: Plan, settled: dict[str, Message]) -> dict[str, list[float]]:
    """A block that no training row lacked has not learnt what its absence means. Its mean output stands in for it."""
    found = {}
    for key, shares in plan.served.items():
        total = np.zeros(plan.tasks[int(key.partition("/")[2])].width)
        for name in shares.keys() & plan.linked:
            with blaming(name):
                total += shares[name] * np.array(settled[name].get("means", dict)[key], float)
        found[key] = total.tolist()
    return found
