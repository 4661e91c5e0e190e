"""The choices that decide what a run learns. They are kept with the run, so that a resume makes the same ones."""

import re
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

from oxteam import storage
from oxteam.errors import UserError
from oxteam.train.core.slice_size import DEFAULT_SLICE_SIZE, AtMost

RECIPE = "oxteam.json"
RECIPE_VERSION = 1
CACHE_MB = 256


class Tune(StrEnum):
    """Beside these, `last:N`."""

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
    tune: str = Tune.all
    image_size: int | None = None
    mask: Mask | None = None
    augment: Augment = Augment.overhead
    class_weights: ClassWeights = ClassWeights.none
    epochs: int | None = None
    patience: int | None = None
    batch_size: int = 64
    slice_size: int = DEFAULT_SLICE_SIZE
    precision: Precision = Precision.full
    lr: float | None = None
    seed: int = 0
    folds: int | None = None
    group_column: str | None = None
    skip_bad: bool = False
    multi_label: bool = False
    time: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"all|head|last:[1-9][0-9]{0,3}", self.tune):
            raise UserError(f"--tune must be all, head, or last:N with N blocks, such as last:4; not {self.tune!r}.")

    @property
    def last_blocks(self) -> int | None:
        """The N of `--tune last:N`."""
        return int(self.tune.removeprefix("last:")) if self.tune.startswith("last:") else None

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
    undecided: tuple[str, ...] = ()  # the fields of the recipe that a timed run has yet to choose
    pictures: dict[str, str] = field(default_factory=dict)  # see DataSplits; earlier releases stored none

    def write(self, run: Path) -> None:
        content = {"version": RECIPE_VERSION, "recipe": asdict(self.recipe), "data": self.fingerprint}
        content |= {"slice_size_is_a_limit": True} if isinstance(self.recipe.slice_size, AtMost) else {}
        content |= {"pictures": self.pictures} if self.pictures else {}
        content |= {"scale": self.scale} if self.scale else {}
        content |= {"undecided": self.undecided} if self.undecided else {}
        storage.write_json(run / RECIPE, content | ({"encoding": self.encoding} if self.encoding else {}))

    @classmethod
    def read(cls, run: Path) -> Self:
        saved = storage.read_json(run / RECIPE, RECIPE_VERSION)
        recipe, undecided = ClassifierRecipe(**saved["recipe"]), tuple(saved.get("undecided", ()))
        if saved.get("slice_size_is_a_limit"):
            recipe = replace(recipe, slice_size=AtMost(recipe.slice_size))
        return cls(
            recipe, saved["data"], saved.get("encoding"), saved.get("scale"), undecided, saved.get("pictures", {})
        )
