"""Cross-validation. A whole fold goes to one worker, so no gradient crosses the network."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import asdict, replace
from statistics import fmean, stdev
from typing import Any

import torch
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from oxteam import storage
from oxteam.errors import NoWorkerLeft, UserError
from oxteam.report.progress import say
from oxteam.report.run_status import Activity, RunState, RunStatus, current_or_unshown
from oxteam.tables import csv_text
from oxteam.team.system import resources
from oxteam.team.team import Team, handle_of, one_worker_of
from oxteam.train.callbacks import Run
from oxteam.train.checkpoint.run_folder import REPORT, RESULT, RESULT_VERSION
from oxteam.vision import metrics, mistakes, report
from oxteam.vision.calibration import Calibration
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.splits import DataSplits, Split
from oxteam.vision.finetune import FineTuner
from oxteam.vision.run_setup import MISTAKES, PREDICTIONS, ClassifierSetup, fold_file

FOLD_VERSION = 1


def held_out_rows(targets: Sequence[Any], groups: Sequence[str] | None, folds: int, seed: int) -> list[list[int]]:
    """Each fold's rows. Classes are spread evenly, and a group is never split."""
    if groups is not None and len(set(groups)) < folds:
        raise UserError(f"There are only {len(set(groups))} groups, too few for {folds} folds. Use fewer --folds.")
    splitter_class = StratifiedKFold if groups is None else StratifiedGroupKFold
    splitter = splitter_class(folds, shuffle=True, random_state=seed % 2**32)
    strata = _rarest_labels(targets) if isinstance(targets[0], tuple) else targets
    try:
        rows = [held_out.tolist() for _, held_out in splitter.split(strata, strata, groups)]
    except ValueError as error:
        raise UserError(f"Cannot make {folds} folds: {error} Use fewer --folds.") from error
    if not all(rows):
        raise UserError(f"The groups are too uneven for {folds} folds: one would be empty. Use fewer --folds.")
    return rows


def _rarest_labels(targets: Sequence[tuple[float, ...]]) -> list[int]:
    """Each image's rarest label, or -1 if it has none. Most sets of labels are too rare to be spread evenly."""
    labelled = torch.tensor(targets).bool()
    rarest = torch.where(labelled, labelled.sum(0), len(targets) + 1).argmin(1)
    return torch.where(labelled.any(1), rarest, -1).tolist()


class _FoldCancelled(Exception):
    """Another worker has finished this fold, or the run is ending."""


