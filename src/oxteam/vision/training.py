"""`oxteam train`: from a checked setup to a finished run."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import count
from oxteam.report.progress import say
from oxteam.team.team import Team, handle_of
from oxteam.train.checkpoint import run_folder
from oxteam.train.checkpoint.run_folder import CHECKPOINT, REPORT, RESULT, RESULT_VERSION
from oxteam.train.result import describe_workers
from oxteam.vision import metrics, optimization, report
from oxteam.vision.classifier import Classifier
from oxteam.vision.data import problems
from oxteam.vision.data.splits import DataSplits
from oxteam.vision.finetune import FineTuner, FineTuneResult
from oxteam.vision.recipe import ClassifierRecipe, SavedRun, Tune
from oxteam.vision.run_setup import SKIPPED, ClassifierSetup, prepare_folder


def train(setup: ClassifierSetup, team: Team) -> dict[str, Any]:
    """Returns what it writes to result.json."""
    options, recipe, splits, out = setup.options, setup.recipe, setup.splits, setup.options.out
    weights_in_checkpoint = options.resume and recipe.tune == Tune.all and (out / CHECKPOINT).exists()
    classifier = Classifier.build(recipe, splits.classes, load_weights=not weights_in_checkpoint)
    recipe = replace(
        recipe,
        image_size=classifier.config.image_size,
        lr=recipe.lr or optimization.default_lr(recipe, classifier.network),
        weights=recipe.weights and str(Path(recipe.weights).absolute()),
    )
    with run_folder.locked(out), handle_of(team).cluster.leasing(say):
        prepare_folder(options)
        SavedRun(recipe, splits.fingerprint(), setup.encoding).write(out)
        _report_problems(splits, out)
        tuner = FineTuner(classifier, splits, recipe, options, team)
        if recipe.folds:
            from oxteam.vision.folds import CrossValidation  # scikit-learn takes a second to import

            folds = CrossValidation(replace(setup, recipe=recipe), classifier, team)
            if recipe.tune == Tune.head:
                tuner.features(splits.train.paths)  # once, across the whole team
            return folds.run()
        say(
            f"{len(splits.classes.labels)} classes: {count(len(splits.train), 'image')} to train on, "
            f"{len(splits.val):,} to validate, {len(splits.test):,} to test."
        )
        tuned = tuner.fit_with_validation()
        classifier.save(out)
        summary = _summarise(recipe, splits, tuned)
        storage.write_json(out / RESULT, summary)
        report.write(out / REPORT, summary, splits, tuned)
    return summary


def _report_problems(splits: DataSplits, out: Path) -> None:
    for note in splits.notes:
        say(note)
    if splits.skipped:
        problems.write(out / SKIPPED, splits.skipped)
    else:
        run_folder.discard(out, [SKIPPED])


def _summarise(recipe: ClassifierRecipe, splits: DataSplits, tuned: FineTuneResult) -> dict[str, Any]:
    result, names = tuned.result, splits.classes.names
    test = None if tuned.test_logits is None else metrics.summarise(tuned.test_logits, splits.test.targets, names)
    return {
        "version": RESULT_VERSION,
        "recipe": asdict(recipe) | {"precision": result.precision},
        "classes": names,
        "training_images": len(splits.train),
        "skipped": len(splits.skipped),
        "steps": len(result.losses),
        "epochs": len(result.history),
        "best_epoch": tuned.best_epoch,
        "stopped_early": result.stopped_early,
        "seconds": result.elapsed,
        "workers": describe_workers(result),
        "history": result.history,
        "val": metrics.summarise(tuned.val_logits, splits.val.targets, names),
        "test": test,
    }
