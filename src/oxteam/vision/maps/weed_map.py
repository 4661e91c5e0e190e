"""`oxteam predict --tile --map`: a table of each picture's tiles, and its overlay."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from oxteam import storage
from oxteam.errors import UserError, count
from oxteam.report.progress import Progress, say
from oxteam.tables import csv_text
from oxteam.team.team import Team
from oxteam.vision.data import images, scale
from oxteam.vision.data.images import Pixels, UnreadableImage
from oxteam.vision.data.levels import Levels, levels_of
from oxteam.vision.maps import tiles
from oxteam.vision.maps.files import MAX_TILE, OVERLAY, TABLE
from oxteam.vision.maps.overlay import Overlay, shown_labels
from oxteam.vision.maps.pictures import Picture, open_picture
from oxteam.vision.prediction import Predictor
from oxteam.vision.prediction_table import PredictionTable

_TILES_FOR_LEVELS = 200


@dataclass
class PictureMap:
    file: Path
    overlay: Overlay | None
    lines: list[str] = field(default_factory=list)  # of CSV
    areas: Counter[str] = field(default_factory=Counter)  # in pixels, by label
    tiles: Counter[str] = field(default_factory=Counter)
    area: int = 0  # that holds data

    def shares(self) -> Counter[str]:
        return Counter({label: area / self.area for label, area in self.areas.items()})

    def summary(self) -> list[tuple[str, ...]]:
        shares = self.shares().most_common()
        return [(str(self.file), label, str(self.tiles[label]), f"{share:.4f}") for label, share in shares]


class Mapper:
    """With a `folder`, each picture's table and overlay are written there."""

    def __init__(
        self, predictor: Predictor, side: int | None, top: int | None, folder: Path | None, team: Team | None
    ) -> None:
        self._predictor, self._folder, self._team = predictor, folder, team
        self._side = side or _usual_side(predictor)
        self._stems: set[str] = set()
        self.table = PredictionTable(predictor, top or 1)
        place = "file", "row", "column", "x", "y", "width", "height"
        self.header = csv_text([(*place, *self.table.header(), "geo_x", "geo_y")])

    def maps(self, files: Sequence[Path], skip_bad: bool) -> Iterator[PictureMap]:
        skipped = 0
        for file in files:
            try:
                with open_picture(file) as picture:
                    found = self._map(picture)
            except UnreadableImage as error:
                if not skip_bad:
                    raise UserError(f"Cannot read {file}: {error.cause}. Replace it, or pass --skip-bad.") from error
                say(f"Skipping {file}: {error.cause}.")
                skipped += 1
                continue
            self._write(found)
            yield found
        if skipped == len(files):
            raise UserError("No image is left. Replace those that were skipped.")

    def _map(self, picture: Picture) -> PictureMap:
        config, total = self._predictor.config, tiles.count_tiles(picture, self._side)
        overlay = Overlay(picture.size, config.names) if self._folder else None
        found, waiting = PictureMap(picture.path, overlay), deque[tiles.Tile]()
        levels: list[Levels | None] = []

        def inputs(progress: Progress) -> Iterator[Pixels]:
            for tile, raster in progress.track(picture.path.name, tiles.cut(picture, self._side), total):
                if tiles.holds_data(raster):
                    image = images.to_rgb(raster, config.scale)
                    if overlay:
                        overlay.draw(tile, image)
                    if len(levels) < _TILES_FOR_LEVELS:
                        levels.append(levels_of(raster))
                    waiting.append(tile)
                    yield images.squeezed(image, config.image_size)

        with Progress() as progress:
            for prediction in self._predictor.of_pixels(inputs(progress), self.table.top, self._team):
                tile, labels = waiting.popleft(), shown_labels(prediction)
                place = map(str, (picture.path, tile.row, tile.column, *tile.box))
                geo = (f"{value:.8f}" for value in middle) if (middle := picture.coordinates(tile.box)) else ("", "")
                found.lines.append(csv_text([(*place, *self.table.cells(prediction), *geo)]))
                found.area += (area := tile.cell.width * tile.cell.height)
                found.areas.update(dict.fromkeys(labels, area))
                found.tiles.update(labels)
                if overlay:
                    overlay.tint(tile, prediction)
        if empty := total - len(found.lines):
            say(f"{picture.path}: left out {empty:,} of {count(total, 'tile')}, which hold no data.")
        for note in scale.misfits({picture.path: _typical(levels)} if levels else {}, config.scale):
            say(note)
        return found

    def _write(self, found: PictureMap) -> None:
        if self._folder is None or found.overlay is None:
            return
        numbered = itertools.chain([found.file.stem], (f"{found.file.stem}-{n}" for n in itertools.count(2)))
        stem = next(stem for stem in numbered if stem.casefold() not in self._stems)
        self._stems.add(stem.casefold())
        table, overlay = self._folder / f"{stem}{TABLE}", self._folder / f"{stem}{OVERLAY}"
        storage.write_text(table, "".join([self.header, *found.lines]))
        found.overlay.save(overlay, found.shares())
        say(f"{found.file}: wrote {overlay} and {table}")


def _typical(levels: Sequence[Levels | None]) -> Levels | None:
    deep = [each for each in levels if each]
    if not deep:
        return None
    return Levels(median(each.low for each in deep), median(each.high for each in deep), deep[0].integer)


def _usual_side(predictor: Predictor) -> int:
    photo_side = predictor.calibration.photo_side
    side = min(photo_side or predictor.config.image_size, MAX_TILE)
    reason = "the training photographs" if photo_side else "the model's input"
    say(f"Cutting tiles of {side:,} pixels, the size of {reason}. --tile sets another size.")
    return side
