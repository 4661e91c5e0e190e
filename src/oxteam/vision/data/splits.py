"""The classes, and the images for training, validation and test."""

import hashlib
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from oxteam.errors import UserError, some
from oxteam.vision.data import scale as scales
from oxteam.vision.data.labels import LabelledImages, meaning_of
from oxteam.vision.data.multi_label import HINT
from oxteam.vision.data.problems import ImageProblem
from oxteam.vision.data.sources import LabelledData, Part, Sources, for_training
from oxteam.vision.recipe import SavedRun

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
        present = sorted(found.distinct(), key=_natural_order)
        if len(present) < 2:
            raise UserError(
                f"{found.source} has only one class ({some(present)}), and a classifier needs two or more. "
                "Add images of another class, such as plants that are not the weed."
            )
        if len(present) > MAX_CLASSES:
            raise UserError(
                f"{found.source} has {len(present):,} classes; the limit is {MAX_CLASSES:,}. Check the labels."
            )
        return cls(present, [found.names.get(label, label) for label in present], found.multi_label)

    def encode(self, found: LabelledImages) -> Split:
        index: dict[str, int] = {}
        for spelling in (meaning_of, str):  # an exact match wins
            for known in (self.names, self.labels):
                index |= {spelling(label): at for at, label in enumerate(known)}
        targets = {label: index.get(label, index.get(meaning_of(label), -1)) for label in found.distinct()}
        if unknown := sorted(label for label, target in targets.items() if target < 0):
            is_joined = any(label in found.unsplit for label in unknown)
            raise UserError(
                f"{found.source} has labels that the training images lack: {some(unknown)}. "
                f"The classes are {some(self.names, 12)}. Correct the labels, or remove those images"
                + (f"; {HINT}." if is_joined else ".")
            )
        encoded: dict[str, Any] = {}
        for cell in set(found.labels.values()):
            present = {targets[label] for label in found.labels_in(cell)}
            encoded[cell] = (
                tuple(float(at in present) for at in range(len(self.labels))) if self.multi_label else min(present)
            )
        return Split(list(found.labels), [encoded[cell] for cell in found.labels.values()])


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
    pictures: dict[str, str] = field(default_factory=dict)  # by part, a hash of its files' content

    def fingerprint(self) -> str:
        """Changes with the images that a run learns from and their labels, but not when their folder moves."""
        digest = hashlib.sha256(repr((self.classes.labels, self.groups)).encode())
        for split in (self.train, self.val):
            digest.update(repr(([path.name for path in split.paths], split.targets)).encode())
        return digest.hexdigest()


def read_splits(
    sources: Sources, seed: int, skip_bad: bool = False, multi_label: bool = False, resumed: SavedRun | None = None
) -> DataSplits:
    """A `resumed` run keeps its scale, and its classes whatever they are called."""
    found = for_training(sources, skip_bad, None, multi_label, resumed is not None)
    classes = Classes.of(found.parts[Part.train])
    encoded = {part: classes.encode(labelled) for part, labelled in found.parts.items()}
    train = encoded[Part.train]
    train, val = (train, encoded[Part.val]) if Part.val in encoded else stratify(train, seed)
    return _completed(DataSplits(classes, train, val, encoded.get(Part.test, Split([], []))), found, resumed)


def read_unsplit(
    sources: Sources,
    group_column: str | None,
    skip_bad: bool,
    multi_label: bool = False,
    resumed: SavedRun | None = None,
) -> DataSplits:
    """All images but a folder of tests as training images, for cross-validation to divide."""
    found = for_training(sources, skip_bad, group_column, multi_label, resumed is not None)
    training = found.parts[Part.train]
    classes, nothing = Classes.of(training), Split([], [])
    train, val = classes.encode(training), classes.encode(found.parts[Part.val]) if Part.val in found.parts else nothing
    all_images = Split(train.paths + val.paths, train.targets + val.targets)
    if Part.test in found.parts:
        found.notes.append("The test folder is kept out of the folds.")
    group_of = {path: group for labelled in found.parts.values() for path, group in labelled.groups.items()}
    groups = [group_of[path] for path in all_images.paths] if group_column else None
    return _completed(DataSplits(classes, all_images, nothing, nothing, groups), found, resumed)


def _completed(splits: DataSplits, found: LabelledData, resumed: SavedRun | None) -> DataSplits:
    scale = resumed.scale if resumed else scales.choose(found.levels[path] for path in splits.train.paths)
    notes = [*found.notes, *([scales.describe(scale)] if scale else []), *scales.misfits(found.levels, scale)]
    if splits.classes.multi_label and all(sum(target) == 1 for target in {*splits.train.targets, *splits.val.targets}):
        notes.append("Every image has exactly one label. Separate several with semicolons, or leave out --multi-label.")
    parts = {"training": splits.train.paths, "validation": splits.val.paths, "test": splits.test.paths}
    contents = {part: b"".join(found.digests[path] for path in paths) for part, paths in parts.items() if paths}
    pictures = {part: hashlib.sha256(content).hexdigest() for part, content in contents.items()}
    return replace(splits, skipped=found.skipped, notes=notes, scale=scale, pictures=pictures)


def strata(targets: Sequence[Any]) -> list[int]:
    """What to spread evenly: each image's class, or of several the rarest, or -1 if it has none."""
    if not targets or not isinstance(targets[0], tuple):
        return list(targets)
    sizes = [sum(column) for column in zip(*targets, strict=True)]
    rarest = {target: min(_present(target), key=sizes.__getitem__, default=-1) for target in set(targets)}
    return [rarest[target] for target in targets]


def _present(target: Any) -> list[int]:
    return [at for at, mark in enumerate(target) if mark] if isinstance(target, tuple) else [target]


def stratify(split: Split, seed: int) -> tuple[Split, Split]:
    """Hold the same share of each class out for validation. A class's last image stays in training."""
    stratum = strata(split.targets)
    wanted = {key: max(1, round(VALIDATION_SHARE * size)) if size > 1 else 0 for key, size in Counter(stratum).items()}
    left = Counter(at for target in split.targets for at in _present(target))
    draws = random.Random(seed)
    held_out = set()
    for row in sorted(range(len(split)), key=lambda _: draws.random()):
        present = _present(split.targets[row])
        if wanted[stratum[row]] and all(left[at] > 1 for at in present):
            wanted[stratum[row]] -= 1
            left.subtract(present)
            held_out.add(row)
    if not held_out:
        raise UserError("Every class has one image, so none can be held out for validation. Check the labels.")
    return split.select([row for row in range(len(split)) if row not in held_out]), split.select(sorted(held_out))


def _natural_order(label: str) -> tuple[bool, int, str, str]:
    is_number = re.fullmatch(r"-?\d{1,18}", label) is not None
    return not is_number, int(label) if is_number else 0, label.casefold(), label
