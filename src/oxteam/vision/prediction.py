"""`oxteam predict` and `oxteam evaluate`: a finished run's answers for other images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oxteam.report.progress import Progress
from oxteam.team.team import Team
from oxteam.train.inference import infer, infer_here
from oxteam.vision import metrics
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.dataset import PhotoDataset
from oxteam.vision.data.labels import LabelledImages

_PIXELS_A_SLICE = 32 * 224 * 224


def predict(run: Path, paths: Sequence[Path], team: Team | None, device: str | None) -> list[tuple[str, float]]:
    """Each image's class, and the probability that the model gives it."""
    classifier = Classifier.load(run)
    confidences, answers = _logits(classifier, paths, team, device).softmax(1).max(1)
    return [(classifier.config.names[at], p) for at, p in zip(answers.tolist(), confidences.tolist(), strict=True)]


def evaluate(run: Path, found: LabelledImages, team: Team | None, device: str | None) -> dict[str, Any]:
    classifier = Classifier.load(run)
    split = classifier.config.classes.encode(found)
    return metrics.summarise(_logits(classifier, split.paths, team, device), split.targets, classifier.config.names)


def _logits(classifier: Classifier, paths: Sequence[Path], team: Team | None, device: str | None) -> Any:
    size = classifier.config.image_size
    images = PhotoDataset(ImageCache(paths, size, 0), range(len(paths)))
    slice_size = max(1, min(32, _PIXELS_A_SLICE // size**2))
    with Progress() as progress:
        if team:
            return infer(classifier, images, slice_size, team, progress, "scoring")
        return infer_here(classifier, images, slice_size, device, progress, "scoring")
