"""Checks `oxteam train`'s flags against the run's folder and the data. It needs no torch, so mistakes show at once."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import Any

from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.team.system.limits import parse_duration
from oxteam.train.checkpoint import run_folder
from oxteam.train.checkpoint.run_folder import CHECKPOINT, EVENTS, FROZEN, MODEL, PREVIOUS, REPORT, RESULT, STEPS
from oxteam.train.core.sync_config import SyncConfig
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import DataSplits, read_splits, read_unsplit
from oxteam.vision.recipe import CACHE_MB, RECIPE, ClassifierRecipe, Precision, SavedRun
from oxteam.vision.timed.plan import PLAN, Plan

TIMM_CONFIG = "config.json"
CALIBRATION = "calibration.safetensors"
FEATURES = "features.safetensors"
MISTAKES = "mistakes.csv"
SUSPECT_LABELS = "suspect_labels.csv"
PREDICTIONS = "predictions.csv"
SKIPPED = "skipped.csv"
_FREE_TO_CHANGE = ("epochs", "patience", "weights", "skip_bad")
_NAMES_A_RECIPE = {"model", "weights", "tune", "epochs", "image_size", "lr"}
_CHOSEN_FOR_THE_TIME = frozenset({"model", "tune", "augment", "batch_size", "slice_size"})


@dataclass(frozen=True)
class ClassifierOptions:
    """The flags of one command. Unlike the recipe, they may change when the run is resumed."""

    out: Path
    resume: bool = False
    overwrite: bool = False
    max_steps: int | None = None
    cache_mb: int = CACHE_MB
    sync_config: SyncConfig = field(default_factory=SyncConfig)
    repeat: Path | None = None
    started: float = field(default_factory=monotonic)  # --time counts from here


@dataclass(frozen=True)
class ClassifierSetup:
    options: ClassifierOptions
    recipe: ClassifierRecipe
    splits: DataSplits
    encoding: str | None  # of the label tables
    undecided: frozenset[str] = frozenset()  # the fields of the recipe that a timed run is to choose
    repeated: Plan | None = None

    def write_recipe(self, recipe: ClassifierRecipe, undecided: Collection[str]) -> None:
        saved = SavedRun(recipe, self.splits.fingerprint(), self.encoding, self.splits.scale, tuple(sorted(undecided)))
        replace(saved, pictures=self.splits.pictures).write(self.options.out)


def prepare(sources: Sources, choices: Mapping[str, Any], options: ClassifierOptions) -> ClassifierSetup:
    """`choices` are the fields of the recipe that the user set."""
    out = options.out
    parse_duration(choices.get("time"))
    _check_folder(options)
    if options.resume and ((out / RECIPE).exists() or run_folder.holds_any(out, _run_files(out))):
        setup = _resumed(sources, choices, options)
        return setup if _has_checkpoint(out) or not options.repeat else _repeated(sources, choices, options)
    if options.repeat:
        return _repeated(sources, choices, options)
    recipe = ClassifierRecipe(**choices)
    splits = _splits_for(recipe, sources)
    if not (recipe.time or choices.keys() & _NAMES_A_RECIPE or not recipe.pretrained or options.max_steps):
        recipe = replace(recipe, time=_default_time(len(splits.train) * (recipe.folds or 1)))
        say(f"Training for up to {recipe.time}. For a better model, allow more with --time.")
    if not recipe.time:
        return ClassifierSetup(options, recipe, splits, sources.encoding)
    recipe = replace(recipe, precision=choices.get("precision", Precision.auto))
    return ClassifierSetup(options, recipe, splits, sources.encoding, _CHOSEN_FOR_THE_TIME.difference(choices))


def _default_time(images: int) -> str:
    """A minute for each 175 images, which lets two cores tune a few epochs."""
    return f"{min(max(math.ceil(images / 175), 2), 60)}m"


def _resumed(sources: Sources, choices: Mapping[str, Any], options: ClassifierOptions) -> ClassifierSetup:
    # Until there is a checkpoint, a resume may change anything, such as a slice size that did not fit.
    out, begun = options.out, _has_checkpoint(options.out)
    saved = SavedRun.read(out)
    if begun:
        free = [*(() if saved.recipe.folds else _FREE_TO_CHANGE), *(["time"] if saved.recipe.time else [])]
        if choices.get("precision") == Precision.auto:  # the same command again: it was settled at the start
            choices = {name: value for name, value in choices.items() if name != "precision"}
        run_folder.require_same_flags(out, asdict(saved.recipe), choices, free)
    recipe = replace(saved.recipe, **choices)
    sources = replace(sources, encoding=sources.encoding or saved.encoding)
    splits = _splits_for(recipe, sources, saved if begun else None)
    if begun and saved.fingerprint != splits.fingerprint():
        raise UserError(
            f"Cannot resume {out}: its training or validation images, or their labels, were not these. "
            "Give the same --labels and --val, or start a new run with another --out."
        )
    if begun:
        _require_same_pictures(saved, splits, f"Cannot resume {out}", "start a new run with another --out")
    plan = Plan.read(out) if (out / PLAN).exists() else None
    undecided = frozenset(saved.undecided).difference(choices)
    return ClassifierSetup(
        options, recipe, splits, sources.encoding, undecided, plan if plan and plan.is_repeat else None
    )


def _repeated(sources: Sources, choices: Mapping[str, Any], options: ClassifierOptions) -> ClassifierSetup:
    earlier = options.repeat
    assert earlier is not None
    if not (earlier / PLAN).is_file():
        raise UserError(f"--repeat {earlier} has no {PLAN}. Give the folder of a run that was trained with --time.")
    saved, plan = SavedRun.read(earlier), Plan.read(earlier)
    if other := [name for name, value in choices.items() if value != getattr(saved.recipe, name)]:
        raise UserError(f"--repeat takes the recipe from {earlier}. Leave out --{other[0].replace('_', '-')}.")
    sources = replace(sources, encoding=sources.encoding or saved.encoding)
    splits = _splits_for(saved.recipe, sources, saved)
    if saved.fingerprint != splits.fingerprint():
        raise UserError(
            f"Cannot repeat {earlier}: its training or validation images, or their labels, were not these. "
            "Give the same --labels and --val, or use --time in place of --repeat."
        )
    _require_same_pictures(saved, splits, f"Cannot repeat {earlier}", "use --time in place of --repeat")
    return ClassifierSetup(options, saved.recipe, splits, sources.encoding, repeated=plan)


def _require_same_pictures(saved: SavedRun, splits: DataSplits, refusal: str, cure: str) -> None:
    changed = [part for part, digest in splits.pictures.items() if saved.pictures.get(part, digest) != digest]
    if learnt := [part for part in changed if part != "test"]:
        raise UserError(
            f"{refusal}: its {' and '.join(learnt)} images have the same names, but their pictures have changed. "
            f"Put the earlier files back, or {cure}."
        )
    if changed:
        say("The test images have changed since that run began, so its test figures cannot be compared with these.")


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
    results = [MODEL, TIMM_CONFIG, CALIBRATION, RESULT, REPORT, MISTAKES, SUSPECT_LABELS]
    checkpoints = [CHECKPOINT, PREVIOUS, *run_folder.files_like(out, FROZEN)]
    return [*checkpoints, STEPS, *run_folder.files_like(out, EVENTS), PLAN, FEATURES, *results, *of_folds]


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
    took_no_step = (out / PLAN).exists() and not (out / STEPS).exists()  # so a resume only fits the same head again
    can_resume = _has_checkpoint(out) or took_no_step
    run_folder.check_usable(out, _run_files(out), options.resume, options.overwrite, can_resume)
