"""`oxteam predict` and `oxteam evaluate`: a finished run's answers for other images."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oxteam.report.progress import Progress, say
from oxteam.team.team import Team
from oxteam.train.inference import infer, infer_here
from oxteam.vision import metrics
from oxteam.vision.calibration import Calibration
from oxteam.vision.classifier import Classifier
from oxteam.vision.data import scale
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.dataset import PhotoDataset
from oxteam.vision.data.images import Pixels
from oxteam.vision.data.labels import LabelledImages
from oxteam.vision.familiarity import Familiarity
from oxteam.vision.scores import Scorer

_PIXELS_A_SLICE = 32 * 224 * 224
_BYTES_AT_ONCE, _IMAGES_AT_ONCE = 80_000_000, 4096  # of images that are in memory


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one image."""

    file: str | None
    label: str  # of a multi-label model: its labels, joined by semicolons
    confidence: float
    labels: list[str]
    top: list[tuple[str, float]]  # the likeliest classes, with their probabilities
    unsure: bool
    unfamiliar: bool | None  # None if the run has nothing to compare it with


class Predictor:
    """A run's classifier with its calibration. Without a `team`, it computes in this process, on `device`."""

    def __init__(self, run: Path, device: str | None = None) -> None:
        self.classifier, self.calibration = Classifier.load(run), Calibration.load(run)
        self.config, self._device = self.classifier.config, device

    def of_files(self, paths: Sequence[Path], top: int, team: Team | None) -> list[Prediction]:
        return list(self._predictions(map(str, paths), *self.score_files(paths, team), top))

    def of_pixels(self, images: Iterable[Pixels], top: int, team: Team | None) -> Iterator[Prediction]:
        """For images of the model's size, of which only a bounded number are held at once."""
        at_once, waiting = min(_IMAGES_AT_ONCE, _BYTES_AT_ONCE // (3 * self.config.image_size**2)) or 1, iter(images)
        while batch := [torch.tensor(pixels) for pixels in itertools.islice(waiting, at_once)]:
            logits, unfamiliar = self._score(batch, team, Progress(shown=False))
            yield from self._predictions([None] * len(batch), logits, unfamiliar, top)

    def score_files(self, paths: Sequence[Path], team: Team | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's own logits, and whether each image is unfamiliar."""
        for note in scale.warnings_for(paths, self.config.scale):
            say(note)
        store = ImageCache(paths, self.config.image_size, 0, self.config.scale)
        with Progress() as progress:
            return self._score(PhotoDataset(store, range(len(paths))), team, progress)

    def _score(self, images: Any, team: Team | None, progress: Progress) -> tuple[torch.Tensor, torch.Tensor]:
        model = _WithFamiliarity(self.classifier, self.calibration.familiarity)
        slice_size = max(1, min(32, _PIXELS_A_SLICE // self.config.image_size**2))
        if team:
            logits, unfamiliar = infer(model, images, slice_size, team, progress, "scoring")
        else:
            logits, unfamiliar = infer_here(model, images, slice_size, self._device, progress, "scoring")
        return logits, unfamiliar

    def _predictions(
        self, files: Iterable[str | None], logits: torch.Tensor, unfamiliar: torch.Tensor, top: int
    ) -> Iterator[Prediction]:
        names, calibration = self.config.names, self.calibration
        # Ranked by logits, since probabilities that round to 1 are ties.
        order = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
        ranks, chances = order.tolist(), calibration.probabilities(logits).gather(1, order).tolist()
        for row, (file, confidence) in enumerate(zip(files, calibration.confidence(logits).tolist(), strict=True)):
            chosen = (logits[row] > 0).nonzero()[:, 0].tolist() if self.config.multi_label else ranks[row][:1]
            labels = [names[at] for at in chosen]
            likeliest = [(names[at], chance) for at, chance in zip(ranks[row], chances[row], strict=True)]
            unsure = not confidence >= calibration.unsure_below
            strange = bool(unfamiliar[row]) if calibration.familiarity else None
            yield Prediction(file, ";".join(labels), confidence, labels, likeliest, unsure, strange)


class _WithFamiliarity(nn.Module):
    """Compares the features where they are computed, so that they are neither sent nor kept."""

    def __init__(self, classifier: Classifier, familiarity: Familiarity | None) -> None:
        super().__init__()
        self.scorer, self._familiarity = Scorer(classifier), familiarity

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits, features = self.scorer(images)
        if self._familiarity is None:
            return logits, logits.new_zeros(len(logits), dtype=torch.bool)
        return logits, self._familiarity.unfamiliar(features)


def predict(run: Path, paths: Sequence[Path], team: Team | None, device: str | None) -> list[tuple[str, float]]:
    """Each image's label and its confidence."""
    return [(each.label, each.confidence) for each in Predictor(run, device).of_files(paths, 1, team)]


def evaluate(run: Path, found: LabelledImages, team: Team | None, device: str | None) -> dict[str, Any]:
    predictor = Predictor(run, device)
    split = predictor.config.classes.encode(found)
    logits, _ = predictor.score_files(split.paths, team)
    ece = metrics.ece(predictor.calibration.logits(logits), torch.tensor(split.targets))
    return metrics.summarise(logits, split.targets, predictor.config.names) | {"ece": ece}
