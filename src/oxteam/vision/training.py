"""`oxteam train`: from a checked setup to a finished run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from oxteam.errors import count
from oxteam.report.progress import say
from oxteam.team.team import Team, handle_of
from oxteam.train.checkpoint import run_folder
from oxteam.train.checkpoint.run_folder import CHECKPOINT
from oxteam.vision import optimization
from oxteam.vision.classifier import Classifier
from oxteam.vision.data import problems
from oxteam.vision.data.splits import DataSplits
from oxteam.vision.finetune import FineTuner
from oxteam.vision.recipe import SavedRun, Tune
from oxteam.vision.results import write_results
from oxteam.vision.run_setup import SKIPPED, ClassifierSetup, prepare_folder


def train(setup: ClassifierSetup, team: Team) -> dict[str, Any]:
    """Returns what it writes to result.json."""
    options, recipe, splits, out = setup.options, setup.recipe, setup.splits, setup.options.out
    weights_in_checkpoint = options.resume and recipe.tune == Tune.all and (out / CHECKPOINT).exists()
    classifier = Classifier.build(recipe, splits.classes, not weights_in_checkpoint, splits.scale, out)
    recipe = replace(
        recipe,
        image_size=classifier.config.image_size,
        lr=recipe.lr or optimization.default_lr(recipe, classifier.network),
        weights=recipe.weights and str(Path(recipe.weights).absolute()),
    )
    with run_folder.locked(out), handle_of(team).cluster.leasing(say):
        prepare_folder(options)
        SavedRun(recipe, splits.fingerprint(), setup.encoding, splits.scale).write(out)
        classifier.save_start(out)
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
        return write_results(out, classifier, recipe, splits, tuned)


def _report_problems(splits: DataSplits, out: Path) -> None:
    for note in splits.notes:
        say(note)
    if splits.skipped:
        problems.write(out / SKIPPED, splits.skipped)
    else:
        run_folder.discard(out, [SKIPPED])
