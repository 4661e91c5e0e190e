"""What the driver of a run and its trainers say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oxteam.team.transfer.fetch import Manifest
from oxteam.train.allreduce.tls import Round
from oxteam.train.core.batches import MicroBatch
from oxteam.train.core.batchnorm_sync import Buffers, Change
from oxteam.train.core.findings import Findings, Site
from oxteam.train.core.frozen import Hashes
from oxteam.train.core.serialization import Packed
from oxteam.train.planner.local_sizing import Footprint

# From the driver


@dataclass(frozen=True)
class TrainerSetup:
    """Answered with `Ready`."""

    spec: Manifest
    datasets: dict[str, Manifest]  # the driver loads the batches of any that are not here
    name: str
    slot: int  # which of its machine's workers this is
    device: str | None


@dataclass(frozen=True)
class UseThreads:
    threads: int


@dataclass(frozen=True)
class UsePrecision:
    name: str


@dataclass(frozen=True)
class Check:
    """Try the job on these rows. Answered with `Checked`."""

    trial: MicroBatch
    slice_size: int
    is_cut: bool  # whether the run's batches are


@dataclass(frozen=True)
class CheckCut:
    """Try whether these rows give the same gradient however they are cut. Answered with `CutChecked`."""

    trial: MicroBatch


@dataclass(frozen=True)
class UseFindings:
    findings: Findings


@dataclass(frozen=True)
class Replace:
    """What a callback changed: the model with its loss and optimizer, or else None; and any datasets."""

    spec: Packed | None
    datasets: dict[str, Manifest | None]  # None for one that the driver loads from now on
    emptied: tuple[str, ...] = ()  # the parameters of `spec` whose values the trainer has already


@dataclass(frozen=True)
class EnterEvaluation:
    """Every member does, even one that gets no micro-batch, as a layer's `eval` may change its weights."""


@dataclass(frozen=True)
class ExpectActivations:
    """How many bytes a micro-batch of `samples` will need, beside the model's, and how many this worker may use."""

    size: int
    samples: int
    room: int


@dataclass(frozen=True)
class MeasureMemory:
    """Find what a micro-batch like this one needs, without computing all of it. Answered with `MemoryEstimate`."""

    dataset: str
    micro_batch: MicroBatch


@dataclass(frozen=True)
class MeasureSpeed:
    """Answered with `Timing`."""

    dataset: str
    micro_batch: MicroBatch


@dataclass(frozen=True)
class MeasureLink:
    """Answered with `LinkSpeed`."""

    address: str


@dataclass(frozen=True)
class Ping:
    """A trainer sends it back at once, even while it computes."""


@dataclass(frozen=True)
class Reach:
    """A trainer tries this address in the background, and sends the message back if it can connect."""

    address: str


@dataclass(frozen=True)
class LocalStep:
    micro_batches: frozenset[int]
    hyperparameters: Packed


@dataclass(frozen=True)
class Compute:
    """Hold the gradients of `micro_batches`, and sum them with the other members'. Answered with `StepReport`.

    A step that loses a worker is asked for again as a new round. Micro-batches that are already done are not redone.
    With `local_steps`, the trainer takes those by itself, and what is summed is how far each trainer moved.
    """

    round: Round
    micro_batches: list[MicroBatch]
    batch_size: int
    likely_next: list[MicroBatch]  # of later steps, and so worth loading ahead
    local_steps: tuple[LocalStep, ...] = ()
    wants_digest: bool = False
    is_retry: bool = False  # otherwise any gradients that are held are dropped
    is_early: bool = False  # callbacks have yet to run, and may call the step off: an error is only a failed round
    is_link_slow: bool = False  # one micro-batch's backward pass is too short to hide the exchange


@dataclass(frozen=True)
class Commit:
    """The step stands: apply the sum, times `scale`."""

    scale: float
    used: NDArray[np.bool_]  # for each parameter, whether any micro-batch gave it a gradient
    buffers: Buffers | None
    hyperparameters: Packed | None
    seed: int = 0  # for an optimizer or a hook that draws random numbers
    sparse_rows: dict[int, NDArray[np.int64]] = field(default_factory=dict)  # that each sparse gradient has


