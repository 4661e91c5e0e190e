"""The choices that decide what a run learns. They are kept with the run, so that a resume makes the same ones."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from oxteam import storage
from oxteam.train.checkpoint import run_folder

RECIPE = "oxteam.json"
RECIPE_VERSION = 1
CACHE_MB = 256
_FREE_TO_CHANGE = ("epochs", "patience", "weights", "skip_bad")


class Tune(StrEnum):
    all = "all"
    head = "head"


class Mask(StrEnum):
    hsv = "hsv"
    exg = "exg"


class Augment(StrEnum):
    overhead = "overhead"
    upright = "upright"
    none = "none"


class ClassWeights(StrEnum):
    none = "none"
    balanced = "balanced"


@dataclass(frozen=True)
class Recipe:
    """Named as the flags of `oxteam train` are. What is None is chosen to suit the model."""

    model: str = "resnet18"
    pretrained: bool = True
    weights: str | None = None
    tune: Tune = Tune.all
    image_size: int | None = None
    mask: Mask | None = None
    augment: Augment = Augment.overhead
    class_weights: ClassWeights = ClassWeights.none
    epochs: int | None = None
    patience: int | None = None
    batch_size: int = 64
    slice_size: int = 32
    lr: float | None = None
    seed: int = 0
    folds: int | None = None
    group_column: str | None = None
    skip_bad: bool = False

    @property
    def has_weights(self) -> bool:
        """Whether the network starts from trained weights."""
        return self.pretrained or self.weights is not None

    def save(self, run: Path, fingerprint: str) -> None:
        storage.write_json(run / RECIPE, {"version": RECIPE_VERSION, "recipe": asdict(self), "data": fingerprint})

    @classmethod
    def resumed(cls, run: Path, given: Mapping[str, Any], must_agree: bool) -> tuple[Self, str]:
        """The run's own recipe with the flags `given`, and its data's fingerprint."""
        saved = storage.read_json(run / RECIPE, RECIPE_VERSION)
        recipe = cls(**saved["recipe"])
        if must_agree:
            run_folder.require_same_flags(run, asdict(recipe), given, free=() if recipe.folds else _FREE_TO_CHANGE)
        return cls(**saved["recipe"] | dict(given)), saved["data"]
