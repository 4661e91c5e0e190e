"""Leading a run: steps, epochs, validation, callbacks and checkpoints, in their order."""

import math
from collections import Counter
from functools import partial
from statistics import fmean
from threading import Event
from time import monotonic
from typing import Any

from oxteam.errors import UserError
from oxteam.report.progress import Progress, StepView, WorkerView
from oxteam.train.callbacks import Run
from oxteam.train.checkpoint.checkpointer import Checkpointer
from oxteam.train.core import precision
from oxteam.train.core.batches import cut
from oxteam.train.core.spec import TRAINING
from oxteam.train.driver import evaluation
from oxteam.train.driver.interrupts import deferred_interrupt
from oxteam.train.driver.replica_group import ReplicaGroup
from oxteam.train.driver.scaling import size_of_run, start_scaling
from oxteam.train.driver.state import TrainState
from oxteam.train.driver.step import Committed, Stepper

VALIDATION = "validation"

# Within an epoch, a checkpoint is written this often, unless that would take over 2% of the time.
_CHECKPOINT_SECONDS = 60
_CHECKPOINT_COST_RATIO = 50


class Driver:
    def __init__(
        self, state: TrainState, replicas: ReplicaGroup, checkpointer: Checkpointer | None, progress: Progress
    ) -> None:
        self._state, self._replicas, self._checkpointer, self._progress = state, replicas, checkpointer, progress
        self._batches, self._result = state.batches, state.result
        self._stepper = Stepper(replicas)
        self._run = Run(state.spec, state.result, state.batches.epoch_of, self._stepper.fetch_state, state.end_at)
        self._began = monotonic() - state.result.elapsed
        self._saved = self._position()
        self._interrupted = Event()

    def run(self) -> None:
        if self._steps_remain() or self._epoch_is_open():
            self._scale()
        self._next_checkpoint = monotonic() + _CHECKPOINT_SECONDS
        with deferred_interrupt() as self._interrupted:
            while True:
                if self._epoch_is_open() and self._state.step % self._batches.steps_per_epoch == 0:
                    self._close_epoch()
                    self._state.advance_scheduler("epoch")
                    self._save()
                self._pause_if_interrupted()
                if not self._steps_remain():
                    break
                self._step()
        self._save()
        if self._epoch_is_open():  # after the checkpoint, as an unbroken run would not have validated here
            self._close_epoch()
        self._stepper.fetch_state()
        self._result.elapsed = monotonic() - self._began
        for callback in self._state.callbacks:
            callback.on_end(self._run)

    def _steps_remain(self) -> bool:
        return self._state.step < self._state.last_step and not self._result.stopped_early

    def _epoch_is_open(self) -> bool:
        return self._state.step > int(self._run.metrics.get("step", 0))

    def _position(self) -> tuple[int, int]:
        return self._state.step, len(self._result.history)

    def _scale(self) -> None:
        batches, replicas = self._batches, self._replicas
        run_size = size_of_run(replicas.spec, batches, self._state.last_step - self._state.step)
        self._scaling = start_scaling(replicas, TRAINING, batches.trial_micro_batch(), run_size)
        self._result.precision = replicas.spec.precision
        if replicas.spec.precision != precision.FULL:
            self._progress.status(f"Computing in {replicas.spec.precision}, with the weights kept as they are.")
        for line in self._scaling.describe():
            self._progress.status(line)

    def _step(self) -> None:
        """Take the steps up to the next exchange: one, unless the user asked for more."""
        self._stepper.with_failover(self._scaling.review)
        state, batches, started = self._state, self._batches, monotonic()
        steps = range(state.step + 1, state.step + 1 + self._steps_to_next_exchange())
        later = range(steps.stop, state.last_step + 1)[: min(self._stepper.steps_ahead, batches.steps_per_epoch)]
        advance = partial(state.advance_scheduler, "step")
        committed = self._stepper.take(
            steps.start, [*map(batches.micro_batches, steps)], [*map(batches.micro_batches, later)], advance
        )
        advance()
        seconds = (monotonic() - started) / len(steps)
        for done, step in enumerate(committed, 1):
            self._record(step, started + done * seconds)
            for callback in state.callbacks:
                callback.on_step(self._run)
        if monotonic() > self._next_checkpoint:
            self._save(even_without_folder=not self._replicas.pool.is_local)  # it bounds the steps to replay

    def _steps_to_next_exchange(self) -> int:
        """An epoch ends with an exchange, and is cut into runs of about equal length."""
        if len(self._replicas.active) == 1:
            return 1
        step, per_epoch = self._state.step, self._batches.steps_per_epoch
        left = min(per_epoch - step % per_epoch, self._state.last_step - step)
        return math.ceil(left / math.ceil(left / self._scaling.sync_every))

    def _record(self, committed: Committed, ended: float) -> None:
        result, run = self._result, self._run
        result.losses.append(committed.loss)
        workers = {}
        for name, micro_batches in committed.micro_batches.items():
            samples = sum(micro_batch.samples for micro_batch in micro_batches)
            result.bytes_sent[name] = result.bytes_sent.get(name, 0) + committed.bytes_sent.get(name, 0)
            result.samples[name] = result.samples.get(name, 0) + samples
            result.seconds[name] = result.seconds.get(name, 0.0) + sum(
                micro_batch.seconds for micro_batch in micro_batches
            )
            member = self._replicas.active.get(name)
            throughput = member.throughput.seconds_per_sample if member else None
            workers[name] = WorkerView(member.device if member else "lost", samples, throughput and 1 / throughput)
        if self._checkpointer:
            shares = {name: worker.samples for name, worker in workers.items()}
            now = round(ended - self._began, 4)
            self._checkpointer.log_step(step=run.step, epoch=run.epoch, loss=run.loss, time=now, samples=shares)
        last = self._state.last_step
        view = StepView(run.step, last, run.epoch, self._batches.epoch_of(last), run.loss, workers)
        self._progress.step(view, ended)
        self._replicas.team.cluster.report_step(
            vars(view) | {"workers": {name: vars(each) for name, each in workers.items()}}
        )

    def _close_epoch(self) -> None:
        run = self._run
        losses = self._result.losses[(run.epoch - 1) * self._batches.steps_per_epoch :]
        entry = {"epoch": run.epoch, "step": run.step, "loss": fmean(losses)}
        if VALIDATION in self._state.spec.datasets:
            entry |= self._stepper.with_failover(self._validate)
        self._result.history.append(entry)
        self._progress.epoch(entry)
        for callback in self._state.callbacks:
            callback.on_epoch(run)

    def _validate(self) -> dict[str, Any]:
        metrics, batches = self._state.metrics, self._batches
        micro_batches = cut(
            range(len(self._state.spec.datasets[VALIDATION])), batches.slice_size, batches.seed, VALIDATION
        )
        finished = evaluation.spread(self._replicas, VALIDATION, micro_batches, keep_outputs=bool(metrics))
        results, scored = [], Counter(self._result.validated)
        for name, result in self._progress.track("validating", finished, len(micro_batches)):
            self._pause_if_interrupted()
            results.append(result)
            scored[name] += result.samples
        self._result.validated = dict(scored)

        results.sort(key=lambda result: result.index)
        weight = sum(result.weight for result in results)
        figures = {"val_loss": sum(result.loss_sum for result in results) / weight if weight else 0.0}
        if metrics:
            output, target = evaluation.joined_outputs(results)
            if output is None:
                raise UserError("metrics need the step function to return a dict with 'loss', 'output' and 'target'.")
            for name, metric in metrics.items():
                value = metric(output, target)
                figures[f"val_{name}"] = value.tolist() if hasattr(value, "tolist") else value
        return figures

    def _pause_if_interrupted(self) -> None:
        if self._interrupted.is_set():
            self._stepper.fetch_state()
            self._save()
            if self._checkpointer:
                self._progress.note(f"Interrupted. Step {self._state.step} is saved; resume to carry on.")
            raise KeyboardInterrupt

    def _save(self, even_without_folder: bool = False) -> None:
        if not (self._checkpointer or even_without_folder) or self._saved == self._position():
            return
        started = monotonic()
        self._stepper.fetch_state()
        self._result.elapsed = monotonic() - self._began
        if self._checkpointer:
            self._checkpointer.save_checkpoint(self._state.checkpoint())
        self._saved, cost = self._position(), monotonic() - started
        self._next_checkpoint = monotonic() + max(_CHECKPOINT_SECONDS, _CHECKPOINT_COST_RATIO * cost)