class CrossValidation:
    """Once every fold has started, an idle worker repeats one that is still running, and the first to finish counts."""

    def __init__(self, setup: ClassifierSetup, team: Team) -> None:
        assert setup.recipe.folds is not None
        self.setup, self._team = setup, team
        splits, out = setup.splits, setup.options.out
        self._rows = held_out_rows(splits.train.targets, splits.groups, setup.recipe.folds, setup.recipe.seed)
        self._workers_on: list[set[str]] = [set() for _ in self._rows]
        self._done: dict[int, tuple[torch.Tensor, str]] = {}
        for fold in range(len(self._rows)):
            if fold_file(out, fold).exists():
                tensors, header = storage.read_tensors(fold_file(out, fold), FOLD_VERSION)
                self._done[fold] = tensors["logits"], header["worker"]
        self._lock, self._ending = threading.Lock(), threading.Event()
        self._shown = current_or_unshown()

    def run_in_turn(self, train: Callable[[DataSplits, int], torch.Tensor]) -> dict[str, Any]:
        """Each fold on the whole team. `train` takes a fold's splits and the folds left, and gives its test logits."""
        waiting = [fold for fold in range(len(self._rows)) if fold not in self._done]
        for at, fold in enumerate(waiting):
            with self._showing(fold, "the team") as shown:
                self._finish(fold, "the team", train(self._splits(fold), len(waiting) - at), shown)
        return self._write()

    def run(self, start: Classifier) -> dict[str, Any]:
        self._start = start
        team = handle_of(self._team)
        if team.local and not team.local.fixed_size:
            team.local.grow_to(1 if resources.may_have_gpu() else min(len(self._rows), max(1, resources.cores() // 4)))
        while len(self._done) < len(self._rows):
            workers, before = [worker.name for worker in team.granted()], len(self._done)
            with ThreadPoolExecutor(max(1, len(workers))) as threads:
                try:
                    losses = list(threads.map(self._work, workers))
                except BaseException:
                    self._ending.set()
                    raise
            if len(self._done) == before:
                raise next(filter(None, losses), UserError("The team has no workers. Run `oxteam join` on a machine."))
        return self._write()

    def _work(self, worker: str) -> NoWorkerLeft | None:
        """Take folds until none is left, or the worker is lost."""
        while (fold := self._take(worker)) is not None:
            try:
                with self._showing(fold, worker) as shown:
                    try:
                        self._finish(fold, worker, self._train(fold, worker), shown)
                    except _FoldCancelled:
                        why = "Another machine finished it first." if fold in self._done else "The run has ended."
                        shown.end(RunState.stopped, why)
            except NoWorkerLeft as loss:
                say(f"{worker} is lost. Its fold goes to another.")
                return loss
            except BaseException:
                self._ending.set()
                raise
            finally:
                self._workers_on[fold].discard(worker)
        return None

    def _take(self, worker: str) -> int | None:
        with self._lock:
            unfinished = set(range(len(self._rows))) - self._done.keys()
            fold = min(unfinished, key=lambda f: (len(self._workers_on[f]), -f), default=None)
            shares_cores = handle_of(self._team).local  # there, a second try would only slow the first
            if fold is None or self._ending.is_set() or (shares_cores and self._workers_on[fold]):
                return None
            self._workers_on[fold].add(worker)
            return fold

    def _train(self, fold: int, worker: str) -> torch.Tensor:
        def check(run: Run) -> None:
            if fold in self._done or self._ending.is_set():
                raise _FoldCancelled

        setup, splits = self.setup, self._splits(fold)
        say(f"fold {fold + 1} starts on {worker}")
        with one_worker_of(self._team, worker) as alone:
            tuner = FineTuner(deepcopy(self._start), splits, setup.recipe, setup.options, alone)
            return tuner.fit_without_validation(check)

    def _splits(self, fold: int) -> DataSplits:
        splits = self.setup.splits
        return replace(splits, train=self._rest(fold), test=splits.train.select(self._rows[fold]), groups=None)

    def _rest(self, fold: int) -> Split:
        all_images, held_out = self.setup.splits.train, set(self._rows[fold])
        return all_images.select([row for row in range(len(all_images)) if row not in held_out])

    def _showing(self, fold: int, worker: str) -> AbstractContextManager[RunStatus]:
        self._show_count()
        own = RunStatus(f"{self._shown.name}, fold {fold + 1} on {worker}", self._shown.model, self._shown.folder)
        return handle_of(self._team).cluster.showing(own)

    def _show_count(self) -> None:
        done, folds = len(self._done), len(self._rows)
        self._shown.state, self._shown.activity = (
            RunState.running,
            Activity(f"{done} of {folds} folds done", done, folds),
        )

    def _finish(self, fold: int, worker: str, logits: torch.Tensor, shown: RunStatus) -> None:
        targets = self.setup.splits.train.select(self._rows[fold]).targets
        accuracy = metrics.summarise(logits, targets, self.setup.splits.classes.names)["accuracy"]
        shown.outcome = f"Accuracy {accuracy:.4f} on its held-out images."
        with self._lock:
            if fold not in self._done:
                header = {"version": FOLD_VERSION, "worker": worker}
                storage.write_tensors(fold_file(self.setup.options.out, fold), {"logits": logits}, header)
                self._done[fold] = logits, worker
                say(f"fold {fold + 1} is done, on {worker}")
                self._show_count()

    def _write(self) -> dict[str, Any]:
        all_images, names, out = self.setup.splits.train, self.setup.splits.classes.names, self.setup.options.out
        logits = torch.empty(len(all_images), len(names))
        fold_of: dict[int, int] = {}
        figures: list[dict[str, Any]] = []
        for fold, rows in enumerate(self._rows):
            logits[rows], worker = self._done[fold]
            fold_of |= dict.fromkeys(rows, fold + 1)
            targets = all_images.select(rows).targets
            scored = metrics.summarise(logits[rows], targets, names)
            headline = {key: scored[key] for key in ("images", "accuracy", "macro_f1")}
            baseline = metrics.baseline(self._rest(fold).targets, targets)
            figures.append({"fold": fold + 1, "worker": worker, **headline, "baseline": baseline})
        baseline = fmean([fold["baseline"] for fold in figures], [fold["images"] for fold in figures])
        by_fold = {key: [fold[key] for fold in figures] for key in ("accuracy", "macro_f1")}
        summary = {
            "version": RESULT_VERSION,
            "recipe": asdict(self.setup.recipe),
            "classes": names,
            "skipped": len(self.setup.splits.skipped),
            "folds": figures,
            **{key: {"mean": fmean(values), "std": stdev(values)} for key, values in by_fold.items()},
            "out_of_fold": metrics.summarise(logits, all_images.targets, names),
            "baseline": {"out_of_fold": baseline},
        }
        uncalibrated = Calibration(self.setup.splits.classes.multi_label)  # a fold has no validation images
        answers = mistakes.answers(logits, all_images, names, uncalibrated)
        lines = (
            (str(each.path), each.predicted, f"{each.confidence:.4f}", each.label, str(fold_of[at]))
            for at, each in enumerate(answers)
        )
        storage.write_text(out / PREDICTIONS, csv_text([("file", "label", "confidence", "true_label", "fold"), *lines]))
        wrong = {"held-out": mistakes.among(answers)}
        mistakes.write(out / MISTAKES, wrong)
        storage.write_json(out / RESULT, summary)
        report.write_folds(out / REPORT, summary, wrong, self.setup.splits.scale)
        return summary
