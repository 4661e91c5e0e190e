"""Leading a run: steps, epochs, validation, callbacks and checkpoints, in their order."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean
from threading import Event
from time import monotonic

from oxteam.errors import UserError
from oxteam.report.progress import Progress, StepView, WorkerView
from oxteam.report.run_status import Activity, current_or_unshown
from oxteam.train.callbacks import Callback, Run
from oxteam.train.checkpoint.checkpointer import Checkpointer
from oxteam.train.core import cautions, frozen, optimizers, precision
from oxteam.train.core.spec import TRAINING, VALIDATION
from oxteam.train.driver.callback_changes import CallbackChanges
from oxteam.train.driver.interrupts import deferred_interrupt
from oxteam.train.driver.replicas.group import ReplicaGroup
from oxteam.train.driver.scaling import size_of_run, start_scaling
from oxteam.train.driver.start_check import JobCheck
from oxteam.train.driver.state import UNKNOWN, TrainState
from oxteam.train.driver.step import Committed, Stepper
from oxteam.train.driver.validation import Validator

# Within an epoch, a checkpoint is written this often, unless that would take over 2% of the time.
_CHECKPOINT_SECONDS = 60
_CHECKPOINT_COST_RATIO = 50


class Driver:
    def __init__(
        self, state: TrainState, replicas: ReplicaGroup, checkpointer: Checkpointer | None, progress: Progress
    ) -> None:
        self._state, self._replicas, self._checkpointer, self._progress = state, replicas, checkpointer, progress
        self._batches, self._result = state.batches, state.result
        self._stepper = Stepper(replicas, state.batches)
        self._changes = CallbackChanges(replicas, self._stepper.fetch_state)
        self._validator = Validator(state, replicas, progress, self._pause_if_interrupted)
        self._run = Run(state.spec, state.result, state.batches.epoch_of, self._changes.fetch, state.end_at)
        self._cautions = cautions.changed_before_resuming(sorted(state.changed)) if state.changed else {}
        self._began = monotonic() - state.result.elapsed
        self._saved = self._position()
        self._interrupted = Event()
        self._was_changed = False  # by the last step's callbacks

    def run(self) -> None:
        if self._state.epochs and (last := self._batches.last_step_of(self._state.epochs)):  # a stream's, on resuming
            self._state.last_step = min(self._state.last_step, last)
        if self._steps_remain() or self._epoch_is_open():
            self._scale()
            if self._state.metrics:
                self._stepper.with_failover(self._validator.try_metrics)
        self._next_checkpoint = monotonic() + _CHECKPOINT_SECONDS
        with deferred_interrupt() as self._interrupted, self._changes.watching_assignments():
            while True:
                if self._epoch_is_open() and self._batches.ends_epoch(self._state.step):
                    self._close_epoch()
                    self._state.schedule.after_epoch(self._run.metrics)
                    if self._run.epoch == self._state.epochs:
                        self._state.end_at(self._state.step)
                    self._save()
                self._pause_if_interrupted()
                if not self._steps_remain():
                    break
                self._step()
            self._stepper.call_off()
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
        self._check = JobCheck(replicas, batches)
        current_or_unshown().activity = Activity("starting and measuring the workers")

        def check() -> bool:
            self._cautions |= self._stepper.with_failover(self._check.at_the_start)
            return batches.by_sample

        self._scaling = start_scaling(replicas, TRAINING, batches.trial_micro_batch(), run_size, check)
        self._stepper.allow_slices_of(self._scaling.largest_slice)
        self._result.precision = replicas.spec.precision
        if replicas.spec.precision != precision.FULL:
            self._progress.status(f"Computing in {replicas.spec.precision}, with the weights kept as they are.")
        self._show_absences()
        for line in self._scaling.describe():
            self._progress.status(line)

    def _step(self) -> None:
        """Take the steps up to the next exchange: one, unless the user asked for more."""
        if not self._stepper.has_begun_early:
            self._review()
        state, batches, started = self._state, self._batches, monotonic()
        steps = range(state.step + 1, state.step + 1 + self._steps_to_next_exchange())
        committed = self._stepper.take(steps, state.last_step, state.schedule.after_step)
        seconds = (monotonic() - started) / len(steps)
        # Only now, as a job that fails in its first step needs no warning beside its error.
        self._replicas.caution(self._cautions)
        if self._may_begin_early(after=steps[-1]):
            self._review()
            self._stepper.begin_early(steps.stop, state.last_step)
        self._replicas.flush()
        rate = float(optimizers.param_groups(state.spec.optimizer)[0].get("lr") or 0) if self._checkpointer else 0.0
        state.schedule.after_step(steps[-1])
        self._was_changed = False
        for done, step in enumerate(committed, 1):
            self._record(step, started + done * seconds, rate)
            self._call("on_step", thorough=False)
        is_within_bounds = batches.release(state.step - self._stepper.steps_to_replay)
        if monotonic() > self._next_checkpoint or not is_within_bounds:
            self._save(even_without_folder=not self._replicas.pool.is_local)  # it bounds the steps to replay

    def _review(self) -> None:
        self._stepper.with_failover(partial(self._scaling.review, self._batches.by_sample))

    def _may_begin_early(self, after: int) -> bool:
        """If a callback then changes something, the step is computed again. That needs the change to be seen."""
        state = self._state
        if self._replicas.is_in_process or self._was_changed or state.spec.sync_config.every != 1:
            return False
        is_watched = TRAINING in self._replicas.payloads.sent_datasets or not self._calls("on_step")
        goes_on = after < state.last_step and not self._interrupted.is_set() and not self._batches.ends_epoch(after)
        return goes_on and is_watched

    def _steps_to_next_exchange(self) -> int:
        """An epoch ends with an exchange, and is cut into runs of about equal length."""
        step, every = self._state.step, self._scaling.sync_every if len(self._replicas.active) > 1 else 1
        left = min(self._batches.steps_left(step, every), self._state.last_step - step)
        return math.ceil(left / math.ceil(left / every))

    def _record(self, committed: Committed, ended: float, rate: float) -> None:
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
            self._checkpointer.events.add(run.step, {"step/loss": run.loss, "step/lr": rate})
        last = None if self._state.last_step == UNKNOWN else self._state.last_step
        is_stream = self._batches.last_step_of(run.epoch + 1) is None
        epochs = self._state.epochs if last is None or is_stream else self._batches.epoch_of(last)
        view = StepView(run.step, last, run.epoch, epochs, run.loss, workers)
        self._progress.step(view, ended)
        self._show_absences()

    def _show_absences(self) -> None:
        if not self._replicas.pool.is_local:
            current_or_unshown().left_out = self._replicas.absences()

    def _close_epoch(self) -> None:
        run = self._run
        losses = self._result.losses[self._batches.last_step_of(run.epoch - 1) :]
        entry = {"epoch": run.epoch, "step": run.step, "loss": fmean(losses)}
        if VALIDATION in self._state.spec.datasets:
            entry |= self._stepper.with_failover(self._validator.figures)
        self._result.history.append(entry)
        self._progress.epoch(entry)
        self._call("on_epoch", thorough=True)
        if self._checkpointer:
            figures = {f"epoch/{name}": value for name, value in entry.items() if name not in ("epoch", "step")}
            self._checkpointer.events.add(run.step, figures)

    def _calls(self, event: str) -> list[Callable[[], object]]:
        methods, default = (getattr(callback, event) for callback in self._state.callbacks), getattr(Callback, event)
        return [partial(method, self._run) for method in methods if getattr(method, "__func__", None) is not default]

    def _call(self, event: str, thorough: bool) -> None:
        """Call the callbacks, and pass on what they change."""
        state, calls = self._state, self._calls(event)
        if not (calls or (thorough and state.callbacks)) or not (changes := self._changes.run(calls, thorough)):
            return
        self._was_changed = True
        state.changed.update(changes.in_words())
        if changes.job:
            state.trained = {name: each.requires_grad for name, each in state.spec.named_parameters().items()}
        if TRAINING in changes.datasets and len(state.spec.datasets[TRAINING]) != self._batches.rows:
            raise UserError("A callback changed the dataset's length, which is fixed for a run. Call fit again.")
        if any(state.trained.values()) or not changes.job:
            self._stepper.pass_on(changes)
            must_check = changes.job and self._batches.by_sample and self._steps_remain()
            if must_check and not self._stepper.with_failover(self._check.still_allows_cutting_by_sample):
                self._stepper.fix_the_cut(state.step + 1, "after a callback's change, the gradient depends on the cut")
        elif self._steps_remain():
            raise UserError("A callback left no parameter that requires a gradient.")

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
            self._checkpointer.save_checkpoint(self._state.checkpoint(), frozen.tensors(self._state.spec))
        self._saved, cost = self._position(), monotonic() - started
        self._next_checkpoint = monotonic() + max(_CHECKPOINT_SECONDS, _CHECKPOINT_COST_RATIO * cost)
