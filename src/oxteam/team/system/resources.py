"""What this machine offers, within the limits of its container or batch job."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from dask.system import cpu_count

# Caps, which `join` and the queue set for what they start.
CORES_VARIABLE, MEMORY_VARIABLE = "OXTEAM_CORES", "OXTEAM_MEMORY"
THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", CORES_VARIABLE


def cores() -> int:
    """Physical cores that we may use: a core's second thread adds little to dense arithmetic."""
    allowed = min(int(cpu_count()), int(os.environ.get(CORES_VARIABLE, sys.maxsize)))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def memory() -> int:
    from distributed.system import memory_limit  # half a second, which a kernel without a team is spared

    return min(int(memory_limit()), int(os.environ.get(MEMORY_VARIABLE, sys.maxsize)))


def free_memory() -> int:
    return min(psutil.virtual_memory().available, memory())


def may_have_gpu() -> bool:
    """A guess that needs no torch."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    return sys.platform == "darwin" or bool(shutil.which("nvidia-smi")) or any(Path(path).exists() for path in drivers)


def output_of(*command: str) -> str:
    """What a system's own tool prints; nothing if it is absent or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=10, check=True
        ).stdout.strip()
    return ""


@dataclass(frozen=True)
class WorkerSpec:
    """A worker that a machine is to run. What is None is chosen by each training."""

    name: str
    device: str | None = None
    threads: int | None = None
    gpu: str | None = None  # that it takes, or may take if it has chosen no device


def worker_specs(
    name: str, threads: int | None, device: str | None, gpus: Sequence[str], cores: int
) -> list[WorkerSpec]:
    """A worker for each GPU, with two cores to feed it, and one for the cores that are left."""
    if threads or device or not gpus:
        gpu = next((gpu for gpu in gpus if device in (None, gpu, gpu.partition(":")[0])), None)
        return [WorkerSpec(name, device, threads or cores, gpu)]
    feeding = max(1, min(2, cores // len(gpus)))
    made = [WorkerSpec(f"{name}-{gpu.replace(':', '')}", gpu, feeding, gpu) for gpu in gpus]
    spare = cores - feeding * len(gpus)
    return [*made, WorkerSpec(f"{name}-cpu", "cpu", spare)] if spare > 0 else made
