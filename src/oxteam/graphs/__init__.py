"""Particle tracking with a graph network. docs/tracks.md describes it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oxteam.graphs.model_file import load
    from oxteam.graphs.network import InteractionNetwork, edge_loss

__all__ = ["InteractionNetwork", "edge_loss", "load"]

# Lazy, so that mistakes in the data show before torch is imported.
_MODULES = {"InteractionNetwork": "network", "edge_loss": "network", "load": "model_file"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
