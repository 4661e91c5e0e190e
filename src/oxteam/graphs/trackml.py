"""Reading a TrackML event: its hits, and its truth and particles where those files lie beside them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.errors import UserError, some
from oxteam.graphs import detector
from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Integers
from oxteam.tables import Row, read_rows
from oxteam.tables.header import columns_named, find_header, row_wider_than

PART = re.compile(r"(?i)(?P<event>.*?)[-_]?(?P<part>hits|truth|particles|cells)\.(csv|tsv|txt)(\.gz)?")
_LARGEST_COORDINATE = 1e6  # a kilometre


@dataclass(frozen=True)
class Hits:
    ids: Integers
    positions: Floats  # (hits, 3): r, phi, z
    layers: Integers  # places in `detector.LAYERS`
    particles: Integers | None  # 0 for noise
    momenta: Floats | None  # of each hit's particle, across the beam, in GeV
    etas: Floats | None = None  # of each hit's particle


def sibling(path: Path, part: str) -> Path | None:
    """The file of the same event that holds `part`."""
    if not (own := PART.fullmatch(path.name)):
        return None
    for ending in (".csv", ".csv.gz"):  # first the usual names, as a folder may hold thousands of events
        if (usual := path.with_name(f"{own['event']}-{part}{ending}")).is_file():
            return usual
    wanted, others = (own["event"].lower(), part), (PART.fullmatch(file.name) for file in sorted(path.parent.iterdir()))
    return next((path.with_name(m[0]) for m in others if m and (m["event"].lower(), m["part"].lower()) == wanted), None)


def read_hits(path: Path, encoding: str | None = None) -> Hits:
    table = _NumericTable(path, ("hit_id", "x", "y", "z", "volume_id", "layer_id"), encoding)
    ids, (x, y, z) = table.ids("hit_id"), (table.numbers(name) for name in "xyz")
    volumes, numbers = table.whole_numbers("volume_id"), table.whole_numbers("layer_id")
    if ((layers := detector.layer_indices(volumes, numbers)) < 0).any():
        at = int(layers.argmin())
        raise table.error(at, f"the TrackML detector has no layer {numbers[at]} in volume {volumes[at]}")
    particles = momenta = etas = None
    if truth_file := sibling(path, "truth"):
        truth = _NumericTable(truth_file, ("hit_id", "particle_id"), encoding)
        rows = _rows_of(ids, truth.ids("hit_id"))
        if (rows < 0).any():
            raise UserError(f"{truth_file} lacks hit_id {some(ids[rows < 0].tolist())}. Use the truth of {path.name}.")
        particles = truth.whole_numbers("particle_id")[rows]
        if particles_file := sibling(path, "particles"):
            made = _NumericTable(particles_file, ("particle_id", "px", "py"), encoding, optional=("pz",))
            across = np.append(np.hypot(made.numbers("px"), made.numbers("py")), 0.0)  # the last is for noise
            momenta = across[rows := _rows_of(particles, made.whole_numbers("particle_id"))]
            if particles.any() and (rows < 0).all():
                raise UserError(f"{particles_file} has none of the particles of {truth_file.name}. Use that event's.")
            if made.has("pz"):
                etas = np.arcsinh(np.append(made.numbers("pz"), 0.0) / np.maximum(across, 1e-9))[rows]
    return Hits(ids, np.stack([np.hypot(x, y), np.arctan2(y, x), z], 1), layers, particles, momenta, etas)


def _rows_of(wanted: Integers, keys: Integers) -> Integers:
    """Where each of `wanted` stands in `keys`, or -1."""
    rows = dict(zip(keys.tolist(), range(len(keys)), strict=True))
    return np.array([rows.get(key, -1) for key in wanted.tolist()], dtype=np.int64)


class _NumericTable:
    """The `needed` columns of one file, with errors that name the line."""

    def __init__(
        self, path: Path, needed: tuple[str, ...], encoding: str | None, optional: tuple[str, ...] = ()
    ) -> None:
        rows = read_rows(path, encoding) or [Row(1, ())]
        self._path = path
        header, *self._rows = rows[find_header(rows, [[name] for name in needed]) :]
        self._columns = {name: columns_named(header, [name]) for name in needed}
        if missing := [name for name, columns in self._columns.items() if not columns]:
            raise UserError(
                f"{path} has no column {some(missing, 6)}. Its header must name {some(needed, 6)}, "
                f"and reads: {some(header.cells, 12) or 'nothing'}."
            )
        self._columns |= {name: columns for name in optional if (columns := columns_named(header, [name]))}
        if twice := [name for name, columns in self._columns.items() if len(columns) > 1]:
            raise UserError(f"{path} has two columns named {twice[0]}. Rename or remove one.")
        if wide := row_wider_than(header, self._rows):
            raise self.error(self._rows.index(wide), "it has more cells than the header, perhaps from a decimal comma")

    def has(self, name: str) -> bool:
        return name in self._columns

    def numbers(self, name: str) -> Floats:
        cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in self._cells(name)]
        if not any("." in cell for cell in cells):
            cells = [cell.replace(",", ".") for cell in cells]
        values = self._parse(name, cells, np.float64, "a number")
        if not (sane := abs(values) < _LARGEST_COORDINATE).all():
            at = int(sane.argmin())
            raise self.error(at, f"{name} is {cells[at]!r}, not a finite number below {_LARGEST_COORDINATE:,.0f}")
        return values

    def whole_numbers(self, name: str) -> NDArray[np.int64]:
        # Not through floats, and no 4.5E+15: particles' ids differ in their last digits.
        cells = [cell.removesuffix(".0") for cell in self._cells(name)]
        return self._parse(name, cells, np.int64, "a whole number written out in full")

    def ids(self, name: str) -> NDArray[np.int64]:
        values = self.whole_numbers(name)
        if len(repeats := np.setdiff1d(np.arange(len(values)), np.unique(values, return_index=True)[1])):
            raise self.error(repeats[0], f"{name} {values[repeats[0]]} occurs twice")
        return values

    def error(self, at: int, problem: str) -> UserError:
        return UserError(f"{self._path}, line {self._rows[at].line}: {problem}. Mend or remove that line.")

    def _cells(self, name: str) -> list[str]:
        (column,) = self._columns[name]
        return [row.cell(column) for row in self._rows]

    def _parse(self, name: str, cells: list[str], kind: Any, expected: str) -> NDArray[Any]:
        values, convert = np.empty(len(cells), kind), float if kind is np.float64 else int
        for at, cell in enumerate(cells):
            try:
                values[at] = convert(cell)
            except (ValueError, OverflowError):
                raise self.error(at, f"{name} is {cell[:40]!r}, not {expected}") from None
        return values
