"""Making sure, as a run goes, that the workers hold the same weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oxteam.train.core.spec import TrainSpec

_LONGEST_GAP = 64  # steps
# In roundings. Processors of different kinds round an update differently, which is mended in silence.
_MENDED, _REPORTED = 100, 1000


class DriftCheck:
    def __init__(self, spec: TrainSpec) -> None:
        self._spec, self._next, self._is_watchful = spec, 2, False
        self._earlier: NDArray[Any] | None = None

    def is_due(self, exchange: int) -> bool:
        return self._is_watchful or exchange >= self._next

    def forget(self) -> None:
        """After the weights were changed on purpose."""
        self._earlier = None

    def compare(self, exchange: int, digests: Sequence[NDArray[Any]]) -> tuple[bool, list[str]]:
        """Whether the workers' weights must be made the same again; and the parameters that rounding cannot explain.

        A frozen parameter is also compared with what it was before, which shows a write even on one worker.
        """
        self._next, spec = exchange + min(exchange, _LONGEST_GAP), self._spec
        named, first = spec.named_parameters(), digests[0]
        mended, reported = np.array([_tolerances(parameter) for parameter in named.values()]).T * first[:, 1]
        gaps = np.max([np.abs(each - first).max(1) for each in digests], axis=0)
        must_mend = bool((gaps > mended).any())
        known = spec.written | spec.findings.written_parameters
        if self._earlier is not None:
            is_fixed = np.array([not each.requires_grad and name not in known for name, each in named.items()])
            gaps = np.maximum(gaps, np.abs(first - self._earlier).max(1) * is_fixed)
        self._earlier = first
        names = [name for name, is_off in zip(named, gaps > reported, strict=True) if is_off]
        self._is_watchful |= bool(known.intersection(names))  # merging its writes did not help
        return must_mend, names


def _tolerances(parameter: torch.Tensor) -> tuple[float, float]:
    """Relative differences: that which is mended, and that which is also reported."""
    is_whole = not parameter.is_floating_point() and not parameter.is_complex()
    own = torch.finfo(torch.float32 if is_whole else parameter.dtype).eps
    rounding = min(own, torch.finfo(torch.float32).eps)
    return _MENDED * rounding, max(_REPORTED * rounding, 4 * own)
