"""Classifying photographs: from a folder to a trained model, its report and its predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oxteam.vision.api import train
    from oxteam.vision.model import load

__all__ = ["load", "train"]

# Exports are lazy, so that the command line can read a recipe without importing torch.
_MODULES = {"load": "oxteam.vision.model", "train": "oxteam.vision.api"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'oxteam.vision' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
