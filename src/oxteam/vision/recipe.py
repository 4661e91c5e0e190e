"""The choices that decide what a run learns. They are kept with the run, so that a resume makes the same ones."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from oxteam import storage

RECIPE = "oxteam.json"
RECIPE_VERSION = 1
CACHE_MB = 256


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


class Precision(StrEnum):
    auto = "auto"
    full = "32"
    bf16 = "bf16"
    fp16 = "fp16"


@dataclass(frozen=True)
class ClassifierRecipe:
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
    precision: Precision = Precision.full
    lr: float | None = None
    seed: int = 0
    folds: int | None = None
    group_column: str | None = None
    skip_bad: bool = False
    multi_label: bool = False

    @property
    def has_weights(self) -> bool:
        """Whether the network starts from trained weights."""
        return self.pretrained or self.weights is not None


@dataclass(frozen=True)
class SavedRun:
    """A run's oxteam.json."""

    recipe: ClassifierRecipe
    fingerprint: str  # of its data
    encoding: str | None  # of its label tables, if the user named one
    scale: list[float] | None  # of its scientific images

    def write(self, run: Path) -> None:
        content = {"version": RECIPE_VERSION, "recipe": asdict(self.recipe), "data": self.fingerprint}
        content |= {"scale": self.scale} if self.scale else {}
        storage.write_json(run / RECIPE, content | ({"encoding": self.encoding} if self.encoding else {}))

    @classmethod
    def read(cls, run: Path) -> Self:
        saved = storage.read_json(run / RECIPE, RECIPE_VERSION)
        return cls(ClassifierRecipe(**saved["recipe"]), saved["data"], saved.get("encoding"), saved.get("scale"))
