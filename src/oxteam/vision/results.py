"""What a finished or paused run leaves beside its model: result.json and the report."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.train.checkpoint.run_folder import REPORT, RESULT, RESULT_VERSION
from oxteam.train.result import describe_workers
from oxteam.vision import metrics, report
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.splits import DataSplits
from oxteam.vision.outcome import Outcome
from oxteam.vision.recipe import ClassifierRecipe


def write_results(
    out: Path, classifier: Classifier, recipe: ClassifierRecipe, splits: DataSplits, outcome: Outcome
) -> dict[str, Any]:
    """Call after the model is saved. Returns what it writes to result.json."""
    result, names = outcome.result, splits.classes.names
    summary = {
        "version": RESULT_VERSION,
        "recipe": asdict(recipe) | {"precision": result.precision},
        "classes": names,
        "training_images": len(splits.train),
        "skipped": len(splits.skipped),
        "steps": len(result.losses),
        "epochs": len(result.history),
        "best_epoch": outcome.best_epoch,
        "stopped_early": result.stopped_early,
        "paused": outcome.paused,
        "seconds": result.elapsed,
        "workers": describe_workers(result),
        "history": result.history,
        "val": metrics.summarise(outcome.val.logits, splits.val.targets, names),
        "test": outcome.test and metrics.summarise(outcome.test.logits, splits.test.targets, names),
    } | outcome.record
    storage.write_json(out / RESULT, summary)
    report.write(out / REPORT, summary, splits, outcome)
    return summary
