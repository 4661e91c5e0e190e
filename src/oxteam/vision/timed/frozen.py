"""The first stage of a timed run: the team computes frozen features, and a head is fitted on them."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch

from oxteam.report.progress import Progress
from oxteam.team.team import Team
from oxteam.train.inference import Inference
from oxteam.vision import linear_probe, metrics
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.dataset import PhotoDataset
from oxteam.vision.data.splits import Split
from oxteam.vision.feature_cache import FeatureCache
from oxteam.vision.recipe import Augment
from oxteam.vision.scores import Scorer
from oxteam.vision.timed.planner import SCORING_SLICE

_MOST_TURNED = 128
_FIRST_OF_EACH_CLASS = 2


def shuffled_rows(split: Split, seed: int) -> list[int]:
    """In an order of which any beginning is a fair sample, but that even a short one has every class."""
    rows, seen = random.Random(seed).sample(range(len(split)), len(split)), Counter[Any]()

    def comes_later(row: int) -> bool:
        seen[split.targets[row]] += 1
        return seen[split.targets[row]] > _FIRST_OF_EACH_CLASS

    return sorted(rows, key=comes_later)


class _WithTurnedCopies(PhotoDataset):
    """The store's images, and then each of the first `turned` by one, two or three quarters."""

    def __init__(self, store: ImageCache, images: int, turned: int) -> None:
        super().__init__(store, [*range(images), *range(turned)])
        self._images = images

    def __getitem__(self, row: int) -> torch.Tensor:
        image: torch.Tensor = super().__getitem__(row)
        return image if row < self._images else image.rot90(1 + row % 3).contiguous()


class FrozenStage:
    """Holds the team's workers, with `classifier` on them, until it is closed."""

    def __init__(self, classifier: Classifier, train: Split, val: Split, team: Team, precision: str) -> None:
        self.classifier, self._train, self._val = classifier, train, val
        self._paths, self._turned = [*val.paths, *train.paths], min(len(val), _MOST_TURNED)
        store = ImageCache(self._paths, classifier.config.image_size, 0, classifier.config.scale)
        dataset = _WithTurnedCopies(store, len(self._paths), self._turned)
        self._held = ExitStack()
        self._progress = Progress()
        self.inference = Inference(Scorer(classifier), dataset, SCORING_SLICE, team, self._progress, precision)

    def __enter__(self) -> Self:
        with ExitStack() as held:
            held.enter_context(self._progress)
            held.enter_context(self.inference)
            self._cache = FeatureCache(self.classifier, self.inference.precision, self._progress)
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def measure(self, seconds: float) -> float:
        """Images a second. The features that this computes are not computed again."""
        self._compute(range(len(self._paths)), "measuring the team", seconds)
        return self.inference.rows_per_second

    def features(self, most: int, seconds: float) -> torch.Tensor:
        """Of the first training images: as many, up to `most`, as are cached or can be computed in time."""
        fewest = len(self._val) + min(most, _FIRST_OF_EACH_CLASS * len(self.classifier.config.labels))
        paths = self._paths[: len(self._val) + most]
        missing = self._cache.missing(paths)
        self._compute(missing, "computing features", seconds, at_least=sum(row < fewest for row in missing))
        self._cache.save()
        known = self._cache.leading(paths)
        self._val_features = known[: len(self._val)]
        return known[len(self._val) :]

    def fit_head(self, features: torch.Tensor, loss: torch.nn.Module, penalty: float | None) -> tuple[float, float]:
        """Returns its penalty, which is chosen if None, and its accuracy on the validation images."""
        targets, val_targets = torch.tensor(self._train.targets[: len(features)]), torch.tensor(self._val.targets)
        penalty = linear_probe.fit_last_layer(
            self.classifier, (features, targets), (self._val_features, val_targets), loss, penalty
        )
        return penalty, metrics.accuracy(linear_probe.logits(self.classifier, self._val_features), val_targets)

    def augmentation(self) -> Augment:
        """`upright` if the head does clearly worse on turned photographs: they then have a right way up."""
        rows = range(len(self._paths), len(self._paths) + self._turned)
        turned = self.inference.outputs(rows, "trying turned images")[1]
        targets = torch.tensor(self._val.targets[: self._turned])
        before, after = (
            metrics.log_losses(linear_probe.logits(self.classifier, features), targets)
            for features in (self._val_features[: self._turned], turned)
        )
        harm = after - before
        is_clear = float(harm.mean()) > 2 * float(harm.std()) / math.sqrt(len(harm))
        return Augment.upright if is_clear and harm.mean() > 0.2 * before.mean() else Augment.overhead

    def _compute(self, rows: Sequence[int], title: str, seconds: float, at_least: int = 1) -> None:
        if rows:
            features = self.inference.outputs(rows, title, seconds, at_least)[1]
            paths: list[Path] = [self._paths[row] for row in rows[: len(features)]]
            self._cache.add(paths, features)
