"""The labelled images that a command was given, by their part in a run, with the bad ones found."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from oxteam.errors import UserError, count, some
from oxteam.vision.data.folders import ImageFinder, expand, list_images
from oxteam.vision.data.labels import LabelledImages, from_folders, from_table, meaning_of
from oxteam.vision.data.levels import Levels
from oxteam.vision.data.multi_label import join, parts_of
from oxteam.vision.data.problems import ImageProblem, ProblemKind, refuse, skipping
from oxteam.vision.data.split_folders import Folder, Part, check_class_folders, divide, holds_classes
from oxteam.vision.data.verify import scan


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
    levels: dict[Path, Levels | None] = field(default_factory=dict)  # of each image that is used
    digests: dict[Path, bytes] = field(default_factory=dict)


def for_training(
    sources: Sources, skip_bad: bool, group_column: str | None = None, multi_label: bool = False, resumed: bool = False
) -> LabelledData:
    """A `resumed` run keeps its classes, whatever they are called."""
    found = _read(sources, group_column, multi_label, ())
    if not resumed:
        for labelled in found.parts.values():
            _refuse_unsplit(
                labelled, found.parts[Part.train].distinct() if labelled is not found.parts[Part.train] else ()
            )
    return _verified(found, skip_bad)


def for_scoring(
    sources: Sources, skip_bad: bool, multi_label: bool = False, known: Collection[str] = ()
) -> LabelledData:
    """One part: of a folder that is already divided, the one that training did not use.

    `known` are the model's labels and class names.
    """
    found = _read(sources, None, multi_label, known)
    part = next(part for part in reversed(Part) if part in found.parts)
    notes = [f"Scoring the {part} images of {sources.images}."] if len(found.parts) > 1 else []
    return _verified(LabelledData({Part.test: found.parts[part]}, notes=notes + found.notes), skip_bad)


def for_predicting(
    paths: list[Path], skip_bad: bool, notes: list[str] | None = None
) -> tuple[list[Path], list[ImageProblem]]:
    """`notes` gets what was passed over."""
    files = expand(paths, notes)
    scanned = scan(files)
    if not skip_bad:
        refuse(scanned.unreadable)
    if not scanned.digests:
        raise UserError(f"No image is left. {skipping(scanned.unreadable)}")
    return [file for file in files if file in scanned.digests], scanned.unreadable


def _read(sources: Sources, group_column: str | None, multi_label: bool, known: Collection[str]) -> LabelledData:
    found = LabelledData({})
    # With a table, an image that was passed over is reported by its row.
    root = Folder(sources.images, list_images(sources.images, None if sources.labels else found.notes))
    given = {Part.train: sources.labels, Part.val: sources.val, Part.test: sources.test}
    has_tables = any(source and not source.is_dir() for source in given.values())
    finder = ImageFinder(root.path, root.images if has_tables else [])

    def read(part: Part, source: Path | Folder) -> None:
        train = found.parts.get(Part.train)
        classes = known or ({*train.distinct(), *train.names.values()} if train and multi_label else ())
        if isinstance(source, Path) and not source.is_dir():
            found.parts[part] = from_table(source, finder, group_column, sources.encoding, multi_label, classes)
            return
        folder = source if isinstance(source, Folder) else Folder(source, list_images(source, found.notes))
        folder = inner if (inner := folder.unwrapped()).subfolders() else folder
        found.parts[part] = from_folders(folder.path, folder.images, multi_label, classes)
        if part is Part.train:
            found.notes += check_class_folders(folder)

    division = divide(root)
    if sources.labels:
        read(Part.train, sources.labels)
        # A table that names the training images of a divided folder, and no others, needs no dividing.
        table = found.parts[Part.train]
        shares = {part: table.only(set(folder.images)) for part, folder in division.folders.items()}
        is_whole = sum(len(share.labels) for share in shares.values()) == len(table.labels)
        if Part.train in shares and shares[Part.train].labels and is_whole and not (sources.val or sources.test):
            found.parts = {part: share for part, share in shares.items() if share.labels}
            found.notes += division.notes if len(found.parts) > 1 else []
    elif holds_classes(division):
        if others := some(division.others):
            found.notes.insert(0, f"{root.path} is divided into training and other images, so {others} is not used.")
        for part, folder in division.folders.items():
            if part is Part.test and not folder.subfolders():
                found.notes.append(
                    f"{folder.path} has no class folders, so it is not scored. `oxteam predict` labels it."
                )
            elif not given[part]:
                read(part, folder)
        found.notes += division.notes
    else:
        read(Part.train, root)
    for part in (Part.val, Part.test):
        if source := given[part]:
            read(part, source)
    return found


def _refuse_unsplit(labelled: LabelledImages, classes: Collection[str]) -> None:
    if cells := [f'"{cell}"' for cell in labelled.unsplit if cell not in classes]:
        raise UserError(
            f"{labelled.source} gives some images several labels: {some(cells, 3)}. Pass --multi-label to learn them. "
            "If each is the name of one class, write it without that separator."
        )


def _verified(found: LabelledData, skip_bad: bool) -> LabelledData:
    parts = {part: found.parts[part] for part in Part if part in found.parts}
    scanned = scan(path for labelled in parts.values() for path in labelled.labels)
    digests, unreadable = scanned.digests, scanned.unreadable
    parts = {part: _with_copies_merged(labelled, digests) for part, labelled in parts.items()}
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
    notes = [*found.notes, *(note for each in parts.values() for note in each.notes)]
    notes += [skipping(problems)] if problems else []
    levels = {path: scanned.levels[path] for labelled in parts.values() for path in labelled.labels}
    return LabelledData(parts, problems, list(dict.fromkeys(notes)), levels, digests)


def _with_copies_merged(labelled: LabelledImages, digests: Mapping[Path, bytes]) -> LabelledImages:
    """With several labels an image, a picture that was copied into several class folders has all their labels."""
    if not (labelled.multi_label and labelled.source.is_dir()):
        return labelled
    first: dict[bytes | Path, Path] = {}
    labels: dict[Path, str] = {}
    for path, label in labelled.labels.items():
        original = first.setdefault(digests.get(path, path), path)
        labels[original] = join(parts_of(labels.get(original, "")) + parts_of(label))
    return replace(labelled, labels=labels)


def _conflicts(
    parts: Mapping[Part, LabelledImages], digests: Mapping[Path, bytes]
) -> tuple[set[bytes], list[ImageProblem]]:
    """Pictures that have several labels, under one name or as copies. Nobody can tell which is right."""
    names = {meaning_of(code): name for labelled in parts.values() for code, name in labelled.names.items()}
    meanings = {
        cell: {meaning_of(names.get(meaning_of(label), label)) for label in labelled.labels_in(cell)}
        for labelled in parts.values()
        for cell in set(labelled.labels.values())
    }
    first: dict[bytes, tuple[Path, str]] = {}
    disputed, found = set(), []
    for labelled in parts.values():
        for path, label in labelled.labels.items():
            if (digest := digests.get(path)) is not None:
                other, its_label = first.setdefault(digest, (path, label))
                if meanings[label] != meanings[its_label]:
                    twin = "elsewhere" if other == path else f"its copy {other}"
                    detail = f"labelled {label or 'nothing'}, and {twin} {its_label or 'nothing'}"
                    found.append(ImageProblem(ProblemKind.conflict, str(path), detail))
                    disputed.add(digest)
    return disputed, found


def _shared_with_training(
    parts: Mapping[Part, LabelledImages], part: Part, digests: Mapping[Path, bytes]
) -> dict[Path, Path]:
    """Training images, each with the same picture in `part`."""
    theirs = {digests[path]: path for path in parts[part].labels} if part in parts else {}
    return {path: theirs[digests[path]] for path in parts[Part.train].labels if digests[path] in theirs}
