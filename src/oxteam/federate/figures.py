"""How good a model's outputs are on held-out rows, and which of those figures rest on enough rows to be told.

Not scikit-learn's metrics, which refuse protected labels, and whose import would triple a party's start-up time.
"""

import math
from typing import Any

import numpy as np

from oxteam.federate.net.wire import Array
from oxteam.federate.tasks import LabelTask

TOO_FEW = "too few rows"
Z_95 = 1.959964
_RANGES = {"auc": (0, 1), "accuracy": (0, 1), "log_loss": (0, math.inf), "rmse": (0, math.inf), "r2": (-math.inf, 1)}
_CALIBRATION_GROUPS = 10


def basic(task: LabelTask, outputs: Array, targets: Array, least: int = 0) -> dict[str, float]:
    """With protected labels for targets, these are estimates. AUC needs `least` rows with the class, and without."""
    if not len(outputs):
        return {}
    loss = task.loss(outputs, targets) / len(outputs)
    if not task.classes:
        explained = {"r2": 1 - 2 * loss / float(targets.var())} if targets.var() else {}
        return {"rmse": task.scale * (2 * loss) ** 0.5} | explained
    chosen = task.probabilities(outputs).argmax(axis=1)
    found = {"log_loss": loss, "accuracy": float(task.by_class(targets)[np.arange(len(chosen)), chosen].mean())}
    scores = outputs if task.width == 1 else task.mean(outputs)
    pairs = zip(scores.T, targets.T, strict=True)
    areas = [_auc(score, own) for score, own in pairs if min(own.sum(), (1 - own).sum()) >= max(least, 1e-9)]
    return ({"auc": float(np.mean(areas))} if areas else {}) | found


def full(task: LabelTask, outputs: Array, targets: Array, least: int) -> dict[str, float]:
    """For true labels. Two classes also get a 95% interval for AUC, and two figures of calibration."""
    found = basic(task, outputs, targets, least)
    if "auc" not in found or task.width > 1:
        return found
    scores, events = outputs[:, 0], targets[:, 0]
    found |= zip(("auc_low", "auc_high"), _auc_interval(scores, events > 0.5), strict=True)
    found["observed_over_expected"] = float(events.sum() / task.mean(scores).sum())
    return found | ({} if (slope := _calibration_slope(task, scores, events)) is None else {"calibration_slope": slope})


def in_range(figures: dict[str, float]) -> bool:
    return all(low <= figures[name] <= high for name, (low, high) in _RANGES.items() if name in figures)


def events(task: LabelTask, targets: Array) -> dict[str, int]:
    """The rows of each class."""
    return dict(zip(task.classes, map(round, task.by_class(targets).sum(axis=0)), strict=True)) if task.classes else {}


def calibration_table(task: LabelTask, outputs: Array, targets: Array, least: int) -> list[dict[str, Any]]:
    """For two classes: rows in groups by their probability, with the expected and the observed share of events."""
    if len(task.classes) != 2 or len(outputs) < 2 * least:
        return []
    chances, groups = task.mean(outputs)[:, 0], min(_CALIBRATION_GROUPS, len(outputs) // max(least, 10) or 1)
    return [
        {"rows": len(rows), "expected": float(chances[rows].mean()), "observed": float(targets[rows].mean())}
        for rows in np.array_split(np.argsort(chances, kind="stable"), groups)
    ]


def _auc(scores: Array, positive: Array) -> float:
    _, rank = np.unique(scores, return_inverse=True)
    positives, negatives = np.bincount(rank, positive), np.bincount(rank, 1 - positive)
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / (positives.sum() * negatives.sum()))


def _auc_interval(scores: Array, is_event: Array) -> tuple[float, float]:
    """DeLong's variance, on the logit scale so that the interval stays within 0 to 1."""

    def shares_below(own: Array, others: Array) -> Array:
        return sum(np.searchsorted(np.sort(others), own, side) for side in ("left", "right")) / (2 * len(others))  # type: ignore[call-overload]

    cases, controls = scores[is_event], scores[~is_event]
    placements = shares_below(cases, controls), shares_below(controls, cases)
    auc, fewer = float(placements[0].mean()), min(len(cases), len(controls))
    if auc in (0, 1) or fewer == 1:  # there is no variance to go by, so the rarer class's rows count as trials
        bound = 0.025 ** (1 / fewer)
        return (bound, 1.0) if auc == 1 else (0.0, 1 - bound) if auc == 0 else (0.0, 1.0)
    error = math.sqrt(sum(each.var(ddof=1) / len(each) for each in placements)) / (auc * (1 - auc))
    low, high = (auc / (auc + (1 - auc) * math.exp(sign * Z_95 * error)) for sign in (1, -1))
    return low, high


def _calibration_slope(task: LabelTask, scores: Array, events: Array) -> float | None:
    """Of a logistic regression of the labels on the outputs. None if there is no best one."""
    inputs, weights = np.column_stack([scores, np.ones(len(scores))]), np.zeros(2)
    for _ in range(30):
        hessian = inputs.T @ (inputs * task.curvature(inputs @ weights)[:, None])
        if np.linalg.cond(hessian) > 1e12:
            return None
        weights -= (step := np.linalg.solve(hessian, inputs.T @ (task.mean(inputs @ weights) - events)))
        if np.abs(step).max() < 1e-8:
            return float(weights[0])
    return None
