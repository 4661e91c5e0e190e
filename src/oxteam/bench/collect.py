"""Visiting each worker of a team. They are measured in helpers, under the settings that training gets."""

import platform
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from oxteam.bench.request import Request
from oxteam.errors import UserError
from oxteam.team.cluster.client import LocalCluster
from oxteam.team.cluster.scheduler import Entry
from oxteam.team.executors.pool import Arrived, Gang, Helper, Lost, error_of
from oxteam.team.executors.runtime import Attendant, Failed, Notice
from oxteam.team.team import Team
from oxteam.train import TRAINER_IMPORTS


@dataclass(frozen=True)
class _Order:
    request: Request
    worker: Entry
    threads: int
    every_device: bool


@dataclass(frozen=True)
class _Omission:
    text: str


class _Finished:
    pass


def serve(attendant: Attendant) -> None:
    from oxteam.bench import device

    order: _Order = attendant.inbox.get()
    request, worker = order.request, order.worker

    def say(text: str) -> None:
        attendant.send(Notice(f"Measuring {worker.name}, {text}"))

    def note(text: str) -> None:
        attendant.send(_Omission(text))

    device.use_threads(order.threads, request)
    for found in device.find(worker.device, worker.slot, order.every_device, request, note):
        attendant.send(device.measure(found, request, say, note))
    attendant.send(_Finished())
    attendant.inbox.get()


def machine_of(team: Team, worker: Entry) -> str:
    return (platform.node() or "this machine") if isinstance(team._cluster, LocalCluster) else worker.machine


def visit(team: Team, request: Request, say: Callable[[str], None]) -> tuple[list[dict[str, Any]], list[str]]:
    """Each device's figures, and notes of what was not measured. A machine's workers take turns."""
    cluster = team._cluster
    if not (roll := cluster.granted()):
        raise UserError("The team has no workers. Run `oxteam join` on a machine, or pass --local.")
    every = isinstance(cluster, LocalCluster) and not cluster.counted_out and cluster.device is None
    notes = [
        f"{worker.name}: it was busy." for worker in cluster.workers() if worker.name not in {w.name for w in roll}
    ]
    waiting, measured = list(roll), {worker.name: list[dict[str, Any]]() for worker in roll}

    def hear(helper: Helper, message: Any) -> None:
        worker = helper.worker
        match message:
            case Arrived():
                sharing = sum(other.machine == worker.machine for other in roll)
                helper.send(_Order(request, worker, worker.threads_among(sharing), every))
            case dict():
                measured[worker.name].append({"worker": worker.name, "machine": machine_of(team, worker)} | message)
            case _Omission(text):
                notes.append(f"{worker.name}: {text}")
            case Lost(reason):
                notes.append(f"{worker.name}: it {reason}. It may have run out of memory; try a smaller --size.")
            case Failed() | _Finished():
                notes.extend([f"{worker.name}: {error_of(helper, message)}"] if isinstance(message, Failed) else [])
                gang.dismiss(helper)

    with closing(Gang(cluster, f"{__name__}:serve", TRAINER_IMPORTS, say)) as gang:
        while waiting or gang.helpers:
            for worker in list(waiting):
                if all(helper.worker.machine != worker.machine for helper in gang.helpers.values()):
                    waiting.remove(worker)
                    gang.hire([worker])
            if event := gang.receive():
                hear(*event)
    return [device for of_worker in measured.values() for device in of_worker], notes
