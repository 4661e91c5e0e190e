"""Reading a HEP.TrkX graph file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.errors import UserError, size_in_words, some
from oxteam.graphs.costs import FEATURES
from oxteam.graphs.events import MAX_EDGES, Event, Graph, Integers

_NEEDED = ("X", "Ro_rows", "Ro_cols", "Ri_rows", "Ri_cols")
_MAX_BYTES = 50 * MAX_EDGES


def read_graph(path: Path) -> Event:
    arrays = _arrays(path)
    if missing := [name for name in _NEEDED if name not in arrays]:
        raise UserError(f"{path} lacks {some(missing)}. A HEP.TrkX graph holds {some(_NEEDED)}, and y for its truth.")
    x, truth = arrays["X"], arrays.get("y")
    if x.ndim != 2 or x.shape[1] != FEATURES:
        raise UserError(f"{path}: X has the shape {x.shape}. It must be (nodes, {FEATURES}): r, phi and z.")
    with np.errstate(over="ignore"):
        x = x.astype(np.float32)
    if not (finite := np.isfinite(x).all(1)).all():
        raise UserError(f"{path}: node {finite.argmin()} has a NaN or infinite coordinate. Mend or remove it.")
    edges = arrays["Ro_rows"].size
    edge_index = np.stack([_ends(path, arrays, side, len(x), edges) for side in ("Ro", "Ri")])
    if truth is not None and (truth.size != edges or not np.isin(truth, (0, 1)).all()):
        raise UserError(f"{path}: y must hold a 0 or a 1 for each of the {edges:,} edges. Write the file again.")
    graph = Graph(x, edge_index, None if truth is None else truth.ravel() == 1)
    return Event(path, np.arange(len(x)), graph, [graph], from_hits=False)


def _ends(path: Path, arrays: dict[str, NDArray[Any]], side: str, nodes: int, edges: int) -> Integers:
    """The file holds an incidence matrix's entries: a row is a node, and a column an edge."""
    rows, columns = arrays[f"{side}_rows"].ravel(), arrays[f"{side}_cols"].ravel()
    order = columns.argsort()
    if len(rows) != edges or not np.array_equal(columns[order], np.arange(edges)):
        raise UserError(f"{path}: {side}_rows and {side}_cols must name each of the {edges:,} edges once, from 0.")
    ends = rows[order]
    if not (known := (ends >= 0) & (ends < nodes) & (ends == np.floor(ends))).all():
        raise UserError(
            f"{path}: edge {known.argmin()} names node {ends[known.argmin()]}, which does not exist: X has "
            f"{nodes:,} nodes, numbered from 0. Write the file again."
        )
    return ends.astype(np.int32)


def _arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name: f"{name}.npy" for name in (*_NEEDED, "y") if f"{name}.npy" in archive.namelist()}
            if sum(archive.getinfo(member).file_size for member in members.values()) > _MAX_BYTES:
                raise UserError(f"{path} unpacks to over {size_in_words(_MAX_BYTES)}, the limit. Cut it into sectors.")
            arrays = {name: np.load(archive.open(member), allow_pickle=False) for name, member in members.items()}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path} as a NumPy .npz file: {error}. Copy or write it again.") from error
    if odd := [name for name, array in arrays.items() if array.dtype.kind not in "biuf"]:
        raise UserError(f"{path}: {odd[0]} holds {arrays[odd[0]].dtype}, not numbers. Write the file again.")
    return arrays
