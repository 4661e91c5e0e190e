"""What a classifier makes of some photographs: its logits, and the features that its last layer was given."""

from typing import NamedTuple

import torch
from torch import nn

from oxteam.vision.classifier import Classifier


class Scores(NamedTuple):
    logits: torch.Tensor  # (images, classes)
    features: torch.Tensor  # (images, width); the logits again, if the network does not end in one linear layer


def last_layer(classifier: Classifier) -> nn.Module | None:
    """The one linear layer that gives the logits, if there is one."""
    layer: nn.Module = classifier.network.get_classifier()
    return layer if isinstance(layer, nn.Linear) or getattr(layer, "kernel_size", None) == (1, 1) else None


class Scorer(nn.Module):
    """Gives the two parts of `Scores`, as a plain tuple that a worker can send."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        layer, seen = last_layer(self.classifier), []
        if layer is None:
            logits = self.classifier(images)
            return logits, logits
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.classifier(images)
        features = seen[0] if isinstance(layer, nn.Linear) else seen[0].movedim(1, -1)
        return logits, features.reshape(len(images), -1, features.shape[-1]).mean(1)  # a few networks pool afterwards
