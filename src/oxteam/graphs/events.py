"""What every kind of input becomes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from oxteam.graphs.detector import Floats

if TYPE_CHECKING:
    from oxteam.graphs.trackml import Hits

Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

MAX_EDGES = 20_000_000  # of one file


@dataclass(frozen=True)
class Graph:
    """What the network sees at once."""

    x: Floats  # (nodes, 3)
    edge_index: Integers  # (2, edges)
    truth: Flags | None

    @property
    def edges(self) -> int:
        return int(self.edge_index.shape[1])


@dataclass(frozen=True)
class Event:
    """One file's hits and edges. Its `graphs` hold each edge once, and in the same order."""

    path: Path
    hit_ids: Integers
    whole: Graph  # of r, phi and z: in millimetres and radians if `from_hits`, and else as the file scaled them
    graphs: list[Graph]
    from_hits: bool
    particles: Integers | None = None  # by hit, 0 for noise
    built: dict[str, int] | None = None  # the counts behind the builder's efficiency
    hits: "Hits | None" = None

    @property
    def name(self) -> str:
        return stem(self.path)

    @property
    def collision(self) -> str:
        """HEP.TrkX keeps each sector of an event in a file of its own."""
        return re.sub(r"_g\d+$", "", self.name)


def stem(path: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem
