"""What a finished or paused run leaves beside its model: its calibration, result.json, two tables and the report."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from oxteam import storage
from oxteam.train.checkpoint.run_folder import REPORT, RESULT, RESULT_VERSION, discard
from oxteam.train.result import describe_workers
from oxteam.vision import label_audit, metrics, mistakes, report
from oxteam.vision.calibration import Calibration
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.splits import DataSplits
from oxteam.vision.outcome import Outcome
from oxteam.vision.recipe import ClassifierRecipe
from oxteam.vision.run_setup import MISTAKES, SUSPECT_LABELS


def write_results(
    out: Path, classifier: Classifier, recipe: ClassifierRecipe, splits: DataSplits, outcome: Outcome
) -> dict[str, Any]:
    """Call after the model is saved. Returns what it writes to result.json."""
    result, names = outcome.result, splits.classes.names
    calibration = Calibration.fit(outcome.val, splits.val.targets, splits.val.paths)
    calibration.save(out)

    figures, ece, baseline, wrong = {}, {}, {}, {}
    for part, scores, split in (("test", outcome.test, splits.test), ("val", outcome.val, splits.val)):
        if scores is not None and len(split):
            figures[part] = metrics.summarise(scores.logits, split.targets, names)
            ece[part] = metrics.ece(calibration.logits(scores.logits), torch.tensor(split.targets))
            baseline[part] = metrics.baseline(splits.train.targets, split.targets)
            answers = mistakes.answers(scores.logits, split, names, calibration)
            wrong["validation" if part == "val" else part] = mistakes.among(answers)
    commonest = mistakes.label_text(metrics.commonest(splits.train.targets), names)
    mistakes.write(out / MISTAKES, wrong)
    audited = _audit_labels(out, splits, outcome)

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
        "calibration": calibration.describe(),
        "label_audit": {"images": len(audited), "suspects": sum(each.differs for each in audited)} if audited else None,
        "val": figures["val"],
        "test": figures.get("test"),
        "ece": {"val": ece["val"], "test": ece.get("test")},
        "baseline": {"label": commonest, "val": baseline["val"], "test": baseline.get("test")},
    } | outcome.record
    storage.write_json(out / RESULT, summary)
    report.write(out / REPORT, summary, result, wrong, audited, classifier.config.scale)
    return summary


def _audit_labels(out: Path, splits: DataSplits, outcome: Outcome) -> list[label_audit.AuditedLabel]:
    audited = []
    if outcome.frozen_features is not None:
        images = splits.train.select(outcome.frozen_rows)
        audited = label_audit.audit(outcome.frozen_features, images, splits.classes.names)
    if audited:
        label_audit.write(out / SUSPECT_LABELS, audited)
    else:
        discard(out, [SUSPECT_LABELS])
    return audited
