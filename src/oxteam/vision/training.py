"""`oxteam train`: from a checked setup to a finished run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from oxteam.errors import count
from oxteam.report.progress import say
from oxteam.report.run_status import Activity, RunState, current_or_unshown
from oxteam.team.system.limits import parse_duration, time_limit
from oxteam.team.team import Team, handle_of
from oxteam.train.checkpoint import run_folder
from oxteam.train.checkpoint.run_folder import CHECKPOINT
from oxteam.vision import linear_probe, optimization
from oxteam.vision.classifier import Classifier
from oxteam.vision.data import problems
from oxteam.vision.data.splits import DataSplits
from oxteam.vision.finetune import FineTuner
from oxteam.vision.recipe import Tune
from oxteam.vision.results import write_results
from oxteam.vision.run_setup import SKIPPED, ClassifierSetup, prepare_folder
from oxteam.vision.timed import backbone
from oxteam.vision.timed.deadline import Deadline
from oxteam.vision.timed.trainer import TimedTrainer


def train(setup: ClassifierSetup, team: Team) -> dict[str, Any]:
    """Returns what it writes to result.json."""
    weights = setup.recipe.weights and str(Path(setup.recipe.weights).absolute())
    setup = replace(setup, recipe=replace(setup.recipe, weights=weights))
    with handle_of(team).showing(setup.options.out) as shown:
        shown.model = "" if "model" in setup.undecided else setup.recipe.model
        shown.activity = Activity("getting the model")
        summary = _train_for_a_time(setup, team) if setup.recipe.time else _train_for_epochs(setup, team)
        shown.model = summary["recipe"]["model"]
        shown.end(RunState.stopped if summary.get("paused") else RunState.finished, _outcome(summary))
    return summary


def _outcome(summary: dict[str, Any]) -> str:
    if "folds" in summary:
        return f"Accuracy {summary['accuracy']['mean']:.4f}, the mean of {len(summary['folds'])} folds."
    parts = {"validation": summary["val"], "test": summary["test"]}
    figures = (
        f"{each['accuracy']:.4f} on {count(each['images'], f'{part} image')}" for part, each in parts.items() if each
    )
    return f"Accuracy {', and '.join(figures)}." + " It was paused; --resume goes on." * bool(summary["paused"])


def _train_for_a_time(setup: ClassifierSetup, team: Team) -> dict[str, Any]:
    seconds = None if setup.repeated else parse_duration(setup.recipe.time)
    deadline, out = Deadline(seconds or math.inf, setup.options.started, limit=time_limit()), setup.options.out
    if seconds:
        current_or_unshown().deadline = lambda: deadline.left + deadline.reserved
    start = None
    if not (setup.options.resume and (out / CHECKPOINT).exists()):
        # Built before the folder is touched, so that a wrong --model does not cost the run that --overwrite discards.
        if "model" in setup.undecided:
            setup = replace(setup, recipe=replace(setup.recipe, model=backbone.first_choice(setup.recipe, deadline)))
        start = backbone.build(setup.recipe, setup.splits, out, deadline)
    with _run_begun(setup, team):
        if setup.recipe.folds:
            from oxteam.vision.timed.folds import cross_validate  # scikit-learn takes a second to import

            summary = cross_validate(setup, team, deadline)
        else:
            trainer = TimedTrainer(setup, team, deadline)
            outcome = trainer.run(start)
            outcome.record["seconds"] = deadline.used
            summary = write_results(out, trainer.classifier, trainer.recipe, trainer.splits, outcome)
    if deadline.used > deadline.seconds:
        say(f"This took longer than --time {setup.recipe.time}, which is too short for these images on this team.")
    return summary


def _train_for_epochs(setup: ClassifierSetup, team: Team) -> dict[str, Any]:
    options, recipe, splits, out = setup.options, setup.recipe, setup.splits, setup.options.out
    weights_in_checkpoint = options.resume and recipe.tune != Tune.head and (out / CHECKPOINT).exists()
    classifier = Classifier.build(recipe, splits.classes, not weights_in_checkpoint, splits.scale, out)
    lr = recipe.lr or optimization.default_lr(recipe, classifier.network)
    setup = replace(setup, recipe=replace(recipe, image_size=classifier.config.image_size, lr=lr))
    tuner = FineTuner(classifier, splits, setup.recipe, options, team)
    tuner.freeze()  # refuses more blocks than there are, before the folder is touched
    with _run_begun(setup, team):
        classifier.save_start(out)
        if recipe.folds:
            from oxteam.vision.folds import CrossValidation  # scikit-learn takes a second to import

            folds = CrossValidation(setup, team)
            if recipe.tune == Tune.head:
                linear_probe.require_last_layer(classifier)
                tuner.features(splits.train.paths)  # once, across the whole team
            return folds.run(classifier)
        is_audited = recipe.tune != Tune.head and recipe.has_weights and not weights_in_checkpoint
        tuned = tuner.fit_with_validation(deepcopy(classifier) if is_audited else None)
        classifier.save(out)
        return write_results(out, classifier, setup.recipe, splits, tuned)


@contextmanager
def _run_begun(setup: ClassifierSetup, team: Team) -> Iterator[None]:
    """With the run's folder locked and its recipe written, and the team's workers held."""
    out, splits = setup.options.out, setup.splits
    with run_folder.locked(out), handle_of(team).cluster.leasing(say):
        prepare_folder(setup.options)
        setup.write_recipe(setup.recipe, setup.undecided)
        _report_problems(splits, out)
        if not setup.recipe.folds:
            say(
                f"{len(splits.classes.labels)} classes: {count(len(splits.train), 'image')} to train on, "
                f"{len(splits.val):,} to validate, {len(splits.test):,} to test."
            )
        yield


def _report_problems(splits: DataSplits, out: Path) -> None:
    for note in splits.notes:
        say(note)
    if splits.skipped:
        problems.write(out / SKIPPED, splits.skipped)
    else:
        run_folder.discard(out, [SKIPPED])
