"""Finding the images in users' folders."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from oxteam.errors import UserError, some

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def list_images(folder: Path) -> list[Path]:
    """Every image under `folder`, in an order that is the same on every system."""
    if not folder.is_dir():
        problem = "is a file, not a folder" if folder.exists() else "does not exist"
        raise UserError(f"The image folder {folder} {problem}. Check the path.")
    found: list[Path] = []
    ancestors = {str(folder): {folder.resolve()}}
    for parent, subfolders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        above = ancestors.pop(parent)
        # A link back to a folder above would never end.
        targets = {name: Path(parent, name).resolve() for name in subfolders if not _is_hidden(name)}
        subfolders[:] = sorted(name for name, target in targets.items() if target not in above)
        ancestors |= {os.path.join(parent, name): above | {targets[name]} for name in subfolders}  # noqa: PTH118
        found += (Path(parent, name) for name in sorted(names) if is_image_name(name) and not _is_hidden(name))
    if not found:
        raise UserError(f"{folder} holds no images. oxteam looks for {some(SUFFIXES, len(SUFFIXES))}.")
    return found


def expand(paths: Iterable[Path]) -> list[Path]:
    """`paths`, with each folder replaced by its images."""
    files = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
        files += list_images(path) if path.is_dir() else [path]
    return files


class ImageFinder:
    """Finds the image that a table names, with or without its folder or extension, in any letter case."""

    def __init__(self, folder: Path) -> None:
        self._exact: dict[str, Path] = {}
        self._loose: dict[str, list[Path]] = {}
        for path in list_images(folder):
            relative = path.relative_to(folder).as_posix()
            self._exact[relative] = path
            whole, stemless = _fold(relative), _fold(relative).rpartition(".")[0]
            for key in {whole, stemless, whole.rpartition("/")[2], stemless.rpartition("/")[2]}:
                self._loose.setdefault(key, []).append(path)

    def find(self, name: str) -> list[Path]:
        """One path; or none; or several, if `name` is ambiguous."""
        if name in self._exact:
            return [self._exact[name]]
        parts = _fold(name).replace("\\", "/").split("/")
        for start in range(len(parts)):
            if matches := self._loose.get("/".join(parts[start:])):
                return matches
        return []


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _refuse(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.") from error
