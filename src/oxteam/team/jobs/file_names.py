"""Creating a job's files under their own names, on systems that cannot hold every name."""

import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from oxteam import storage
from oxteam.errors import UserError

# Windows would refuse these, or silently write to a device, to a hidden stream, or under another name.
_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*\\\0-\x1f]|[. ]$|^(con|prn|aux|nul|(com|lpt)[1-9¹²³]) *(\.|$)', re.IGNORECASE)


def create(root: Path, folders: Iterable[str], is_executable: Mapping[str, bool]) -> None:
    """Empty files, by their names with forward slashes. `root` must be empty, so whatever exists is a namesake."""
    files, named = [*map(PurePosixPath, is_executable)], [*map(PurePosixPath, folders)]
    every = {*named, *(parent for path in (*files, *named) for parent in path.parents)} - {PurePosixPath()}
    for name in sorted({*every, *files}):
        if sys.platform == "win32" and _NOT_ON_WINDOWS.search(name.name):
            raise UserError(f"Windows cannot hold a file named {str(name)!r}. Rename it, or use another system.")
        with storage.writing(path := root / name):
            try:
                if name in every:
                    path.mkdir()
                else:
                    path.touch(0o777 if is_executable[str(name)] else 0o666, exist_ok=False)
            except FileExistsError:
                other = next((each.name for each in path.parent.iterdir() if each.samefile(path)), name.name)
                raise UserError(
                    f"{name} and {name.with_name(other)} would be one file here, as this disk does not tell their "
                    "names apart. Rename one, or use Linux."
                ) from None
