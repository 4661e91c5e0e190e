"""Finding the images in users' folders."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from oxteam.errors import UserError, count, some

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".avif", ".heic", ".heif")
_OTHER_PICTURES = (
    *(".gif", ".jpe", ".jxl", ".jp2", ".j2k", ".ppm", ".pgm", ".pnm", ".tga", ".psd", ".exr", ".hif", ".dcm", ".fits"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".czi", ".nd2"),
    *(".mpo", ".apng", ".pcx", ".pbm", ".hdr", ".jpf", ".svs", ".ndpi", ".lif", ".lsm", ".pef", ".srw", ".raw"),
)
_CONVERT = "If they are pictures to be used, save them as JPEG, PNG or TIFF."
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def list_images(folder: Path, notes: list[str] | None = None) -> list[Path]:
    """Every image under `folder`, in an order that is the same on every system. `notes` gets what was passed over."""
    if not folder.is_dir():
        problem = "is a file, not a folder" if folder.exists() else "does not exist"
        raise UserError(f"The image folder {folder} {problem}. Check the path.")
    found: list[Path] = []
    others: list[Path] = []
    empty: list[Path] = []
    ancestors = {str(folder): {folder.resolve()}}
    for parent, subfolders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        above = ancestors.pop(parent)
        # A link back to a folder above would never end.
        targets = {name: Path(parent, name).resolve() for name in subfolders if not _is_hidden(name)}
        subfolders[:] = sorted(name for name, target in targets.items() if target not in above)
        ancestors |= {os.path.join(parent, name): above | {targets[name]} for name in subfolders}  # noqa: PTH118
        found += (Path(parent, name) for name in sorted(names) if is_image_name(name) and not _is_hidden(name))
        others += (Path(parent, name) for name in sorted(names) if not (is_image_name(name) or _is_hidden(name)))
        if Path(parent).parent == folder and not subfolders and all(map(_is_hidden, names)):
            empty.append(Path(parent).relative_to(folder))
    if not found:
        only = f", only {_kinds(others)}" if others else ""
        raise UserError(f"{folder} holds no images{only}. oxteam looks for {some(SUFFIXES, len(SUFFIXES))}.")
    if notes is not None and others:
        notes += _passed_over(folder, found, others)
    if notes is not None and empty:
        notes.append(f"In {folder}, these folders are empty, or all their files are hidden: {some(empty, 20)}.")
    return found


def _passed_over(root: Path, images: list[Path], others: list[Path]) -> list[str]:
    """A class that was saved in another format must not vanish unseen."""
    with_images = {above for parent in {image.parent for image in images} for above in (parent, *parent.parents)}
    lost: dict[Path, list[Path]] = {}
    pictures = []
    for file in others:
        if file.parent not in with_images:
            lost.setdefault(next(above for above in file.parents if above.parent in with_images), []).append(file)
        elif file.suffix.lower() in _OTHER_PICTURES:
            pictures.append(file)
    notes = []
    if lost:
        listed = [f"{folder.relative_to(root)} ({_kinds(files)})" for folder, files in lost.items()]
        notes.append(f"In {root}, every file of these folders was passed over: {some(listed, 20)}. {_CONVERT}")
    if pictures:
        names = [file.relative_to(root) for file in pictures]
        notes.append(
            f"In {root}, pictures in a format that oxteam does not read were passed over: {some(names, 3)}. {_CONVERT}"
        )
    return notes


def _kinds(files: list[Path]) -> str:
    return (
        f"{count(len(files), 'file')} with {some(sorted({file.suffix.lower() or 'no extension' for file in files}), 3)}"
    )


def expand(paths: Iterable[Path], notes: list[str] | None = None) -> list[Path]:
    """`paths`, with each folder replaced by its images."""
    files = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
        files += list_images(path, notes) if path.is_dir() else [path]
    return files


class ImageFinder:
    """Finds the image that a table names, with or without its folder or extension, in any letter case."""

    def __init__(self, folder: Path, paths: Iterable[Path]) -> None:
        self.folder = folder
        self._exact: dict[str, Path] = {}
        self._loose: dict[str, list[Path]] = {}
        self._subfolders: set[str] = set()
        for path in paths:
            relative = "/".join(path.parts[len(folder.parts) :])
            self._exact[relative] = path
            *above, name = _fold(relative).split("/")
            self._subfolders.update(above)
            stem = name.rpartition(".")[0]
            for start in range(len(above) + 1):
                for last in {name, stem, _as_number(stem)}:
                    self._loose.setdefault("/".join([*above[start:], last]), []).append(path)

    def find(self, name: str) -> list[Path]:
        """One path; or none; or several, if `name` is ambiguous."""
        if name in self._exact:
            return [self._exact[name]]
        *above, last = _fold(name).replace("\\", "/").split("/")
        for start in range(len(above) + 1):
            for spelling in (last, _as_number(last)):
                if matches := self._loose.get("/".join([*above[start:], spelling])):
                    return matches
            if start == len(above) - 1 and above[start] in self._subfolders:
                break  # that folder is here and lacks the image: a namesake elsewhere is another picture
        return []


def _as_number(stem: str) -> str:
    """As a spreadsheet or pandas rewrites 0012."""
    digits = stem.removesuffix(".0")
    return digits.lstrip("0") or "0" if digits.isdecimal() else stem


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS or name.lower() in ("thumbs.db", "desktop.ini")


def _refuse(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.") from error
