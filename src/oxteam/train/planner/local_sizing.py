"""How many processes suit a machine, and whether a micro-batch fits its memory. Pure functions of numbers."""

from collections.abc import Mapping
from dataclasses import dataclass

from oxteam.errors import UserError, count, size_in_words

# Measured on the development machine: sending and receiving one byte over TLS on loopback, and summing it.
_EXCHANGE_SECONDS_PER_BYTE = 2.5e-9
_STEP_SECONDS_PER_PROCESS = 2e-3
_START_SECONDS_PER_PROCESS = 1.0

SMALL_MODEL_BYTES = 8_000_000  # of weights; no larger model is tried in the driver's own process
_SHORT_STEP_SECONDS = 0.01  # the messages of a step on two workers take half as long
_SHORT_RUN_SECONDS = 5.0  # as long as a team takes to start
_SMALL_PASS_BYTES, _SMALL_PASS_SAMPLES = 4_000_000, 256  # a smaller pass spends most of its time in Python


@dataclass(frozen=True)
class Footprint:
    """What one worker needs, in bytes."""

    fixed: int  # weights, gradients and optimizer state
    per_sample: int

    def of_slice(self, size: int) -> int:
        return self.fixed + self.per_sample * size


@dataclass(frozen=True)
class RunSize:
    batch_size: int
    slice_size: int
    steps: int
    gradient_bytes: int  # 0 where nothing is exchanged
    epoch_steps: int | None = None

    @property
    def slices_per_step(self) -> int:
        return -(-self.batch_size // self.slice_size)


def process_counts(cores: int, run_size: RunSize, footprint: Footprint, memory: int) -> list[int]:
    """The numbers of processes worth timing: those that have work, fit, and divide the cores well."""
    most = max(1, min(cores, run_size.slices_per_step, memory // max(1, footprint.of_slice(run_size.slice_size))))
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def fastest_count(seconds_per_slice: Mapping[int, float], run_size: RunSize) -> int:
    """Choose a number of processes, given how long a micro-batch takes with each number's share of the threads."""

    def seconds(processes: int) -> float:
        compute = -(-run_size.slices_per_step // processes) * seconds_per_slice[processes]
        exchange = 2 * (processes - 1) / processes * run_size.gradient_bytes * _EXCHANGE_SECONDS_PER_BYTE
        step = compute + exchange + processes * _STEP_SECONDS_PER_PROCESS
        return run_size.steps * step + processes * _START_SECONDS_PER_PROCESS

    return min(seconds_per_slice, key=seconds)


def needs_no_workers(seconds_per_slice: float, run_size: RunSize) -> bool:
    step = seconds_per_slice * run_size.slices_per_step
    return step <= _SHORT_STEP_SECONDS or step * run_size.steps <= _SHORT_RUN_SECONDS


def largest_slice(footprint: Footprint, slice_size: int) -> int:
    """For a small model's batches, where they may be cut anywhere. By size and not by time, so that a run repeats."""
    fitting = footprint.per_sample and _SMALL_PASS_BYTES // footprint.per_sample
    return max(slice_size, min(fitting, _SMALL_PASS_SAMPLES))


def check_fit(footprint: Footprint, slice_size: int, workers: int, memory: int, device: str) -> None:
    """Refuse `workers` workers that would need more than the `memory` that they share."""
    need = footprint.of_slice(slice_size)
    if need * workers <= memory:
        return
    cures = []
    if (largest := (memory // workers - footprint.fixed) // max(1, footprint.per_sample)) >= 1:
        cures.append(f"a slice size of {largest} or less (--slice-size)")
    if need <= memory:
        cures.append(f"at most {count(memory // need, 'worker')} (--processes)")
    raise UserError(
        f"A slice of {count(slice_size, 'sample')} does not fit in memory: a worker needs about {size_in_words(need)}, "
        f"and {device} has {size_in_words(memory)} free for {count(workers, 'worker')}. "
        f"Use {', or '.join([*cures, 'smaller inputs or a smaller model'])}."
    )
