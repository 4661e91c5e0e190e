"""All that is measured on one device."""

import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

from oxteam.bench import disturbance, energy, workloads
from oxteam.bench.backend import Backend
from oxteam.bench.config import BenchConfig, OwnModel, Size, Subject, name_of, title_of
from oxteam.bench.operators import KINDS
from oxteam.bench.roofline import Roofline
from oxteam.bench.timing import percentiles, timed
from oxteam.bench.torch_backend import TorchBackend
from oxteam.errors import is_out_of_memory, missing_extra, size_in_words
from oxteam.team.system import resources
from oxteam.team.system.gpus import try_gpus
from oxteam.train.worker import devices

_ROUNDS = 5  # of timed steps and a profiled one, in turn, so that a change in the machine's speed moves both
_EMULATED = 0.5  # half precision below this share of the float32 peak has no hardware behind it
_EMULATED_SIZE = Size(100, 500, 4, 32)  # a full step could then take minutes


@dataclass(frozen=True)
class BenchDevice:
    name: str
    hardware: str
    backends: list[Backend]
    meter: energy.Meter
    memory: int


def find(
    requested: str | None, slot: int, every: bool, config: BenchConfig, note: Callable[[str], None]
) -> Iterator[BenchDevice]:
    """The device that a worker would train on, or `every` one of this machine. JAX adds a TPU to a CPU."""
    chosen = [
        devices.choose(name, slot, False) for name in (["cpu", *try_gpus().usable_gpus] if every else [requested])
    ]
    if (with_jax := "jax" in config.frameworks) and not find_spec("jax"):
        with_jax = False
        note(f"JAX was not measured: it {missing_extra('jax')}")
    if with_jax:
        from oxteam.bench import jax_backend

    for device in chosen:
        backends: list[Backend] = [TorchBackend(device)] if "torch" in config.frameworks else []
        if with_jax:
            if not (twins := jax_backend.devices(device.type)[device.index or 0 :][:1]):
                note(f"JAX was not measured on {device}, which it does not see.")
            backends += map(jax_backend.JaxBackend, twins)
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            torch.cuda.set_device(device)
            hardware, meter = card.name, energy.of_nvidia_card(str(card.uuid))
        else:
            hardware, meter = _processor(), energy.of_processors() if device.type == "cpu" else energy.no_meter()
        if backends:
            yield BenchDevice(str(device), hardware, backends, meter, devices.free_memory(device))
        for tpu in jax_backend.devices("tpu")[:1] if with_jax and device.type == "cpu" else []:
            memory = tpu.memory_stats()["bytes_limit"]
            yield BenchDevice("tpu:0", tpu.device_kind, [jax_backend.JaxBackend(tpu)], energy.no_meter(), memory)


def use_threads(threads: int, config: BenchConfig) -> None:
    torch.set_num_threads(threads)
    if sys.platform == "linux" and "jax" in config.frameworks and threads < resources.cores():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # XLA takes every core that it may


def measure(
    device: BenchDevice, config: BenchConfig, say: Callable[[str], None], note: Callable[[str], None]
) -> dict[str, Any]:
    threads = torch.get_num_threads() if device.name == "cpu" else None
    steadily = partial(disturbance.undisturbed, threads=threads or 1, say=say)
    measure_roofline = partial(Roofline.measure, device.backends, config.seconds / 4, device.memory)
    say(f"{device.name}: peak and bandwidth")
    (roofline, doubt), measured = steadily(measure_roofline), []
    for backend in device.backends:
        for subject in filter(backend.runs, config.subjects):
            title = f"{device.name}: {title_of(name_of(subject))} ({backend.framework})"
            need = workloads.memory_needed(subject if backend.framework == "torch" else "plain", config.size)
            if need > device.memory:
                note(f"{title} was left out. It needs about {size_in_words(need)}, of {size_in_words(device.memory)}.")
                continue
            say(title)
            try:
                time_steps = partial(_time_steps, backend, subject, config, device.meter)
                figures, own_doubt = steadily(time_steps, check=disturbance.uneven)
                half = _time_half_precision(backend, subject, config, roofline, title, note)
                measured.append(figures | {"half": half, "doubt": own_doubt})
            except Exception as error:
                if is_out_of_memory(error) or "RESOURCE_EXHAUSTED" in str(error):
                    note(f"{title} ran out of memory.")
                elif isinstance(subject, OwnModel):
                    note(f"{title} failed: {error!r}")
                else:
                    raise

    def beaten(found: Roofline) -> str | None:
        return disturbance.impossible(max((found.utilisation(workload) for workload in measured), default=0))

    if doubt or beaten(roofline) or roofline.has_risen(device.backends, config.seconds / 4):
        again, doubt = steadily(measure_roofline, check=beaten)
        roofline = roofline.best_with(again)
    for workload in measured:
        workload["doubt"] = workload["doubt"] or disturbance.impossible(roofline.utilisation(workload))
    return {
        "device": device.name,
        "hardware": device.hardware,
        "threads": threads,
        **asdict(roofline),
        "doubt": doubt,
        "workloads": [workload | roofline.place(workload) for workload in measured],
    }


def _time_steps(backend: Backend, name: Subject, config: BenchConfig, meter: energy.Meter) -> dict[str, Any]:
    step, times = backend.step(name, config.size, half=False), []
    timed(step.run, 0, 2)  # the first steps compile kernels and fault memory in
    for _ in range(_ROUNDS):
        with meter.running():
            times += timed(step.run, config.seconds / _ROUNDS)
        if step.profile:
            step.profile.time_a_step()
    seconds = median(times)
    operators, peak_memory = step.profile.finish() if step.profile else ([], step.peak_memory)
    flops, watts = step.flops or sum(operator["flops"] for operator in operators), meter.take_watts()
    kinds = {kind: sum(op["seconds"] for op in operators if op["kind"] == kind) for kind in KINDS if operators}
    return {
        "name": name_of(name),
        "framework": backend.framework,
        "step_seconds": percentiles(times),
        "samples_per_second": workloads.samples(name, config.size) / seconds,
        "peak_memory": peak_memory,
        "flops": flops,
        "kinds": kinds,
        "operators": operators,
        "power": watts and {"watts": watts, "source": meter.source},
    }


def _time_half_precision(
    backend: Backend, name: Subject, config: BenchConfig, roofline: Roofline, title: str, note: Callable[[str], None]
) -> dict[str, Any] | None:
    """Steps in half precision and in float32, in turn."""
    size, emulated = config.size, roofline.half_peak_flops[backend.framework] < _EMULATED * roofline.peak_flops
    if emulated and isinstance(name, OwnModel):
        note(f"{title} was not timed in {backend.half}, which this device only emulates.")
        return None
    if emulated:
        size = Size(*map(min, astuple(size), astuple(_EMULATED_SIZE)))
    steps = [backend.step(name, size, half).run for half in (False, True)]
    try:
        rounds = [[median(timed(step, config.seconds / 20)) for step in steps] for _ in range(3 if emulated else 4)]
    except RuntimeError as error:
        if not isinstance(name, OwnModel):
            raise
        note(f"{title} does not run in {backend.half}: {error}")
        return None
    full, half = map(median, zip(*rounds[1:], strict=True))
    timings = {"seconds": half, "float32_seconds": full, "speedup": full / half}
    return {"type": backend.half, "size": asdict(size), **timings}


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
