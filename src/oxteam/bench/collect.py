"""Measuring each worker of a team. That runs in executors, under the settings that training gets."""

import platform
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from oxteam.bench.config import BenchConfig
from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.executors.pool import Arrived, Executor, ExecutorPool, Lost, error_of
from oxteam.team.executors.runtime import ExecutorContext, Failed, Notice
from oxteam.team.local import LocalCluster
from oxteam.team.team import Team, handle_of
from oxteam.train import TRAINER_IMPORTS


@dataclass(frozen=True)
class _MeasureTask:
    config: BenchConfig
    worker: WorkerInfo
    threads: int
    every_device: bool


@dataclass(frozen=True)
class _Skipped:
    text: str


class _Finished:
    pass


def serve(context: ExecutorContext) -> None:
    from oxteam.bench import device

    task: _MeasureTask = context.inbox.get()
    config, worker = task.config, task.worker

    def announce(text: str) -> None:
        context.send(Notice(f"Measuring {worker.name}, {text}"))

    def note(text: str) -> None:
        context.send(_Skipped(text))

    device.use_threads(task.threads, config)
    for found in device.find(worker.device, worker.slot, task.every_device, config, note):
        context.send(device.measure(found, config, announce, note))
    context.send(_Finished())
    context.inbox.get()


def machine_of(team: Team, worker: WorkerInfo) -> str:
    return (platform.node() or "this machine") if handle_of(team).local else worker.machine


def measure_workers(team: Team, config: BenchConfig) -> tuple[list[dict[str, Any]], list[str]]:
    """Each device's figures, and notes of what was not measured. A machine's workers take turns."""
    cluster = handle_of(team).cluster
    if not (granted := cluster.granted()):
        raise UserError("The team has no workers. Run `oxteam join` on a machine, or pass --local.")
    every = isinstance(cluster, LocalCluster) and not cluster.fixed_size and cluster.device is None
    waiting, measured = list(granted), {worker.name: list[dict[str, Any]]() for worker in granted}
    notes = [f"{worker.name}: it was busy." for worker in cluster.workers() if worker.name not in measured]

    def on_message(executor: Executor, message: Any) -> None:
        worker = executor.worker
        match message:
            case Arrived():
                sharing = sum(other.machine == worker.machine for other in granted)
                executor.send(_MeasureTask(config, worker, worker.threads_among(sharing), every))
            case dict():
                measured[worker.name].append({"worker": worker.name, "machine": machine_of(team, worker)} | message)
            case _Skipped(text):
                notes.append(f"{worker.name}: {text}")
            case Lost(reason):
                notes.append(f"{worker.name}: it {reason}. It may have run out of memory; try a smaller --size.")
            case Failed():
                notes.append(f"{worker.name}: {error_of(executor, message)}")
                pool.stop(executor)
            case _Finished():
                pool.stop(executor)

    with closing(ExecutorPool(cluster, f"{__name__}:serve", TRAINER_IMPORTS, say)) as pool:
        while waiting or pool.executors:
            for worker in list(waiting):
                if all(executor.worker.machine != worker.machine for executor in pool.executors.values()):
                    waiting.remove(worker)
                    pool.start([worker])
            if event := pool.receive():
                on_message(*event)
    return [device for of_worker in measured.values() for device in of_worker], notes