@dataclass(frozen=True)
class Infer:
    """Run a micro-batch in evaluation mode. Answered with `Inferred`."""

    ticket: int
    dataset: str
    micro_batch: MicroBatch
    keep_outputs: bool


@dataclass(frozen=True)
class FetchState:
    """Send the driver a `ReplicaState`, without the tensors that it has."""

    known: Hashes


@dataclass(frozen=True)
class ExpectState:
    """From now on, accept only states and updates that have this ticket. Answered with `Holds`."""

    ticket: int


@dataclass(frozen=True)
class HandOver:
    """Send a `ReplicaState` to the trainer at `to`. With `updates`, follow it with an `Update` at each commit."""

    to: str
    ticket: int
    known: Hashes
    updates: bool


@dataclass(frozen=True)
class EndHandOver:
    ticket: int


@dataclass(frozen=True)
class ReplicaState:
    """Weights and optimizer state after the last commit. A trainer adopts it, and tells the driver `CaughtUp`."""

    state: Packed
    ticket: int | None = None  # None for a member, from the driver


@dataclass(frozen=True)
class Update:
    """From a member to a trainer that is catching up, which applies it and tells the driver `CaughtUp`."""

    ticket: int
    commit: Commit
    gradient: NDArray[Any]


# From trainers


@dataclass(frozen=True)
class Ready:
    device: str
    gpus: int
    precisions: frozenset[str]  # the 16-bit types that it has in hardware


@dataclass(frozen=True)
class Checked:
    findings: Findings
    cautions: dict[str, str]


@dataclass(frozen=True)
class CutChecked:
    by_sample: bool
    draws: bool = False


@dataclass(frozen=True)
class MemoryEstimate:
    footprint: Footprint
    free_memory: int

    def activations(self, samples: int, sharing: int = 1) -> ExpectActivations:
        """For each of the workers that are `sharing` the device."""
        room = self.free_memory // sharing - self.footprint.fixed
        return ExpectActivations(self.footprint.per_sample * samples, samples, room)


@dataclass(frozen=True)
class Timing:
    seconds: float
    update_seconds: float


@dataclass(frozen=True)
class Holds:
    ticket: int
    known: Hashes


@dataclass(frozen=True)
class CaughtUp:
    ticket: int | None


@dataclass(frozen=True)
class Idle:
    """A trainer sends it back once it has done all that it was told before."""


class Loss(NamedTuple):
    total: float  # the mean times its weight
    weight: float
    divisors: dict[Site, float]  # of the means that make it up


@dataclass(frozen=True)
class MicroBatchResult:
    index: int
    samples: int
    cost: float
    loss: Loss | None  # always there in training
    seconds: float
    buffers: Change | None = None  # how the micro-batch changed the model's buffers
    outputs: Packed | None = field(default=None, repr=False)
    undone: tuple[str, ...] = ()  # the buffers and parameters that it changed in evaluation mode
    draws: int | None = 0  # if cut by sample: a digest of one sample's random draws, or None if any was the slice's

    @property
    def loss_sum(self) -> float:
        return self.loss.total if self.loss else 0.0

    @property
    def weight(self) -> float:
        return self.loss.weight if self.loss else 0.0


def depends_on_the_cut(results: Sequence[MicroBatchResult]) -> bool:
    """Of a batch that was cut by sample: whether its slices show that another cut could have given another step."""
    draws = {result.draws for result in results}
    return None in draws or len(draws) > 1 or any(result.buffers for result in results)


@dataclass(frozen=True)
class StepReport:
    """The trainer holds the whole sum, and waits for the commit."""

    round: int
    micro_batches: list[MicroBatchResult]
    used: NDArray[np.bool_]
    overhead: float
    bytes_sent: int  # since its last report
    failure: str | None  # why the sum must be made again
    buffers: Buffers | None  # where local steps left them
    lookahead: int  # how many later micro-batches it could use in `likely_next`
    sparse_rows: dict[int, NDArray[np.int64]]  # for each parameter whose gradients were all sparse
    digest: NDArray[np.float64] | None  # of the weights that the step began with
    late_writes: list[str]


@dataclass(frozen=True)
class Inferred:
    ticket: int
    result: MicroBatchResult


@dataclass(frozen=True)
class PeerUnreachable:
    address: str
    had_connected: bool
