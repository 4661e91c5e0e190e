"""An epoch's figures on the validation data."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from oxteam.errors import UserError
from oxteam.report.progress import Progress
from oxteam.train import protocol as m
from oxteam.train.core import calling, cautions
from oxteam.train.core.batches import MicroBatch, cut, generators_kept
from oxteam.train.core.serialization import pack, unpack
from oxteam.train.core.spec import VALIDATION
from oxteam.train.driver import evaluation
from oxteam.train.driver.replicas.group import ReplicaGroup
from oxteam.train.driver.state import TrainState


class Validator:
    def __init__(
        self, state: TrainState, replicas: ReplicaGroup, progress: Progress, between_slices: Callable[[], None]
    ) -> None:
        self._state, self._replicas, self._progress, self._between_slices = state, replicas, progress, between_slices

    def figures(self) -> dict[str, Any]:
        results, scored = self._infer(self._micro_batches())
        self._state.result.validated = dict(scored + Counter(self._state.result.validated))
        figures: dict[str, Any] = {}
        if losses := [result.loss for result in results if result.loss is not None]:
            weight = sum(loss.weight for loss in losses)
            figures["val_loss"] = sum(loss.total for loss in losses) / weight if weight else 0.0
        return figures | _scores(self._state.metrics, results)

    def try_metrics(self) -> None:
        """On one slice, so that a mistake shows before the first epoch. Copies are called, as they may keep state."""
        results, _ = self._infer(self._micro_batches()[:1])
        with generators_kept(), warnings.catch_warnings(action="ignore"):
            with suppress(Exception):
                _scores(self._copied_metrics(), results)
                return
            # It may only have been too few samples, as it is for an AUC with one class.
            _scores(self._copied_metrics(), self._infer(self._micro_batches())[0])

    def _copied_metrics(self) -> dict[str, Any]:
        metrics = dict(self._state.metrics)
        for name, metric in metrics.items():
            with suppress(Exception):
                metrics[name] = unpack(pack(metric, limit=10**8))
        return metrics

    def _micro_batches(self) -> list[MicroBatch]:
        state = self._state
        rows = range(len(state.spec.datasets[VALIDATION]))
        # A loss that is a sum is then reported for a batch, as the training loss is.
        slices = cut(rows, state.validation_slice_size, state.batches.seed, VALIDATION)
        return [replace(each, batch_size=state.batches.batch_size) for each in slices]

    def _infer(self, micro_batches: Sequence[MicroBatch]) -> tuple[list[m.MicroBatchResult], Counter[str]]:
        self._replicas.broadcast(m.EnterEvaluation())
        finished = evaluation.spread(self._replicas, VALIDATION, micro_batches, keep_outputs=bool(self._state.metrics))
        results, scored = [], Counter[str]()
        for name, result in self._progress.track("validating", finished, len(micro_batches)):
            self._between_slices()
            results.append(result)
            scored[name] += result.samples
        if undone := sorted({name for result in results for name in result.undone}):
            self._replicas.caution(cautions.validation_writes(undone))
        return sorted(results, key=lambda result: result.index), scored


def _scores(metrics: Mapping[str, Callable[[Any, Any], Any]], results: Sequence[m.MicroBatchResult]) -> dict[str, Any]:
    if not metrics:
        return {}
    output, target = evaluation.joined_outputs(results)
    if output is None:
        raise UserError(
            "metrics need the step function to return (loss, outputs), or a dict with 'loss', 'output' and 'target'."
        )
    figures = {}
    for name, metric in metrics.items():
        try:
            value = calling.with_logits_if_need_be(metric, output, target)
        except Exception as error:
            error.add_note(f"It was raised by the metric {name!r}, on the validation data's outputs and targets.")
            raise
        figures[f"val_{name}"] = value.tolist() if hasattr(value, "tolist") else value
    return figures
