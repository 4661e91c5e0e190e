"""oxteam turns a small lab's mismatched computers into one machine-learning cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oxteam import federate, graphs, ops, random, vision
    from oxteam.errors import UserError
    from oxteam.kernels.kernel import kernel
    from oxteam.team.node.supervisor import join
    from oxteam.team.team import Team
    from oxteam.train.callbacks import Callback, EarlyStopping
    from oxteam.train.fit import fit
    from oxteam.train.result import Result

__all__ = [
    "Callback",
    "EarlyStopping",
    "Result",
    "Team",
    "UserError",
    "federate",
    "fit",
    "graphs",
    "join",
    "kernel",
    "ops",
    "random",
    "vision",
]

# Exports are lazy, so that `--help` and the team's own processes never import torch.
_MODULES = {
    "Callback": "oxteam.train.callbacks",
    "EarlyStopping": "oxteam.train.callbacks",
    "Result": "oxteam.train.result",
    "Team": "oxteam.team.team",
    "UserError": "oxteam.errors",
    "fit": "oxteam.train.fit",
    "join": "oxteam.team.node.supervisor",
    "kernel": "oxteam.kernels.kernel",
}


def __getattr__(name: str) -> Any:
    if name in ("federate", "graphs", "ops", "random", "vision"):
        return import_module(f"oxteam.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("oxteam")
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'oxteam' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
