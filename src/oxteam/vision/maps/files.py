"""The pictures that are to be mapped, and the names of what is written. It needs no torch, so mistakes show at once."""

from pathlib import Path

from oxteam import storage
from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.vision.data import problems
from oxteam.vision.data.folders import expand
from oxteam.vision.data.images import UnreadableImage
from oxteam.vision.maps.pictures import open_picture
from oxteam.vision.maps.tiles import count_tiles

TABLE, OVERLAY = "-tiles.csv", "-map.png"
MIN_TILE, MAX_TILE = 8, 8192


def for_mapping(paths: list[Path], side: int | None, folder: Path | None, skip_bad: bool) -> list[Path]:
    """The pictures whose headers can be read, without the overlays of earlier maps."""
    if side is not None and not MIN_TILE <= side <= MAX_TILE:
        raise UserError(f"--tile {side} is out of range. Give a tile's side in pixels, from {MIN_TILE} to {MAX_TILE}.")
    if folder is not None and folder.exists() and not folder.is_dir():
        raise UserError(f"--map {folder} is a file. Give a folder for the tables and overlays.")
    files, faults = [], []
    found = expand(paths, notes := list[str]())
    for note in notes:
        say(note)
    for file in found:
        if file.name.endswith(OVERLAY) and file.with_name(file.name.removesuffix(OVERLAY) + TABLE).exists():
            say(f"Passing over {file}, the overlay of an earlier map.")
            continue
        try:
            with open_picture(file) as picture:
                if side:
                    count_tiles(picture, side)
            files.append(file)
        except UnreadableImage as error:
            faults.append(problems.ImageProblem(problems.ProblemKind.unreadable, str(file), error.cause))
    if not skip_bad:
        problems.refuse(faults)
    if faults:
        say(problems.skipping(faults))
    if not files:
        raise UserError("No image is left. Give the pictures that are to be mapped.")
    if folder is not None:
        with storage.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    return files
