"""Training the last layer alone, on features that are computed once and kept on disk."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from oxteam import storage
from oxteam.errors import UserError
from oxteam.report.progress import Progress
from oxteam.vision.classifier import Classifier

CACHE_BYTES = 2_000_000_000
_CACHE_VERSION = 1
_DROPOUT = 0.3


class FeatureExtractor(nn.Module):
    """What a classifier's last layer is given."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        layer = classifier.network.get_classifier()
        if not isinstance(layer, nn.Linear) and getattr(layer, "kernel_size", None) != (1, 1):
            raise UserError(f"{classifier.config.architecture} does not end in one linear layer. Use --tune all.")
        self.classifier = classifier

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        layer, seen = self.classifier.network.get_classifier(), []
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.classifier(images)
        features: torch.Tensor = seen[0] if isinstance(layer, nn.Linear) else seen[0].movedim(1, -1)
        return features.reshape(len(images), -1, features.shape[-1]).mean(1)  # a few networks pool after the layer


class LinearProbe(nn.Module):
    """A linear layer on centred and scaled features, which converges in a few epochs whatever the network."""

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, training_features: torch.Tensor, classes: int) -> None:
        super().__init__()
        self.register_buffer("centre", training_features.mean(0))
        floor = 1e-3 * float(training_features.abs().mean()) + 1e-12  # or rounding noise would pass for a signal
        self.register_buffer("spread", training_features.std(0, correction=0).mean().clamp(min=floor))
        self.dropout = nn.Dropout(_DROPOUT)
        self.linear = nn.Linear(training_features.shape[1], classes)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.linear(self.dropout((features - self.centre) / self.spread))
        return scores

    @torch.no_grad()
    def fold_into(self, classifier: Classifier) -> None:
        """Make `classifier`'s last layer compute what this head does, so that it stays a plain timm model."""
        layer, weight = classifier.network.get_classifier(), self.linear.weight / self.spread
        layer.weight.copy_(weight.view(layer.weight.shape))
        layer.bias.copy_(self.linear.bias - weight @ self.centre)


def cached_features(
    classifier: Classifier, paths: Sequence[Path], compute: Callable[[], torch.Tensor], progress: Progress
) -> torch.Tensor:
    file = storage.cache_folder() / "features" / f"{_key(classifier, paths)}.safetensors"
    with suppress(UserError, OSError):  # absent or damaged: computed again
        features: torch.Tensor = storage.read_tensors(file, _CACHE_VERSION)[0]["features"]
        os.utime(file)
        progress.status("Using the features that an earlier run computed.")
        return features
    features = compute()
    try:
        if features.nbytes <= CACHE_BYTES:
            storage.trim(file.parent, CACHE_BYTES, features.nbytes)
            storage.write_tensors(file, {"features": features}, {"version": _CACHE_VERSION})
    except (UserError, OSError) as error:
        progress.note(f"The features could not be cached, so the next run will compute them again. {error}")
    return features


def _key(classifier: Classifier, paths: Sequence[Path]) -> str:
    config, head = classifier.config, {p.data_ptr() for p in classifier.network.get_classifier().parameters()}
    settings = config.architecture, config.image_size, config.mean, config.std, config.mask
    digest = hashlib.sha256(repr(settings).encode())
    for weight in classifier.network.state_dict().values():
        if weight.data_ptr() not in head:
            digest.update(weight.contiguous().numpy().tobytes())
    for path in paths:
        with suppress(OSError):  # the loader reports it
            status = path.stat()
            digest.update(repr((str(path.absolute()), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
