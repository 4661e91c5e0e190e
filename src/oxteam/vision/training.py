"""`oxteam train`: from a plan to a finished run."""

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
from oxteam.vision.data.splits import Catalog
from oxteam.vision.finetune import Learner, Learnt
from oxteam.vision.recipe import Recipe, SavedRun, Tune
from oxteam.vision.run_setup import SKIPPED, Plan, claim_folder


def train(plan: Plan, team: Team) -> dict[str, Any]:
    """Returns what it writes to result.json."""
    request, recipe, catalog, out = plan.request, plan.recipe, plan.catalog, plan.request.out
    weights_in_checkpoint = request.resume and recipe.tune == Tune.all and (out / CHECKPOINT).exists()
    classifier = Classifier.build(recipe, catalog.classes, load_weights=not weights_in_checkpoint)
    recipe = replace(
        recipe,
        image_size=classifier.card.image_size,
        lr=recipe.lr or optimization.default_lr(recipe, classifier.network),
        weights=recipe.weights and str(Path(recipe.weights).absolute()),
    )
    with run_folder.locked(out), handle_of(team).cluster.leasing(say):
        claim_folder(request)
        SavedRun(recipe, catalog.fingerprint(), plan.encoding).write(out)
        _tell_of_faults(catalog, out)
        learner = Learner(classifier, catalog, recipe, request, team)
        if recipe.folds:
            from oxteam.vision.folds import CrossValidation  # scikit-learn takes a second to import

            folds = CrossValidation(replace(plan, recipe=recipe), classifier, team)
            if recipe.tune == Tune.head:
                learner.features(catalog.train.paths)  # once, across the whole team
            return folds.run()
        _describe(catalog)
        learnt = learner.learn()
        classifier.save(out)
        summary = _summarise(recipe, catalog, learnt)
        storage.write_json(out / RESULT, summary)
        report.write(out / REPORT, summary, catalog, learnt)
    return summary


def _describe(catalog: Catalog) -> None:
    say(
        f"{len(catalog.classes.labels)} classes: {count(len(catalog.train), 'image')} to train on, "
        f"{len(catalog.val):,} to validate, {len(catalog.test):,} to test."
    )


def _tell_of_faults(catalog: Catalog, out: Path) -> None:
    for note in catalog.notes:
        say(note)
    if catalog.skipped:
        problems.write(out / SKIPPED, catalog.skipped)
    else:
        with storage.writing(out):
            (out / SKIPPED).unlink(missing_ok=True)


def _summarise(recipe: Recipe, catalog: Catalog, learnt: Learnt) -> dict[str, Any]:
    result, names = learnt.result, catalog.classes.names
    test = None if learnt.test_logits is None else metrics.summarise(learnt.test_logits, catalog.test.targets, names)
    return {
        "version": RESULT_VERSION,
        "recipe": asdict(recipe),
        "classes": names,
        "training_images": len(catalog.train),
        "skipped": len(catalog.skipped),
        "steps": len(result.losses),
        "epochs": len(result.history),
        "best_epoch": learnt.best_epoch,
        "stopped_early": result.stopped_early,
        "seconds": result.elapsed,
        "workers": describe_workers(result),
        "history": result.history,
        "val": metrics.summarise(learnt.val_logits, catalog.val.targets, names),
        "test": test,
    }
