"""What is predicted from a label column: its link function and its loss."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from oxteam.federate.net.wire import Array

MAX_CLASSES = 100


@dataclass(frozen=True)
class LabelTask:
    """Outputs and targets are (rows, width). Targets may lie outside 0 to 1, as protected labels do."""

    name: str
    classes: tuple[str, ...] = ()  # none for regression, which is fitted to (label - centre) / scale
    centre: float = 0.0
    scale: float = 1.0

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["name"], tuple(fields["classes"]), fields["centre"], fields["scale"])

    @property
    def width(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    def mean(self, outputs: Array) -> Array:
        """The inverse link. `mean(outputs) - targets` is the loss's gradient, called the residual."""
        if not self.classes:
            return outputs
        if self.width == 1:
            return 1 / (1 + np.exp(-np.maximum(outputs, -60)))
        powers = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def loss(self, outputs: Array, targets: Array) -> float:
        """Summed over the rows."""
        if not self.classes:
            return float(np.square(outputs - targets).sum() / 2)
        if self.width == 1:
            normaliser = np.maximum(outputs, 0) + np.log(1 + np.exp(-np.abs(outputs)))
        else:
            largest = outputs.max(axis=1, keepdims=True)
            normaliser = largest + np.log(np.exp(outputs - largest).sum(axis=1, keepdims=True))
        return float(normaliser.sum() - (outputs * targets).sum())

    def curvature(self, outputs: Array) -> Array:
        """The diagonal of the loss's Hessian."""
        mean = self.mean(outputs)
        return mean * (1 - mean) if self.classes else np.ones_like(outputs)

    def curvature_bound(self, residuals: Array) -> Array:
        """A curvature large enough for a safe step, from the residuals alone: a passive party has no labels."""
        if not self.classes:
            return np.ones_like(residuals)
        return np.clip(np.abs(residuals) * (1 if self.width == 1 else 1.5), 0.002, 0.25 if self.width == 1 else 0.5)

    def proximal_step(self, start: Array, point: Array, targets: Array, rho: float) -> Array:
        """The outputs that minimise loss + rho/2 |outputs - point|^2, by Newton's method from `start`."""
        if not self.classes:
            return (targets + rho * point) / (1 + rho)
        outputs = start
        for _ in range(50):
            mean = self.mean(outputs)
            gradient = mean - targets + rho * (outputs - point)
            if self.width == 1:
                step = gradient / (mean * (1 - mean) + rho)
            else:  # the Hessian is a diagonal less an outer product
                step, ratio = gradient / (mean + rho), mean / (mean + rho)
                step += ratio * (mean * step).sum(1, keepdims=True) / (1 - (mean * ratio).sum(1, keepdims=True))
            longest = np.abs(step).max(axis=1, keepdims=True)
            outputs = outputs - step / np.maximum(1, longest / 1.5)
            if longest.max(initial=0) < 0.02:  # Newton's method squares the error, so this suffices
                break
        return outputs

    def probabilities(self, outputs: Array) -> Array:
        return self.by_class(self.mean(outputs))

    def by_class(self, values: Array) -> Array:
        return np.hstack([1 - values, values]) if self.width == 1 else values
