"""Checks a request to train against the run's folder and the data. It needs no torch, so mistakes show at once."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from oxteam.errors import UserError
from oxteam.train.checkpoint import run_folder
from oxteam.train.checkpoint.run_folder import CHECKPOINT, MODEL, REPORT, RESULT, STEPS
from oxteam.train.core.sync_config import SyncConfig
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import Catalog, read_catalog, read_unsplit
from oxteam.vision.recipe import CACHE_MB, RECIPE, Recipe, SavedRun

TIMM_CONFIG = "config.json"
PREDICTIONS = "predictions.csv"
SKIPPED = "skipped.csv"
_FREE_TO_CHANGE = ("epochs", "patience", "weights", "skip_bad")


@dataclass(frozen=True)
class Request:
    """What to do this time, as against the recipe, which holds for the whole run."""

    out: Path
    resume: bool = False
    overwrite: bool = False
    max_steps: int | None = None
    cache_mb: int = CACHE_MB
    sync_config: SyncConfig = field(default_factory=SyncConfig)


@dataclass(frozen=True)
class Plan:
    request: Request
    recipe: Recipe
    catalog: Catalog
    encoding: str | None  # of the label tables


def prepare(sources: Sources, choices: Mapping[str, Any], request: Request) -> Plan:
    """`choices` are the fields of the recipe that the user set."""
    out = request.out
    _check_folder(request)
    if not (request.resume and ((out / RECIPE).exists() or run_folder.holds_any(out, _worth_keeping(out)))):
        recipe = Recipe(**choices)
        return Plan(request, recipe, _catalog_for(recipe, sources), sources.encoding)

    # Until there is a checkpoint, a resume may change anything, such as a slice size that did not fit.
    begun = _has_checkpoint(out)
    saved = SavedRun.read(out)
    if begun:
        run_folder.require_same_flags(
            out, asdict(saved.recipe), choices, free=() if saved.recipe.folds else _FREE_TO_CHANGE
        )
    recipe = replace(saved.recipe, **choices)
    sources = replace(sources, encoding=sources.encoding or saved.encoding)
    catalog = _catalog_for(recipe, sources)
    if begun and saved.fingerprint != catalog.fingerprint():
        raise UserError(
            f"Cannot resume {out}: its training or validation images, or their labels, were not these. "
            "Give the same --labels and --val, or start a new run with another --out."
        )
    return Plan(request, recipe, catalog, sources.encoding)


def claim_folder(request: Request) -> None:
    """Call with the folder locked: another run may have used it since it was checked."""
    _check_folder(request)
    if request.overwrite:
        run_folder.discard(request.out, _worth_keeping(request.out))


def fold_file(out: Path, fold: int) -> Path:
    return out / f"fold-{fold + 1}.safetensors"


def _finished_folds(out: Path) -> list[str]:
    return [file.name for file in out.glob("fold-*.safetensors")]


def _worth_keeping(out: Path) -> list[str]:
    folds = _finished_folds(out)
    return [CHECKPOINT, STEPS, MODEL, TIMM_CONFIG, RESULT, REPORT, *folds, *([PREDICTIONS] if folds else [])]


def _has_checkpoint(out: Path) -> bool:
    return (out / CHECKPOINT).exists() or bool(_finished_folds(out))


def _catalog_for(recipe: Recipe, sources: Sources) -> Catalog:
    if recipe.group_column and not (recipe.folds and sources.labels):
        raise UserError("--group-column names a column of the --labels table, for --folds. Pass both.")
    if not recipe.folds:
        return read_catalog(sources, recipe.seed, recipe.skip_bad)
    if sources.val or sources.test or recipe.patience:
        raise UserError(
            "--folds holds out its own images and trains for fixed epochs. Leave out --val, --test and --patience."
        )
    return read_unsplit(sources, recipe.group_column, recipe.skip_bad)


def _check_folder(request: Request) -> None:
    out = request.out
    run_folder.check_usable(out, _worth_keeping(out), request.resume, request.overwrite, _has_checkpoint(out))
