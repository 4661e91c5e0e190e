"""What a federation is to do. The coordinator sets it, and each party checks it again and approves it."""

import math
import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from oxteam.errors import UserError, require_positive
from oxteam.tables.rows import LIBSVM_LABEL, column_key

PROTOCOL = 2
FORMAT_VERSION = 1  # of every file that a federation stores, but for the next
NEWEST_VERSION = 2  # of federation.json, and of a party's model that version 1 cannot describe
MODELS = ("linear", "mlp", "trees")
MAX_PARTIES = 200
StrPath = str | os.PathLike[str]
_NAME = re.compile(r"\w[\w.-]{0,63}")
_CHOICES = {
    "ids": ("auto", "text", "numbers"),
    "task": ("auto", "classes", "regression"),
    "split": ("any", "features", "samples"),
    "model": MODELS,
    "algorithm": ("auto", "sgd", "prox", "admm", "fedavg"),
    "compress": ("none", "loss-aware", "significance", "topk"),
    "quantise": ("auto", "none", "bf16", "int4"),
}


def party_name(file: StrPath) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", Path(file).stem)[:64]


@dataclass(frozen=True)
class FederationJob:
    """docs/federation.md explains each setting, under the name of its flag."""

    parties: tuple[str, ...]
    to: tuple[str, ...] = ()  # who gets the predictions, when the job is to score new rows
    describe: bool = False  # the job is only to summarise the columns
    version: int = NEWEST_VERSION  # 1: an earlier release began it, and its readings, labels' loss and figures stay
    # The tables.
    label_column: tuple[str, ...] = ()
    id_column: str | tuple[str, ...] | None = None
    ids: str = "auto"
    task: str = "auto"
    categorical: tuple[str, ...] = ()
    holdout: float | str = 0.2
    complete_rows: bool = False
    # The model, and how it is fitted.
    model: str = "linear"
    algorithm: str = "auto"
    l1: float | None = None
    l2: float | None = None
    lr: float | None = None
    proximal: float = 0.01
    rounds: int | None = None
    staleness: int | None = None
    quorum: int | None = None
    seed: int = 0
    compress: str = "none"
    compress_level: float | None = None
    quantise: str = "auto"
    # What may leave a party.
    split: str = "any"
    secure_aggregation: bool = False
    epsilon: float | None = None
    delta: float = 1e-6
    clip: float = 1.0
    label_range: tuple[float, ...] = ()
    min_count: int = 5

    @classmethod
    def of(cls, **settings: Any) -> Self:
        """From a user's arguments or from JSON."""
        if unknown := settings.keys() - {field.name for field in fields(cls)}:
            raise UserError(f"A federation has no setting {min(unknown)!r}. docs/federation.md lists them.")
        for name in ("parties", "to", "label_column", "categorical", "label_range"):
            if (given := settings.get(name)) is not None:
                settings[name] = (given,) if isinstance(given, str) else tuple(given)
        if not isinstance(key := settings.get("id_column"), str | None):
            settings["id_column"] = tuple(key) if len(key) > 1 else next(iter(key), None)
        return cls(**{name: value for name, value in settings.items() if value is not None})

    @classmethod
    def stored(cls, saved: dict[str, Any], **changes: Any) -> Self:
        return cls.of(**{"version": 1, "min_count": 1} | saved | changes)

    def __post_init__(self) -> None:
        self._check_parties()
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise UserError(f"--{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        require_positive(rounds=self.rounds, quorum=self.quorum, **{"--min-count": self.min_count})
        for name in ("l1", "l2", "proximal", "staleness", "seed", "lr", "compress_level", "epsilon", "delta", "clip"):
            above_zero = name in ("lr", "compress_level", "epsilon", "delta", "clip")
            number = getattr(self, name)
            fits = isinstance(number, int | float) and 0 <= number < math.inf and (number > 0 or not above_zero)
            if number is not None and not fits:
                flag = name.replace("_", "-")
                raise UserError(f"--{flag} must be {'above zero' if above_zero else 'zero or more'}, not {number!r}.")
        if not self.held_out_last and not (isinstance(self.holdout, int | float) and 0 <= self.holdout < 1):
            raise UserError(f"--holdout must be a share below 1, such as 0.2, or last:N, not {self.holdout!r}.")
        if self.label_range and not (len(self.label_range) == 2 and self.label_range[0] < self.label_range[1]):
            raise UserError("--label-range must be LOW,HIGH: two numbers, the lower first.")
        self._check_combinations()

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(map(column_key, self.label_column))) or [LIBSVM_LABEL]

    @property
    def id_columns(self) -> tuple[str, ...]:
        return (self.id_column,) if isinstance(self.id_column, str) else self.id_column or ()

    @property
    def codec(self) -> str:
        return self.quantise if self.quantise != "auto" else "none" if self.compress == "none" else "int4"

    @property
    def held_out_last(self) -> int:
        return int(found[1]) if (found := re.fullmatch(r"last:(\d+)", str(self.holdout))) else 0

    def strengths(self, rows: int, scale: float, noise: float = 1) -> tuple[float, float]:
        """L1 and L2, for labels that were divided by `scale` and are `noise` times as noisy as the true ones."""
        l1 = self.l1 / scale if self.l1 is not None else 1 / rows if self.algorithm == "prox" else 0
        return l1, noise / rows if self.l2 is None else self.l2

    def _check_parties(self) -> None:
        if not 1 <= len(self.parties) <= MAX_PARTIES:
            raise UserError(f"A federation has 1 to {MAX_PARTIES} parties, not {len(self.parties)}.")
        for at, name in enumerate(self.parties):
            if not _NAME.fullmatch(name):
                raise UserError(f"{name!r} cannot name a party. Use up to 64 letters, digits, _, - and dots.")
            if name.casefold() in map(str.casefold, self.parties[:at]):
                raise UserError(f"Two parties are named {name}. Give each a name of its own, as in NAME=FILE.")
        if strangers := set(self.to) - set(self.parties):
            raise UserError(f"--to names {min(strangers)}, which is not one of {', '.join(self.parties)}.")
        if self.quorum and self.quorum > len(self.parties):
            raise UserError(f"--quorum is {self.quorum}, but there are only {len(self.parties)} parties.")

    def _check_combinations(self) -> None:
        if self.l1 and self.algorithm in ("sgd", "fedavg"):
            raise UserError(
                f"--algorithm {self.algorithm} cannot make weights exactly zero. With --l1, use prox or admm."
            )
        if self.epsilon and (self.l1 or self.algorithm in ("prox", "admm")):
            raise UserError("--epsilon works with --algorithm fedavg or sgd, and without --l1.")
        if self.describe and (self.epsilon or self.secure_aggregation):
            raise UserError(
                "A description shows each site's own figures. Leave out --epsilon and --secure-aggregation."
            )
        if self.epsilon and self.model == "trees":
            raise UserError("--epsilon works with --model linear or mlp, and not with trees.")
        if self.version not in (1, NEWEST_VERSION) or (self.version == 1 and (self.describe or self.model == "trees")):
            raise UserError("An earlier release began this run. Begin a new one, with another --out.")
        if self.delta >= 1:
            raise UserError("--delta must be below 1, and should be below one over the number of rows.")
        if self.secure_aggregation and (self.quorum or len(self.parties)) < 3:
            raise UserError("--secure-aggregation needs three or more parties, in --quorum too: two can subtract.")
        if self.secure_aggregation and not self.compress == self.codec == "none":
            raise UserError(
                "--secure-aggregation cannot go with --compress or --quantise: masks cancel only if every party sends "
                "every weight, exactly. Leave one out."
            )
        if self.compress_level and self.compress == "none":
            raise UserError("--compress-level needs --compress.")
        if self.secure_aggregation and self.staleness:
            raise UserError("--secure-aggregation needs synchronous rounds. Leave out --staleness.")
