"""Training the last layer alone, on frozen features."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from oxteam.errors import UserError
from oxteam.train.core.batches import generators_kept
from oxteam.vision.classifier import Classifier
from oxteam.vision.scores import last_layer

Examples = tuple[torch.Tensor, torch.Tensor]  # features and targets

_DROPOUT = 0.3
_PENALTIES = (0.1, 0.01, 0.001)
_MOST_ITERATIONS, _FEWEST_ITERATIONS = 60, 10
_MOST_MULTIPLICATIONS = 3e10  # for one penalty, which is about a second


def require_last_layer(classifier: Classifier) -> Any:
    if (layer := last_layer(classifier)) is None:
        raise UserError(f"{classifier.config.architecture} does not end in one linear layer. Use --tune all.")
    return layer


@torch.no_grad()
def logits(classifier: Classifier, features: torch.Tensor) -> torch.Tensor:
    layer = require_last_layer(classifier)
    return F.linear(features, layer.weight.flatten(1), layer.bias)


class LinearProbe(nn.Module):
    """A linear layer on centred and scaled features, which converges in a few epochs whatever the network.

    With a `start`, it learns a correction to that classifier's last layer.
    """

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, training_features: torch.Tensor, classes: int, start: Classifier | None = None) -> None:
        super().__init__()
        self.start: nn.Linear | None = None
        if start is not None:
            layer, self.start = require_last_layer(start), nn.Linear(training_features.shape[1], classes)
            self.start.requires_grad_(False).load_state_dict({"weight": layer.weight.flatten(1), "bias": layer.bias})
        self.register_buffer("centre", training_features.mean(0))
        floor = 1e-3 * float(training_features.abs().mean()) + 1e-12  # or rounding noise would pass for a signal
        self.register_buffer("spread", training_features.std(0, correction=0).mean().clamp(min=floor))
        self.dropout = nn.Dropout(_DROPOUT)
        self.linear = nn.Linear(training_features.shape[1], classes)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.linear(self.dropout((features - self.centre) / self.spread))
        return scores if self.start is None else scores + self.start(features)

    @torch.no_grad()
    def fold_into(self, classifier: Classifier) -> None:
        """Make `classifier`'s last layer compute what this head does, so that it stays a plain timm model."""
        layer, weight = require_last_layer(classifier), self.linear.weight / self.spread
        bias = self.linear.bias - weight @ self.centre
        if self.start is not None:
            weight, bias = weight + self.start.weight, bias + self.start.bias
        layer.weight.copy_(weight.view(layer.weight.shape))
        layer.bias.copy_(bias)


def probe_for(classifier: Classifier, features: torch.Tensor) -> LinearProbe:
    with generators_kept():
        return LinearProbe(features, len(classifier.config.labels), classifier if classifier.inherited else None)


def fit_last_layer(
    classifier: Classifier, train: Examples, val: Examples, loss: nn.Module, penalty: float | None
) -> float:
    """Logistic regression by L-BFGS. Returns the penalty on the weights: if None is given, the one best on `val`."""
    probe, fits = probe_for(classifier, train[0]).eval(), []
    for each in _PENALTIES:  # each starts from the last, so a repeat takes the same path
        _minimise(probe, train, loss, each)
        with torch.no_grad():
            fits.append((float(loss(probe(val[0]), val[1])), each, deepcopy(probe)))
        if each == penalty:
            break
    _, penalty, probe = min(fits, key=lambda fit: fit[0]) if penalty is None else fits[-1]
    probe.fold_into(classifier)
    return penalty


def _minimise(probe: LinearProbe, train: Examples, loss: nn.Module, penalty: float) -> None:
    (features, targets), linear = train, probe.linear
    scaled = (features - probe.centre) / probe.spread
    start = 0 if probe.start is None else probe.start(features)
    affordable = int(_MOST_MULTIPLICATIONS / (2 * features.numel() * linear.out_features))
    iterations = min(_MOST_ITERATIONS, max(_FEWEST_ITERATIONS, affordable))
    optimizer = torch.optim.LBFGS(
        linear.parameters(), max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
    )
    terms = linear.out_features if targets.ndim == 2 else 1  # the loss is a mean over the labels too

    def objective() -> Any:
        optimizer.zero_grad()
        total = terms * loss(linear(scaled) + start, targets) + penalty / 2 * linear.weight.square().sum()
        total.backward()
        return total

    optimizer.step(objective)  # type: ignore[no-untyped-call]
