"""Differential privacy: of labels, by randomising them once, and of whole rows, by DP-SGD."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oxteam.errors import UserError
from oxteam.federate.job import FederationJob
from oxteam.federate.keys import derive, random_words
from oxteam.federate.net.wire import Array
from oxteam.federate.tasks import LabelTask

SAMPLING, STEPS_PER_ROUND, DEFAULT_ROUNDS = 0.05, 20, 30
_GRID_POINTS = 1024
# A column's scale is read from a noisy histogram on a grid that does not depend on the data.
_MAGNITUDES = 2.0 ** np.arange(-20, 50, 0.5)
_CENTRES = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])
HISTOGRAM_BINS = len(_CENTRES)


def _uniform(key: bytes, length: int) -> Array:
    return (random_words(key, length) >> 11) / 2.0**53


def _normal(key: bytes, length: int) -> Array:
    """From AES, by Box and Muller's method."""
    radius, angle = _uniform(key, 2 * length).reshape(2, length)
    return np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)


def protect_labels(task: LabelTask, targets: Array, epsilon: float, key: bytes) -> Array:
    """Unbiased noisy versions of `targets`, by randomised response or Laplace noise. The same key gives the same."""
    first, second = (_uniform(derive(key, use), len(targets)) for use in ("first", "second"))
    if not task.classes:  # --label-range is scaled to -1 to 1
        noise = np.log1p(-first) - np.log1p(-second)
        return np.clip(targets, -1, 1) + noise[:, None] * 2 / epsilon
    classes = len(task.classes)
    kept = keep_share(classes, epsilon)
    drawn = np.eye(classes)[(second * classes).astype(int), -task.width :]
    return (np.where(first[:, None] < kept, targets, drawn) - (1 - kept) / classes) / kept


def keep_share(classes: int, epsilon: float) -> float:
    """The chance that a label is kept, and not drawn anew from all the classes."""
    return -math.expm1(-epsilon) / (1 + (classes - 1) * math.exp(-epsilon))


def laplace_variance(epsilon: float) -> float:
    return 8 / epsilon**2


def label_noise(task: LabelTask, epsilon: float) -> float:
    """Roughly how many times the variance of a residual grows."""
    return 1 / keep_share(len(task.classes), epsilon) ** 2 if task.classes else 1 + 4 * laplace_variance(epsilon)


def histogram_noise(job: FederationJob) -> float:
    """The histograms' noise, as a multiple of their sensitivity. It spends about a quarter of epsilon."""
    assert job.epsilon
    return 4 * math.sqrt(2 * math.log(1.25 / job.delta)) / min(job.epsilon, 8)


def noisy_histogram(values: Array, deviation: float, key: bytes) -> Array:
    """Asked again, it gives the same answer. Any other counts or deviation get other noise, which cannot cancel."""
    counts = np.bincount(np.searchsorted((_CENTRES[1:] + _CENTRES[:-1]) / 2, values), minlength=HISTOGRAM_BINS)
    return counts + deviation * _normal(derive(key, f"{deviation!r} {counts.tolist()}"), HISTOGRAM_BINS)


def histogram_moments(counts: Array, deviation: float) -> tuple[float, float]:
    """The mean and standard deviation of the bins that stand clear of the noise."""
    clear = np.where(counts > 5 * deviation, counts, 0)
    if not clear.any():
        return 0.0, 1.0
    mean = float(clear @ _CENTRES / clear.sum())
    return mean, float(np.sqrt(clear @ np.square(_CENTRES - mean) / clear.sum())) or max(abs(mean), 1.0)


def _multiplier(point: float) -> float:
    """Noise multipliers lie on a fixed grid, 0.8% apart, so that a resumed run finds the one that it began with."""
    return 0.3 * math.pow(1000 / 0.3, point / _GRID_POINTS)


class PrivacyBudget:
    """DP-SGD with the noise that spends `job.epsilon` in `rounds` rounds. It allows no more rounds than that."""

    def __init__(
        self,
        job: FederationJob,
        rounds: int,
        tasks: int,
        spent: int,
        record: Callable[[int], None],
        earlier: Sequence[float] = (),
    ) -> None:
        """`earlier` are the noise multipliers of other histograms of these rows, which count too."""
        import dp_accounting  # which takes a second

        self._job, self._rounds, self._tasks, self._record = job, rounds, tasks, record
        self._dp: Any = dp_accounting
        self._earlier = earlier
        self.spent = spent
        self.multiplier = self._calibrate()

    def epsilon(self) -> float:
        """What has been spent."""
        return self._epsilon(self.multiplier, self.spent)

    def spend_round(self) -> int:
        """How many steps may be taken now. The spending is on disk before anything is computed."""
        if self.spent >= self._rounds:
            return 0
        self.spent += 1
        self._record(self.spent)
        return STEPS_PER_ROUND

    def sample(self, rows: int) -> Array:
        return np.flatnonzero(_uniform(os.urandom(32), rows) < SAMPLING)

    def clipping(self, squared_norms: Array) -> Array:
        """The factor for each row's gradient."""
        return self._job.clip / np.maximum(np.sqrt(squared_norms), self._job.clip)[:, None]

    def add_noise(self, gradient: Array, rows: int) -> None:
        """Turn a sum of clipped gradients into a noisy mean, in place."""
        gradient += self.multiplier * self._job.clip * _normal(os.urandom(32), len(gradient))
        gradient /= SAMPLING * rows

    def _calibrate(self) -> float:
        """The least multiplier on the grid at which all the rounds spend at most `job.epsilon`."""
        job, rounds = self._job, self._rounds
        assert job.epsilon
        if self._epsilon(_multiplier(_GRID_POINTS), rounds) > job.epsilon:
            also = ", beside the histograms that an earlier attempt sent" * bool(self._earlier)
            raise UserError(f"--epsilon {job.epsilon:g} is too small for {rounds} rounds{also}. Raise it.")
        if self._epsilon(_multiplier(1), rounds) <= job.epsilon:
            return _multiplier(1)
        bracket = self._dp.ExplicitBracketInterval(1, _GRID_POINTS)
        point = self._dp.calibrate_dp_mechanism(
            self._accountant, lambda at: self._event(_multiplier(at), rounds), job.epsilon, job.delta, bracket
        )
        return _multiplier(math.ceil(point))

    def _epsilon(self, multiplier: float, rounds: int) -> float:
        return float(self._accountant().compose(self._event(multiplier, rounds)).get_epsilon(self._job.delta))

    def _accountant(self) -> Any:
        return self._dp.rdp.RdpAccountant([*range(2, 33), 40, 48, 64, 96, 128, 256, 512])

    def _event(self, multiplier: float, rounds: int) -> Any:
        """The noisy histograms, then the steps of `rounds` rounds."""
        dp = self._dp
        step = dp.PoissonSampledDpEvent(SAMPLING, dp.GaussianDpEvent(multiplier))
        steps = [dp.SelfComposedDpEvent(step, rounds * STEPS_PER_ROUND * self._tasks)] if rounds else []
        return dp.ComposedDpEvent([*map(dp.GaussianDpEvent, (*self._earlier, histogram_noise(self._job))), *steps])
