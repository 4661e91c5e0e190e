"""The choices that decide what a run learns, named as the flags of `oxteam tracks train` are."""

from dataclasses import dataclass

FINDER = "finder.safetensors"
MIN_PT = 0.9  # GeV, of the particles that the published measure counts


@dataclass(frozen=True)
class Cuts:
    phi_slope: float = 0.0006  # radians a millimetre of r: in TrackML's 2 T, about 0.5 GeV across the beam
    z0: float = 100.0  # mm from the centre, where the edge's line meets the beam
    sectors: int = 16  # in phi; each is halved by the direction in z


@dataclass(frozen=True)
class TrackingRecipe(Cuts):
    epochs: int = 30
    batch_size: int = 2
    lr: float = 2e-3
    seed: int = 0
    augment: bool = True
