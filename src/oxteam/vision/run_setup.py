"""Checks `oxteam train`'s flags against the run's folder and the data. It needs no torch, so mistakes show at once."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from oxteam.errors import UserError
from oxteam.train.checkpoint import run_folder
from oxteam.train.checkpoint.run_folder import CHECKPOINT, MODEL, REPORT, RESULT, STEPS
from oxteam.train.core.sync_config import SyncConfig
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import DataSplits, read_splits, read_unsplit
from oxteam.vision.recipe import CACHE_MB, RECIPE, ClassifierRecipe, SavedRun

TIMM_CONFIG = "config.json"
CALIBRATION = "calibration.safetensors"
MISTAKES = "mistakes.csv"
SUSPECT_LABELS = "suspect_labels.csv"
PREDICTIONS = "predictions.csv"
SKIPPED = "skipped.csv"
_FREE_TO_CHANGE = ("epochs", "patience", "weights", "skip_bad")


@dataclass(frozen=True)
class ClassifierOptions:
    """The flags of one command. Unlike the recipe, they may change when the run is resumed."""

    out: Path
    resume: bool = False
    overwrite: bool = False
    max_steps: int | None = None
    cache_mb: int = CACHE_MB
    sync_config: SyncConfig = field(default_factory=SyncConfig)


@dataclass(frozen=True)
class ClassifierSetup:
    options: ClassifierOptions
    recipe: ClassifierRecipe
    splits: DataSplits
    encoding: str | None  # of the label tables


def prepare(sources: Sources, choices: Mapping[str, Any], options: ClassifierOptions) -> ClassifierSetup:
    """`choices` are the fields of the recipe that the user set."""
    out = options.out
    _check_folder(options)
    if not (options.resume and ((out / RECIPE).exists() or run_folder.holds_any(out, _run_files(out)))):
        recipe = ClassifierRecipe(**choices)
        return ClassifierSetup(options, recipe, _splits_for(recipe, sources), sources.encoding)

    # Until there is a checkpoint, a resume may change anything, such as a slice size that did not fit.
    begun = _has_checkpoint(out)
    saved = SavedRun.read(out)
    if begun:
        free = () if saved.recipe.folds else _FREE_TO_CHANGE
        run_folder.require_same_flags(out, asdict(saved.recipe), choices, free)
    recipe = replace(saved.recipe, **choices)
    sources = replace(sources, encoding=sources.encoding or saved.encoding)
    splits = _splits_for(recipe, sources, saved if begun else None)
    if begun and saved.fingerprint != splits.fingerprint():
        raise UserError(
            f"Cannot resume {out}: its training or validation images, or their labels, were not these. "
            "Give the same --labels and --val, or start a new run with another --out."
        )
    return ClassifierSetup(options, recipe, splits, sources.encoding)


def prepare_folder(options: ClassifierOptions) -> None:
    """Call with the folder locked: another run may have used it since it was checked."""
    _check_folder(options)
    if options.overwrite:
        run_folder.discard(options.out, _run_files(options.out))


def fold_file(out: Path, fold: int) -> Path:
    return out / f"fold-{fold + 1}.safetensors"


def _finished_folds(out: Path) -> list[str]:
    return [file.name for file in out.glob("fold-*.safetensors")]


def _run_files(out: Path) -> list[str]:
    folds = _finished_folds(out)
    of_folds = [*folds, PREDICTIONS] if folds else []
    return [CHECKPOINT, STEPS, MODEL, TIMM_CONFIG, CALIBRATION, RESULT, REPORT, MISTAKES, SUSPECT_LABELS, *of_folds]


def _has_checkpoint(out: Path) -> bool:
    return (out / CHECKPOINT).exists() or bool(_finished_folds(out))


def _splits_for(recipe: ClassifierRecipe, sources: Sources, resumed: SavedRun | None = None) -> DataSplits:
    if recipe.group_column and not (recipe.folds and sources.labels):
        raise UserError("--group-column names a column of the --labels table, for --folds. Pass both.")
    if not recipe.folds:
        return read_splits(sources, recipe.seed, recipe.skip_bad, recipe.multi_label, resumed)
    if sources.val or sources.test or recipe.patience:
        raise UserError(
            "--folds holds out its own images and trains for fixed epochs. Leave out --val, --test and --patience."
        )
    return read_unsplit(sources, recipe.group_column, recipe.skip_bad, recipe.multi_label, resumed)


def _check_folder(options: ClassifierOptions) -> None:
    out = options.out
    run_folder.check_usable(out, _run_files(out), options.resume, options.overwrite, _has_checkpoint(out))
