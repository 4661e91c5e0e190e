"""Checks a request to train against the run's folder and the data. It needs no torch, so mistakes show at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.train import run_folder
from oxteam.train.run_folder import CHECKPOINT, MODEL, REPORT, RESULT, STEPS
from oxteam.vision.catalog import Catalog, Sources, read_catalog
from oxteam.vision.recipe import RECIPE, Recipe

TIMM_CONFIG = "config.json"
_WORTH_KEEPING = (CHECKPOINT, STEPS, MODEL, TIMM_CONFIG, RESULT, REPORT)


@dataclass(frozen=True)
class Request:
    """What to do this time, as against the recipe, which holds for the whole run."""

    out: Path
    resume: bool = False
    overwrite: bool = False
    max_steps: int | None = None
    cache_mb: int = 256


@dataclass(frozen=True)
class Plan:
    request: Request
    recipe: Recipe
    catalog: Catalog


def prepare(sources: Sources, choices: Mapping[str, Any], request: Request) -> Plan:
    """`choices` are the fields of the recipe that the user set."""
    out = request.out
    _check_folder(request)
    if not (request.resume and ((out / RECIPE).exists() or run_folder.holds_any(out, _WORTH_KEEPING))):
        recipe = Recipe(**choices)
        return Plan(request, recipe, read_catalog(sources, recipe.seed))

    # Until there is a checkpoint, a resume may change anything, such as a slice size that did not fit.
    begun = (out / CHECKPOINT).exists()
    recipe, fingerprint = Recipe.resumed(out, choices, must_agree=begun)
    catalog = read_catalog(sources, recipe.seed)
    if begun and fingerprint != catalog.fingerprint():
        raise UserError(
            f"Cannot resume {out}: its training or validation images, or their labels, were not these. "
            "Give the same --labels and --val, or start a new run with another --out."
        )
    return Plan(request, recipe, catalog)


def claim_folder(request: Request) -> None:
    """Call with the folder locked: another run may have used it since it was checked."""
    _check_folder(request)
    if request.overwrite:
        with storage.writing(request.out):
            for name in _WORTH_KEEPING:
                (request.out / name).unlink(missing_ok=True)


def _check_folder(request: Request) -> None:
    out = request.out
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder for the run.")
    if request.resume and request.overwrite:
        raise UserError("--resume carries a run on and --overwrite discards it. Pass one of them.")
    if request.overwrite or not run_folder.holds_any(out, _WORTH_KEEPING):
        return
    if not request.resume:
        raise UserError(
            f"{out} already holds a run. Pass --resume to carry it on, --overwrite to discard it, or another --out."
        )
    if (out / RESULT).exists() and not (out / CHECKPOINT).exists():
        raise UserError(f"Cannot resume {out}: it is finished, and its {CHECKPOINT} is gone. Use another --out.")
