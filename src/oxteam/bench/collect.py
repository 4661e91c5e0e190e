"""Measuring each worker of a team, in executors and under training's settings, and then the team together."""

import platform
from contextlib import closing
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from oxteam.bench.config import BenchConfig, name_of, title_of
from oxteam.bench.cost import EpochPricing
from oxteam.bench.results import RESULTS_VERSION
from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.executors.pool import Arrived, Executor, ExecutorPool, Lost, error_of
from oxteam.team.executors.runtime import ExecutorContext, Failed, Notice
from oxteam.team.local import LocalCluster
from oxteam.team.team import Team, handle_of
from oxteam.train import TRAINER_IMPORTS


def serve(context: ExecutorContext) -> None:
    from oxteam.bench import device

    config, worker, threads, every_device = context.inbox.get()

    def announce(text: str) -> None:
        context.send(Notice(f"Measuring {worker.name}, {text}"))

    note = context.send  # a plain string says what was left out
    device.use_threads(threads, config)
    for found in device.find(worker.device, worker.slot, every_device, config, note):
        context.send(device.measure(found, config, announce, note))
    context.send(None)  # it has finished
    context.inbox.get()


def gather(team: Team, config: BenchConfig, pricing: EpochPricing) -> dict[str, Any]:
    machines = {worker.name: _machine_of(team, worker) for worker in handle_of(team).cluster.workers()}
    for given in (pricing.prices, pricing.watts):
        given.check(set(machines.values()))
    together = []
    with handle_of(team).cluster.leasing(say):
        devices, notes = _measure_workers(team, config)
        if not any(device["workloads"] for device in devices):
            raise UserError(" ".join(["Nothing could be measured.", *notes]))
        able = len({device["worker"] for device in devices}) > 1 and "torch" in config.frameworks
        for subject in (subject for subject in config.subjects if able and subject != "plain"):
            from oxteam.bench.team_scaling import measure

            say(f"Measuring the team together: {(title := title_of(name_of(subject)))}")
            try:
                together.append(measure(team, subject, config.size))
            except UserError as error:
                notes.append(f"The team could not train the {title} together: {error}")
    for device in devices:
        for workload in device["workloads"]:
            workload["epoch"] = pricing.of_epoch(workload, [device["machine"]], workload["power"])
    for workload in together:
        workload["epoch"] = pricing.of_team(workload, devices, machines)
    return {
        "version": RESULTS_VERSION,
        "name": team.status()["team"] or devices[0]["machine"],
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "software": {name: version(name) for name in ("oxteam", *config.frameworks)},
        "size": asdict(config.size),
        "epoch": dict(pricing.epoch),
        "own_models": {own.name: {"samples": own.samples, "parameters": own.parameters} for own in config.own_models},
        "devices": devices,
        "together": together,
        "notes": notes,
    }


def _machine_of(team: Team, worker: WorkerInfo) -> str:
    return (platform.node() or "this machine") if handle_of(team).local else worker.machine


def _measure_workers(team: Team, config: BenchConfig) -> tuple[list[dict[str, Any]], list[str]]:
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
                executor.send((config, worker, worker.threads_among(sharing), every))
            case dict():
                measured[worker.name].append({"worker": worker.name, "machine": _machine_of(team, worker)} | message)
            case str(text):
                notes.append(f"{worker.name}: {text}")
            case Lost(reason):
                notes.append(f"{worker.name}: it {reason}. It may have run out of memory; try a smaller --size.")
            case Failed():
                notes.append(f"{worker.name}: {error_of(executor, message)}")
                pool.stop(executor)
            case None:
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
