"""`oxteam.vision.train`: the command `oxteam train`, for notebooks and scripts."""

import math
import os
from contextlib import ExitStack
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from oxteam.errors import UserError, require_positive, some
from oxteam.team.team import Team, handle_of
from oxteam.train.core.sync_config import SyncConfig
from oxteam.train.driver.scaling import team_or_this_machine
from oxteam.vision import training
from oxteam.vision.data.sources import Sources
from oxteam.vision.model import Model, load
from oxteam.vision.recipe import CACHE_MB, Augment, ClassifierRecipe, ClassWeights, Mask, Precision
from oxteam.vision.run_setup import ClassifierOptions, prepare

PathLike = str | os.PathLike[str]

_NAMED: dict[str, type[StrEnum]] = {
    "mask": Mask,
    "augment": Augment,
    "class_weights": ClassWeights,
    "precision": Precision,
}
_COUNTS = ("image_size", "epochs", "patience", "batch_size", "slice_size")


def train(
    images: PathLike,
    *,
    out: PathLike,
    labels: PathLike | None = None,
    val: PathLike | None = None,
    test: PathLike | None = None,
    encoding: str | None = None,
    team: Team | str | None = None,
    processes: int | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    repeat: PathLike | None = None,
    max_steps: int | None = None,
    cache_mb: int = CACHE_MB,
    sync_every: int | Literal["auto"] = 1,
    compress: str | None = None,
    transport: str = "tls",
    **recipe: Any,
) -> Model | None:
    """Train a classifier, and return it as `load` does. With `folds` there is no one model, so this returns None.

    The keywords are the flags of `oxteam train`, with underscores: `time="8h"`, `model=`, `pretrained=False` and so on.
    Without `team`, it trains on this machine.
    """
    require_positive(max_steps=max_steps)
    if team is not None and (processes or device):
        raise UserError("processes and device are for this machine alone. Leave them out with team.")
    sync_config = SyncConfig(sync_every, compress, transport)
    options = ClassifierOptions(_path(out), resume, overwrite, max_steps, cache_mb, sync_config, _optional(repeat))
    sources = Sources(_path(images), _optional(labels), _optional(val), _optional(test), encoding)
    choices = _checked(recipe)
    with ExitStack() as stack:
        if team is not None:  # first, so that its status page shows the images being checked
            team = stack.enter_context(Team.connect(team) if isinstance(team, str) else team_or_this_machine(team))
            stack.enter_context(handle_of(team).showing(options.out))
        setup = prepare(sources, choices, options)
        training.train(setup, team or stack.enter_context(Team.local(processes, device=device)))
    return None if setup.recipe.folds else load(options.out)


def _path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _optional(path: PathLike | None) -> Path | None:
    return None if path is None else _path(path)


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """The checks that the command line makes as it parses its flags."""
    known = [field.name for field in fields(ClassifierRecipe)]
    if unknown := [name for name in given if name not in known]:
        raise UserError(f"train has no keyword {some(unknown)}. The choices of a recipe are {some(known, 30)}.")
    choices = {name: value for name, value in given.items() if value is not None}
    require_positive(**{name: choices.get(name) for name in _COUNTS})
    if not (isinstance(lr := choices.get("lr", 1), int | float) and 0 < lr < math.inf):
        raise UserError(f"lr must be a number above 0, not {lr!r}.")
    if not (isinstance(folds := choices.get("folds", 2), int) and folds >= 2):
        raise UserError(f"folds must be 2 or more, not {folds!r}.")
    for name in choices.keys() & _NAMED:
        if str(choices[name]) not in (values := [each.value for each in _NAMED[name]]):
            raise UserError(f"{name} must be one of {some(values)}, not {choices[name]!r}.")
        choices[name] = _NAMED[name](str(choices[name]))
    return choices | {name: str(choices[name]) for name in choices.keys() & {"model", "weights", "time", "tune"}}
