"""The layout, in words."""

from collections.abc import Mapping
from typing import Any

from oxteam.errors import count, some
from oxteam.federate.layout import BOOSTING, ColumnBlock, Method, PartyInfo
from oxteam.federate.routes import Route
from oxteam.federate.tasks import LabelTask

_ALGORITHMS = {
    "sgd": "SGD",
    "prox": "proximal SGD",
    "admm": "ADMM",
    "fedavg": "FedAvg",
    BOOSTING: "boosting on summed histograms",
}


def describe(
    infos: Mapping[str, PartyInfo],
    blocks: list[ColumnBlock],
    tasks: list[LabelTask],
    training: list[list[Route]],
    matches: list[dict[str, Any]],
    method: Method,
) -> str:
    routes = [route for own in training for route in own]
    linked, owners = any(route.passive_parties for route in routes), {route.owner for route in routes}
    splits = {
        "features": linked,
        "samples": any(block.is_shared for block in blocks),
        "labels": len(owners) > 1 and (linked or len(tasks) > 1),
    }
    ways = " and ".join(way for way, found in splits.items() if found)
    lines = [f"Layout: split by {ways}." if ways else "Layout: one party."]
    for block in blocks:
        kind = f"{infos[block.holders[0]].model}{', shared' if block.is_shared else ''}"
        lines.append(f"  columns {block.describe()}: {some(block.holders, 8)} ({kind})")
    for task, own in zip(tasks, training, strict=True):
        held = some([f"{route.owner} ({count(int(route.rows.sum()), 'training row')})" for route in own], 8)
        lines.append(f"  label {task.name} ({some(task.classes) or 'a number'}): {held}")
    lines += describe_matches(infos, matches)
    return "\n".join([*lines, describe_method(method)])


def describe_method(method: Method) -> str:
    timing = f"asynchronous with staleness {method.staleness}" if method.staleness else "in synchronous rounds"
    return f"  fitted by {_ALGORITHMS[method.algorithm]}, {timing}"


def describe_matches(infos: Mapping[str, PartyInfo], matches: list[dict[str, Any]]) -> list[str]:
    return [
        f"  {count(found['rows'], 'row')} matched by {found['by']} between "
        + " and ".join(f"{name} ({infos[name].rows:,})" for name in found["parties"])
        for found in matches
    ]
