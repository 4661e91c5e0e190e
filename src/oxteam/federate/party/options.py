"""A party's own options, and the error with which it refuses a job."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from oxteam.errors import UserError, require_positive
from oxteam.federate.job import MODELS
from oxteam.federate.net.wire import LARGEST_VALUE, Array
from oxteam.tables.encoding import check_encoding


@dataclass(frozen=True)
class Party:
    """A party's data and its own choices.

    `data` is a path, a data frame or a dict of columns. `columns` limits which are used. `model` is "linear",
    "mlp", "trees", or a function (inputs, outputs) that makes a torch module. Its parts named in `personal` are never
    shared. `encoding` is that of a text file that is not Unicode; by default, the one that the party trained with.
    """

    data: Any
    _: KW_ONLY
    columns: Sequence[str] = ()
    labels: bool = True
    model: Any = None
    personal: Sequence[str] = ()
    label_epsilon: float | str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        _split_names(self, "columns", "personal")
        check_encoding(self.encoding)
        if self.label_epsilon not in (None, "off"):
            try:
                epsilon = float(self.label_epsilon or 0)
            except ValueError:
                epsilon = 0
            if not 0.01 <= epsilon < math.inf:
                raise UserError(f"--label-epsilon must be 0.01 or more, or off, not {self.label_epsilon!r}.")
            object.__setattr__(self, "label_epsilon", epsilon)
        if isinstance(self.model, str) and self.model not in MODELS and ":" not in self.model:
            raise UserError(f"--model must be linear, mlp, trees or FILE.py:FUNCTION, not {self.model!r}.")

    @property
    def has_file(self) -> bool:
        return isinstance(self.data, str | os.PathLike)

    @property
    def protection(self) -> float | None:
        return self.label_epsilon if isinstance(self.label_epsilon, float) else None

    def model_kind(self, default: str) -> str:
        if self.model is None:
            return default
        return str(self.model) if self.model in MODELS else "module"


@dataclass(frozen=True)
class OwnModel:
    """A party with a torch module and any map-style dataset. `step(module, batch)` returns the loss.

    The module is trained in place, for `steps` batches between exchanges. Its trainable parameters are shared, but for
    those under the names in `personal`. Those in `by_id` have a row for each of `ids`, and only the rows of ids that
    every party has are shared.
    """

    module: Any
    dataset: Any
    _: KW_ONLY
    step: Callable[[Any, Any], Any]
    optimizer: Any = None
    personal: Sequence[str] = ()
    batch_size: int = 32
    steps: int | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    ids: Sequence[object] = ()
    by_id: Sequence[str] = ()

    def __post_init__(self) -> None:
        _split_names(self, "personal", "by_id")
        require_positive(batch_size=self.batch_size, steps=self.steps, **{"The dataset's length": len(self.dataset)})
        if bool(len(self.ids)) != bool(self.by_id) or len(set(map(str, self.ids))) < len(self.ids):
            raise UserError("Give ids, with none repeated, together with by_id, the parameters with a row for each.")


def as_party(data: Any, **defaults: Any) -> Party | OwnModel:
    """`defaults` are for the options that a `Party` has left as None."""
    if isinstance(data, OwnModel):
        return data
    party = data if isinstance(data, Party) else Party(data)
    return replace(party, **{name: value for name, value in defaults.items() if getattr(party, name) is None})


def _split_names(choices: object, *fields: str) -> None:
    for name in fields:
        if isinstance(given := getattr(choices, name), str):
            object.__setattr__(choices, name, [part.strip() for part in given.split(",") if part.strip()])


class Refusal(UserError):
    """An error whose `public` part is sent to the coordinator. Other errors may quote a cell, so they are not sent."""

    def __init__(self, public: str, private: str = "") -> None:
        super().__init__(f"{public} {private}".strip())
        self.public = public


def require_bounded(*arrays: Array) -> None:
    """Masks and compression would hide a NaN from the coordinator, so a party checks its own values."""
    if not all(np.abs(values).max(initial=0) <= LARGEST_VALUE for values in arrays):
        raise Refusal("Its update holds NaN or a huge number, and was not sent. Lower --lr, or check its module.")
