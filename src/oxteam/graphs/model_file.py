"""A run's model.safetensors: the network's weights, and how its graphs were built."""

import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

import torch

from oxteam import storage
from oxteam.errors import UserError
from oxteam.graphs.finder import TrackFinder
from oxteam.graphs.network import InteractionNetwork
from oxteam.graphs.recipe import Cuts
from oxteam.train.checkpoint.run_folder import MODEL

_VERSION = 1
_KIND = "interaction network"


@dataclass(frozen=True)
class TrackingModel:
    network: InteractionNetwork
    cuts: Cuts
    from_hits: list[bool]  # the kinds of input that it learnt from
    finder: TrackFinder | None = None  # if it learnt from hits

    def save(self, run: Path) -> None:
        cuts = {field.name: asdict(self.cuts)[field.name] for field in fields(Cuts)}
        header = {"version": _VERSION, "kind": _KIND, "cuts": cuts, "from_hits": self.from_hits}
        if self.finder:  # in a file of its own, so that the network's stays as earlier releases read it
            header["finder"] = True
            self.finder.save(run)
        storage.write_tensors(run / MODEL, self.network.state_dict(), header)

    @classmethod
    def read(cls, run: Path, with_finder: bool = True) -> Self:
        if not (path := run if run.is_file() else run / MODEL).exists():
            raise UserError(f"{run} holds no {MODEL}. Give the --out folder of a finished `oxteam tracks train`.")
        weights, header = storage.read_tensors(path, _VERSION)
        if header.get("kind") != _KIND:
            raise UserError(f"{path} is not a tracking model. Give the --out folder of `oxteam tracks train`.")
        finder = TrackFinder.read(path.parent) if with_finder and header.get("finder") else None
        with torch.device("meta"):  # draws no random numbers
            network = InteractionNetwork()
        try:
            network.load_state_dict(weights, assign=True)
            return cls(network.eval(), Cuts(**header["cuts"]), header["from_hits"], finder)
        except (RuntimeError, KeyError, TypeError) as error:
            raise storage.damaged(path, error) from error


def load(run: str | os.PathLike[str]) -> InteractionNetwork:
    """The network that `oxteam tracks train` left in the folder `run`. It takes coordinates as HEP.TrkX scales them."""
    return TrackingModel.read(Path(run), with_finder=False).network
