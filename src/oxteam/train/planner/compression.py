"""What each way of compressing a gradient saves and costs, and which of them `--compress auto` means."""

from collections.abc import Sequence
from dataclasses import replace

from oxteam.train.core.spec import TrainSpec
from oxteam.train.core.sync_config import COMPRESSIONS, LOW_RANK, wire_bytes
from oxteam.train.planner.cost_model import Candidate, StepSpec, choose

# The time that each takes to encode and decode a gradient, over that of sending the gradient over loopback.
_CODING_COSTS = {None: 0.0, "bf16": 2.0, "int4": 1.0, LOW_RANK: 1.0}
_WORTH_LOSING_MORE = 1.05


class Compressions:
    def __init__(self, spec: TrainSpec) -> None:
        self._wire_bytes = {name: wire_bytes(spec.trained_parameters(), name) for name in (None, *COMPRESSIONS)}

    def applied(self, name: str | None, step: StepSpec) -> StepSpec:
        coding_bytes = _CODING_COSTS[name] * self._wire_bytes[None]
        return replace(step, wire_bytes=self._wire_bytes[name], coding_bytes=coding_bytes)

    def best(self, candidates: Sequence[Candidate], step: StepSpec) -> str | None:
        """The most faithful that is nearly as fast as any."""
        speeds = {name: choose(candidates, self.applied(name, step)).samples_per_second for name in self._wire_bytes}
        return next(name for name, speed in speeds.items() if _WORTH_LOSING_MORE * speed >= max(speeds.values()))
