"""The classes, and the images for training, validation and test."""

import hashlib
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from oxteam.errors import UserError, some
from oxteam.vision.data.labels import LabelledImages, meaning_of
from oxteam.vision.data.problems import ImageProblem
from oxteam.vision.data.sources import Part, Sources, for_training

VALIDATION_SHARE = 0.15
MAX_CLASSES = 10_000


@dataclass(frozen=True)
class Split:
    paths: list[Path]
    targets: list[Any]  # a class's number; or with several labels, a tuple with 0.0 or 1.0 for each class

    def __len__(self) -> int:
        return len(self.paths)

    def select(self, rows: list[int]) -> "Split":
        return Split([self.paths[row] for row in rows], [self.targets[row] for row in rows])


@dataclass(frozen=True)
class Classes:
    """In the order of the model's outputs. `names` are shown; they differ from `labels` where those are codes."""

    labels: list[str]
    names: list[str]
    multi_label: bool = False

    @classmethod
    def of(cls, found: LabelledImages) -> Self:
        present = sorted(set(found.labels.values()), key=_natural_order)
        if len(present) < 2:
            raise UserError(
                f"{found.source} has only one class ({some(present)}), and a classifier needs two or more. "
                "Add images of another class, such as plants that are not the weed."
            )
        if len(present) > MAX_CLASSES:
            raise UserError(
                f"{found.source} has {len(present):,} classes; the limit is {MAX_CLASSES:,}. Check the labels."
            )
        return cls(present, [found.names.get(label, label) for label in present])

    def encode(self, found: LabelledImages) -> Split:
        index: dict[str, int] = {}
        for spelling in (meaning_of, str):  # an exact match wins
            for known in (self.names, self.labels):
                index |= {spelling(label): at for at, label in enumerate(known)}
        targets = {label: index.get(label, index.get(meaning_of(label), -1)) for label in set(found.labels.values())}
        if unknown := sorted(label for label, target in targets.items() if target < 0):
            raise UserError(
                f"{found.source} has labels that the training images lack: {some(unknown)}. "
                f"The classes are {some(self.names, 12)}. Correct the labels, or remove those images."
            )
        return Split(list(found.labels), [targets[label] for label in found.labels.values()])


@dataclass(frozen=True)
class DataSplits:
    classes: Classes
    train: Split
    val: Split
    test: Split
    groups: list[str] | None = None  # of the training images
    skipped: list[ImageProblem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    scale: list[float] | None = None  # see ModelConfig

    def fingerprint(self) -> str:
        """Changes with the images that a run learns from and their labels, but not when their folder moves."""
        digest = hashlib.sha256(repr((self.classes.labels, self.groups)).encode())
        for split in (self.train, self.val):
            digest.update(repr(([path.name for path in split.paths], split.targets)).encode())
        return digest.hexdigest()


def read_splits(sources: Sources, seed: int, skip_bad: bool = False) -> DataSplits:
    found = for_training(sources, skip_bad)
    classes = Classes.of(found.parts[Part.train])
    encoded = {part: classes.encode(labelled) for part, labelled in found.parts.items()}
    train = encoded[Part.train]
    train, val = (train, encoded[Part.val]) if Part.val in encoded else stratify(train, seed)
    return DataSplits(classes, train, val, encoded.get(Part.test, Split([], [])), None, found.skipped, found.notes)


def read_unsplit(sources: Sources, group_column: str | None, skip_bad: bool) -> DataSplits:
    """All images but a folder of tests as training images, for cross-validation to divide."""
    found = for_training(sources, skip_bad, group_column)
    training = found.parts[Part.train]
    classes, nothing = Classes.of(training), Split([], [])
    train, val = classes.encode(training), classes.encode(found.parts[Part.val]) if Part.val in found.parts else nothing
    all_images = Split(train.paths + val.paths, train.targets + val.targets)
    if Part.test in found.parts:
        found.notes.append("The test folder is kept out of the folds.")
    groups = [training.groups[path] for path in all_images.paths] if group_column else None
    return DataSplits(classes, all_images, nothing, nothing, groups, found.skipped, found.notes)


def stratify(split: Split, seed: int) -> tuple[Split, Split]:
    """Hold the same share of each class out for validation. A class of one image stays in training."""
    sizes = Counter(split.targets)
    wanted = {target: max(1, round(VALIDATION_SHARE * size)) if size > 1 else 0 for target, size in sizes.items()}
    if not any(wanted.values()):
        raise UserError("Every class has one image, so none can be held out for validation. Check the labels.")
    draws = random.Random(seed)
    held_out = set()
    for row in sorted(range(len(split)), key=lambda _: draws.random()):
        if wanted[split.targets[row]]:
            wanted[split.targets[row]] -= 1
            held_out.add(row)
    return split.select([row for row in range(len(split)) if row not in held_out]), split.select(sorted(held_out))


def _natural_order(label: str) -> tuple[bool, int, str, str]:
    is_number = re.fullmatch(r"-?\d{1,18}", label) is not None
    return not is_number, int(label) if is_number else 0, label.casefold(), label
