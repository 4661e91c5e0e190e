"""A linear model's coefficients as a statistician reads them: in the columns' own units, against reference levels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxteam.federate.learn.likelihood import Information
from oxteam.federate.net.wire import Array
from oxteam.federate.party.dataset import PartyDataset
from oxteam.federate.party.preprocessing import Preprocessor
from oxteam.federate.tasks import LabelTask

HEADER = ("task", "class", "column", "level", "estimate", "std_error", "low", "high", "p")
INTERCEPT, MISSING, OTHER = "(intercept)", "(missing)", "(other)"
_MOST_FEATURES_LISTED = 10_000  # of a LIBSVM file; past that, only those with a weight are

Contrast = dict[int, float]  # by input: the factor on its weight


@dataclass(frozen=True)
class ExactFit:
    weights: Array
    information: Information
    dispersion: float
    freedom: float  # infinite for classes

    @classmethod
    def of(cls, maximum: Array, task: LabelTask, inputs: int, rows: int) -> "ExactFit":
        """From what `likelihood.maximise` gave."""
        size = inputs * task.width
        information = Information.of(maximum[2 * size + 1 :].reshape(size, size))
        freedom = np.inf if task.classes else rows - len(information.values)
        dispersion = 1.0 if task.classes else 2 * maximum[size] / freedom if freedom > 0 else np.nan
        return cls(maximum[:size].reshape(inputs, -1), information, dispersion, freedom)


class Terms:
    """One block's coefficients, each as a sum of its weights."""

    def __init__(self, preprocessor: Preprocessor, dataset: PartyDataset, weights: Array) -> None:
        self.intercept: Contrast = {len(weights) - 1: 1.0}
        self.listed: list[tuple[str, str, Contrast]] = []  # a reference level's is empty
        places = iter(range(len(weights)))
        own = {name: next(places) for name in preprocessor.numbers}
        for name, (mean, scale, has_flag) in preprocessor.numbers.items():
            title = dataset.title(name)
            self.listed.append((title, "", {own[name]: 1 / scale}))
            self.listed += [(title, MISSING, {next(places): 1.0})] if has_flag else []
            self.intercept[own[name]] = -mean / scale
        for name in preprocessor.categories:
            levels = {next(places): level for level in preprocessor.levels(dataset, name)}
            self._add_levels(
                dataset.title(name), levels, name in preprocessor.words, preprocessor.has_others(dataset, name)
            )
        is_wide = len(weights) > _MOST_FEATURES_LISTED
        for first, past in preprocessor.spans:
            used = (
                (index, at)
                for index, at in zip(range(first, past), places, strict=False)
                if not is_wide or weights[at].any()
            )
            self.listed += [(str(index), "", {at: 1.0}) for index, at in used]

    def _add_levels(self, title: str, levels: Mapping[int, str | None], are_words: bool, has_others: bool) -> None:
        known = sorted((_place_of(level), at, level or MISSING) for at, level in levels.items() if level is not None)
        if are_words or not known:
            self.listed += [(title, level, {at: 1.0}) for _, at, level in known]
            return
        (_, reference, first), *others = known
        self.intercept[reference] = 1.0
        self.listed += [(title, first, {}), *((title, level, {at: 1.0, reference: -1.0}) for _, at, level in others)]
        self.listed += [(title, OTHER, {reference: -1.0})] * has_others


def _place_of(level: str) -> tuple[bool, int, str]:
    return not level, len(level) if level.isdecimal() else 2**31, level.casefold()


def by_class(task: LabelTask) -> Iterator[tuple[str, Array]]:
    """Each class but the first, which is the reference, with the factors on the outputs that give its log odds."""
    if task.width == 1:
        yield (task.classes[1], np.ones(1)) if task.classes else ("", np.full(1, task.scale))
    for at in range(1, task.width):
        yield task.classes[at], np.eye(task.width)[at] - np.eye(task.width)[0]


def value_of(contrast: Contrast, weights: Array) -> Array:
    """For each output."""
    return np.array([*contrast.values()]) @ weights[[*contrast]] if contrast else np.zeros(weights.shape[1])


def row(
    term: tuple[str, str, Contrast], weights: Array, factors: Array, fit: ExactFit | None, offset: float = 0
) -> dict[str, Any]:
    column, level, contrast = term
    estimate = float(value_of(contrast, fit.weights if fit else weights) @ factors + offset)
    found = {"column": column, "level": level, "estimate": estimate} | dict.fromkeys(HEADER[5:])
    if fit is None or not contrast or not fit.dispersion > 0:
        return found
    from scipy import special

    flat = np.zeros(weights.shape)
    flat[[*contrast]] = np.outer([*contrast.values()], factors)
    if (variance := fit.information.variance(flat.ravel())) is None:
        return found | {"estimate": None}
    error, freedom = (fit.dispersion * variance) ** 0.5, min(fit.freedom, 1e15)
    margin = float(special.stdtrit(freedom, 0.975)) * error
    p = float(2 * special.stdtr(freedom, -abs(estimate) / error))
    return found | {"std_error": error, "low": estimate - margin, "high": estimate + margin, "p": p}
