"""Training one model on data that its owners cannot share. See docs/federation.md."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from oxteam.errors import UserError, missing_extra

if TYPE_CHECKING:
    from oxteam.federate.coordinator.serve import Coordinator, serve
    from oxteam.federate.local import describe, predict, run
    from oxteam.federate.party.join import dry_run, join
    from oxteam.federate.party.options import OwnModel, Party

__all__ = ["Coordinator", "OwnModel", "Party", "describe", "dry_run", "join", "predict", "run", "serve"]

_MODULES = {
    "Coordinator": "coordinator.serve",
    "OwnModel": "party.options",
    "Party": "party.options",
    "describe": "local",
    "dry_run": "party.join",
    "join": "party.join",
    "predict": "local",
    "run": "local",
    "serve": "coordinator.serve",
}

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or it prints each failed handshake, which we report in words


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'oxteam.federate' has no attribute {name!r}")
    if not all(map(find_spec, ("grpc", "pyarrow", "Crypto", "dp_accounting"))):
        raise UserError(f"Federated training {missing_extra('federate')}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
