"""Recognising a folder that is already divided into training, validation and test images."""

import re
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Self

from oxteam.errors import UserError, some


class Part(StrEnum):
    train = "training"
    val = "validation"
    test = "test"


USUAL_NAMES = {
    **dict.fromkeys(("train", "training"), Part.train),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Part.val),
    **dict.fromkeys(("test", "testing"), Part.test),
}
_WORDS = {
    **USUAL_NAMES,
    **dict.fromkeys(("trainval", "trn"), Part.train),
    **dict.fromkeys(("validate", "validating"), Part.val),
    **dict.fromkeys(("tests", "tst", "eval", "evaluation", "holdout"), Part.test),
}
_FILLER = re.compile(r"(data|sets?|images?|imgs?|photos?|pics?|split|dir|folder|files|samples)*$")
_UNLABELLED = re.compile(r"pred|unlabel|unsorted|infer|submission", re.IGNORECASE)
_CURE = "Give the folder of training images alone, and name the others with --val and --test."


@dataclass(frozen=True)
class Folder:
    path: Path
    images: list[Path]

    def children(self) -> dict[str, Self]:
        """What it holds that is, or has, an image."""
        found: dict[str, Self] = {}
        depth = len(self.path.parts)
        for image in self.images:
            if (name := image.parts[depth]) not in found:
                found[name] = type(self)(self.path / name, [])
            found[name].images.append(image)
        return found

    def subfolders(self) -> set[str]:
        depth = len(self.path.parts)
        return {image.parts[depth] for image in self.images if len(image.parts) > depth + 1}

    def unwrapped(self) -> Self:
        """Past the folders that unpacking an archive adds, as in seg_train/seg_train or train/images."""
        if len(children := self.children()) == 1 and self.subfolders():
            ((name, child),) = children.items()
            if name == self.path.name or _reading(name) or _FILLER.fullmatch(name.casefold()):
                return child.unwrapped()
        return self


@dataclass(frozen=True)
class Division:
    folders: dict[Part, Folder] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # whatever else has images
    notes: list[str] = field(default_factory=list)


def divide(root: Folder, nested: bool = False) -> Division:
    """By names alone. Those of one set differ only in the word for their part, as seg_train and seg_test do."""
    children = root.children()
    if len(children) == 1 and root.subfolders() and not _reading(*children):
        return inner if len((inner := divide(next(iter(children.values())), nested=True)).folders) > 1 else Division()
    readings = {name: reading for name in root.subfolders() if (reading := _reading(name))}
    stems = Counter(stem for _, stem in readings.values())
    stem = max(stems, key=lambda stem: (stems[stem], not stem, stem), default="")
    folders: dict[Part, Folder] = {}
    for part in Part:
        names = sorted(name for name, reading in readings.items() if reading == (part, stem))
        if len(usual := [name for name in names if name.casefold() in USUAL_NAMES]) > 1:
            raise UserError(f"{root.path} holds both {usual[0]} and {usual[1]}. Merge them, or move one away.")
        if len(usual or names) == 1:
            folders[part] = children.pop((usual or names)[0]).unwrapped()
    notes = []
    if nested or any(
        folder.path.parent != root.path or folder.path.name.casefold() not in USUAL_NAMES for folder in folders.values()
    ):
        roles = [f"{folder.path.relative_to(root.path)} holds the {part} images" for part, folder in folders.items()]
        notes.append(f"{root.path} is already divided: {', '.join(roles)}.")
    return Division(folders, sorted(children), notes)


def holds_classes(division: Division) -> bool:
    """Whether the class folders are inside the parts. A lone `train` beside `car` and `ship` is itself a class."""
    train = division.folders.get(Part.train)
    if train is None or not train.subfolders():
        return False
    return len(division.folders) > 1 or all(_UNLABELLED.search(name) for name in division.others)


def check_class_folders(root: Folder) -> list[str]:
    """Refuse folders that are parts of a set and not classes. Gives notes on those that may be."""
    children = root.children()
    readings = {name: reading for name in children if (reading := _reading(name))}
    inside = Counter(name for child in children.values() for name in child.subfolders())
    shared = sorted(name for name, times in inside.items() if times > 1)
    named = some(sorted(readings))
    if len(readings) > 1 and len(shared) > 1 and all(children[name].subfolders() & {*shared} for name in readings):
        raise UserError(f"{root.path} seems divided into parts ({named}), but which is which is not clear. {_CURE}")
    if len({part for part, _ in readings.values()}) > 1 and len({stem for _, stem in readings.values()}) == 1:
        if {name.casefold() for name in readings} != {"train", "test"}:
            raise UserError(
                f"{root.path} is divided into {named}, which have no class folders. "
                "Put each image in a folder named after its class, or pass a table of labels with --labels."
            )
        return [f"{named} are taken as classes. If they are parts of the set, pass a table of labels with --labels."]
    if len(shared) > 1:
        return [
            f"The classes are {some(sorted(children))}. The folders within them ({some(shared)}) are not classes. "
            f"If they should be: {_CURE[0].lower()}{_CURE[1:]}"
        ]
    return []


def _reading(name: str) -> tuple[Part, str] | None:
    """The part that a name such as seg_train, TestSet or val2017 speaks of, and the rest of its words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    words = [_FILLER.sub("", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    parts = {_WORDS[word] for word in words if word in _WORDS}
    if parts == {Part.train, Part.val}:
        parts = {Part.train}
    return (parts.pop(), " ".join(word for word in words if word and word not in _WORDS)) if len(parts) == 1 else None
