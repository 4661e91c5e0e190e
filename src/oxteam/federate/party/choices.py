"""What a party decides for itself, and how it says no."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from oxteam.errors import UserError


@dataclass(frozen=True)
class Party:
    """A party's data and its own choices.

    `data` is a path, a data frame or a dict of columns. `columns` limits which are used. `model` is "linear",
    "mlp", or a function (inputs, outputs) that makes a torch module. Its parts named in `personal` are never shared.
    """

    data: Any
    _: KW_ONLY
    columns: Sequence[str] = ()
    labels: bool = True
    model: Any = None
    personal: Sequence[str] = ()
    label_epsilon: float | str | None = None

    def __post_init__(self) -> None:
        for name in ("columns", "personal"):
            if isinstance(given := getattr(self, name), str):
                object.__setattr__(self, name, [part.strip() for part in given.split(",") if part.strip()])
        if self.label_epsilon not in (None, "off"):
            try:
                epsilon = float(self.label_epsilon or 0)
            except ValueError:
                epsilon = 0
            if not 0.01 <= epsilon < math.inf:
                raise UserError(f"--label-epsilon must be 0.01 or more, or off, not {self.label_epsilon!r}.")
            object.__setattr__(self, "label_epsilon", epsilon)
        if isinstance(self.model, str) and self.model not in ("linear", "mlp") and ":" not in self.model:
            raise UserError(f"--model must be linear, mlp or FILE.py:FUNCTION, not {self.model!r}.")

    @property
    def protection(self) -> float | None:
        return self.label_epsilon if isinstance(self.label_epsilon, float) else None

    def model_kind(self, default: str) -> str:
        if self.model is None:
            return default
        return str(self.model) if self.model in ("linear", "mlp") else "module"


class Refusal(UserError):
    """An error that the coordinator is told. Any other may quote a cell, and stays with the party."""

    def __init__(self, public: str, private: str = "") -> None:
        super().__init__(f"{public} {private}".strip())
        self.public = public
