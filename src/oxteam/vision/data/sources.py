"""The labelled images that a command was given, by their part in a run, with the bad ones found."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from oxteam.errors import UserError, count, some
from oxteam.vision.data.folders import ImageFinder, expand, list_images
from oxteam.vision.data.labels import LabelledImages, from_folders, from_table, meaning_of
from oxteam.vision.data.problems import ImageProblem, ProblemKind, refuse, skipping
from oxteam.vision.data.verify import scan


class Part(StrEnum):
    train = "training"
    val = "validation"
    test = "test"


_FOLDER_NAMES = {
    **dict.fromkeys(("train", "training"), Part.train),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Part.val),
    **dict.fromkeys(("test", "testing"), Part.test),
}


@dataclass(frozen=True)
class Sources:
    """The paths that the user gave, and the encoding of those tables that are not Unicode."""

    images: Path
    labels: Path | None = None
    val: Path | None = None
    test: Path | None = None
    encoding: str | None = None


@dataclass
class LabelledData:
    parts: dict[Part, LabelledImages]
    skipped: list[ImageProblem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def for_training(sources: Sources, skip_bad: bool, group_column: str | None = None) -> LabelledData:
    return _verified(_read(sources, group_column), skip_bad)


def for_scoring(sources: Sources, skip_bad: bool) -> LabelledData:
    """One part: of a folder that is already divided, the one that training did not use."""
    found = _read(sources, None)
    part = next(part for part in reversed(Part) if part in found.parts)
    notes = [f"Scoring the {part} images of {sources.images}."] if len(found.parts) > 1 else []
    return _verified(LabelledData({Part.test: found.parts[part]}, notes=notes), skip_bad)


def for_predicting(paths: list[Path], skip_bad: bool) -> tuple[list[Path], list[ImageProblem]]:
    files = expand(paths)
    digests, unreadable = scan(files)
    if not skip_bad:
        refuse(unreadable)
    if not digests:
        raise UserError(f"No image is left. {skipping(unreadable)}")
    return [file for file in files if file in digests], unreadable


def _read(sources: Sources, group_column: str | None) -> LabelledData:
    root, paths = sources.images, list_images(sources.images)
    given = {Part.train: sources.labels, Part.val: sources.val, Part.test: sources.test}
    tables = {part: source for part, source in given.items() if source and not source.is_dir()}
    finder = ImageFinder(root, paths if tables else [])
    parts = {part: from_table(table, finder, group_column, sources.encoding) for part, table in tables.items()}
    found = LabelledData(parts)
    for part, source in given.items():
        if source and source.is_dir():
            found.parts[part] = from_folders(source, list_images(source))

    folders, others = _divided(root, paths)
    train_folder, train_paths = folders.get(Part.train, (root, []))
    has_classes = any(path.parent != train_folder for path in train_paths)
    if table := found.parts.get(Part.train):
        # A table that names the training images of a divided folder, and no others, needs no dividing.
        shares = {part: table.only(set(members)) for part, (_, members) in folders.items()}
        if Part.train in shares and shares[Part.train].labels and not (others or sources.val or sources.test):
            found.parts = {part: replace(share, faults=table.faults) for part, share in shares.items() if share.labels}
    elif has_classes and (len(folders) > 1 or not others):
        if others:
            found.notes.append(f"{root} is divided into training and other images, so {some(others)} is not used.")
        for part, (folder, members) in folders.items():
            if part is Part.test and all(path.parent == folder for path in members):
                found.notes.append(f"{folder} has no class folders, so it is not scored. `oxteam predict` labels it.")
            elif part not in found.parts:
                found.parts[part] = from_folders(folder, members)
    else:
        found.parts[Part.train] = from_folders(root, paths)
    return found


def _divided(root: Path, paths: list[Path]) -> tuple[dict[Part, tuple[Path, list[Path]]], list[str]]:
    """The folders train, val and test with their images, and the names of whatever else in `root` has images."""
    others: set[str] = set()
    folders: dict[Part, tuple[Path, list[Path]]] = {}
    depth = len(root.parts)
    for path in paths:
        name = path.parts[depth]
        if (part := _FOLDER_NAMES.get(name.casefold())) is None:
            others.add(name)
            continue
        if part not in folders:
            folders[part] = root / name, []
        elif folders[part][0].name != name:
            raise UserError(f"{root} holds both {folders[part][0].name} and {name}. Merge them, or move one away.")
        folders[part][1].append(path)
    return folders, sorted(others)


def _verified(found: LabelledData, skip_bad: bool) -> LabelledData:
    parts = {part: found.parts[part] for part in Part if part in found.parts}
    digests, unreadable = scan(path for labelled in parts.values() for path in labelled.labels)
    disputed, conflicts = _conflicts(parts, digests)
    usable = {path for path, digest in digests.items() if digest not in disputed}
    problems = [*unreadable, *dict.fromkeys(fault for each in parts.values() for fault in each.faults), *conflicts]
    parts = {part: labelled.only(usable) for part, labelled in parts.items()}

    if Part.train in parts:
        leaks = _shared_with_training(parts, Part.test, digests)
        for path, twin in leaks.items():
            detail = "it stands in both" if twin == path else f"a copy of {twin}"
            problems.append(ImageProblem(ProblemKind.leak, str(path), detail))
        parts[Part.train] = parts[Part.train].only(usable - leaks.keys())  # the test stays as it was given
        if shared := [path.name for path in _shared_with_training(parts, Part.val, digests)]:
            found.notes.append(
                f"{count(len(shared), 'image')} ({some(shared, 3)}) stand in both the training and the validation set, "
                "so the validation figures will flatter the model."
            )
    if not skip_bad:
        refuse(problems)
    for part, labelled in parts.items():
        if not labelled.labels:
            raise UserError(f"None of the {part} images is left. {skipping(problems)}")
    return LabelledData(parts, problems, [*found.notes, *([skipping(problems)] if problems else [])])


def _conflicts(
    parts: Mapping[Part, LabelledImages], digests: Mapping[Path, bytes]
) -> tuple[set[bytes], list[ImageProblem]]:
    """Pictures that have several labels, under one name or as copies. Nobody can tell which is right."""
    names = {meaning_of(code): name for labelled in parts.values() for code, name in labelled.names.items()}
    spellings = {label for labelled in parts.values() for label in labelled.labels.values()}
    meanings = {label: meaning_of(names.get(meaning_of(label), label)) for label in spellings}
    first: dict[bytes, tuple[Path, str]] = {}
    disputed, found = set(), []
    for labelled in parts.values():
        for path, label in labelled.labels.items():
            if (digest := digests.get(path)) is not None:
                other, its_label = first.setdefault(digest, (path, label))
                if meanings[label] != meanings[its_label]:
                    twin = "elsewhere" if other == path else f"its copy {other}"
                    detail = f"labelled {label}, and {twin} {its_label}"
                    found.append(ImageProblem(ProblemKind.conflict, str(path), detail))
                    disputed.add(digest)
    return disputed, found


def _shared_with_training(
    parts: Mapping[Part, LabelledImages], part: Part, digests: Mapping[Path, bytes]
) -> dict[Path, Path]:
    """Training images, each with the same picture in `part`."""
    theirs = {digests[path]: path for path in parts[part].labels} if part in parts else {}
    return {path: theirs[digests[path]] for path in parts[Part.train].labels if digests[path] in theirs}
