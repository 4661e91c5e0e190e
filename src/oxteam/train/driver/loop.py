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
from oxteam.train import inference
from oxteam.train.callbacks import Run
from oxteam.train.checkpoint.checkpointer import Journal
from oxteam.train.core.batches import cut
from oxteam.train.core.spec import TRAINING
from oxteam.train.driver.interrupts import deferred_interrupt
from oxteam.train.driver.replica_group import Crew
from oxteam.train.driver.scaling import staffing_for
from oxteam.train.driver.state import Course
from oxteam.train.driver.step import Committed, Stepper
from oxteam.train.planner.local_sizing import Workload

VALIDATION = "validation"

# Within an epoch, a checkpoint is written this often, unless that would take over 2% of the time.
_CHECKPOINT_SECONDS = 60
_CHECKPOINT_COST_RATIO = 50


class Leader:
    def __init__(self, course: Course, crew: Crew, journal: Journal | None, progress: Progress) -> None:
        self._course, self._crew, self._journal, self._progress = course, crew, journal, progress
        self._batches, self._result = course.batches, course.result
        self._stepper = Stepper(crew)
        self._run = Run(course.job, course.result, course.batches.epoch_of, self._stepper.update_caller)
        self._began = monotonic() - course.result.elapsed
        self._saved = self._position()
        self._interrupted = Event()

    def lead(self) -> None:
        if self._steps_remain() or self._epoch_is_open():
            self._staff()
        self._next_checkpoint = monotonic() + _CHECKPOINT_SECONDS
        with deferred_interrupt() as self._interrupted:
            while True:
                if self._epoch_is_open() and self._course.step % self._batches.steps_per_epoch == 0:
                    self._close_epoch()
                    self._course.advance_scheduler("epoch")
                    self._save()
                self._pause_if_interrupted()
                if not self._steps_remain():
                    break
                self._step()
        self._save()
        if self._epoch_is_open():  # after the checkpoint, as an unbroken run would not have validated here
            self._close_epoch()
        self._stepper.update_caller()
        self._result.elapsed = monotonic() - self._began
        for callback in self._course.callbacks:
            callback.on_end(self._run)

    def _steps_remain(self) -> bool:
        return self._course.step < self._course.last_step and not self._result.stopped_early

    def _epoch_is_open(self) -> bool:
        return self._course.step > int(self._run.metrics.get("step", 0))

    def _position(self) -> tuple[int, int]:
        return self._course.step, len(self._result.history)

    def _staff(self) -> None:
        batches, crew = self._batches, self._crew
        slices, steps = batches.slices(1), self._course.last_step - self._course.step
        batch_size = sum(len(piece.rows) for piece in slices)
        workload = Workload(batch_size, batches.slice_size, steps, crew.job.gradient_bytes())
        self._staffing = staffing_for(crew, TRAINING, batches.trial_slice(), workload)
        for line in self._staffing.describe():
            self._progress.status(line)

    def _step(self) -> None:
        """Take the steps up to the next exchange: one, unless the user asked for more."""
        self._stepper.surviving(self._staffing.review)
        course, batches, started = self._course, self._batches, monotonic()
        steps = range(course.step + 1, course.step + 1 + self._steps_to_next_exchange())
        next_slices = batches.slices(steps.stop) if steps.stop <= course.last_step else []
        advance = partial(course.advance_scheduler, "step")
        committed = self._stepper.take(steps.start, [batches.slices(step) for step in steps], next_slices, advance)
        advance()
        seconds = (monotonic() - started) / len(steps)
        for done, step in enumerate(committed, 1):
            self._record(step, started + done * seconds)
            for callback in course.callbacks:
                callback.on_step(self._run)
        if monotonic() > self._next_checkpoint:
            self._save(even_without_folder=not self._crew.gang.is_local)  # it bounds the steps to replay

    def _steps_to_next_exchange(self) -> int:
        """An epoch ends with an exchange, and is cut into runs of about equal length."""
        if len(self._crew.members) == 1:
            return 1
        step, per_epoch = self._course.step, self._batches.steps_per_epoch
        left = min(per_epoch - step % per_epoch, self._course.last_step - step)
        return math.ceil(left / math.ceil(left / self._staffing.sync_every))

    def _record(self, committed: Committed, ended: float) -> None:
        result, run = self._result, self._run
        result.losses.append(committed.loss)
        workers = {}
        for name, slices in committed.slices.items():
            samples = sum(piece.samples for piece in slices)
            result.bytes_sent[name] = result.bytes_sent.get(name, 0) + committed.bytes_sent.get(name, 0)
            result.samples[name] = result.samples.get(name, 0) + samples
            result.seconds[name] = result.seconds.get(name, 0.0) + sum(piece.seconds for piece in slices)
            member = self._crew.members.get(name)
            pace = member.pace.seconds_per_sample if member else None
            workers[name] = WorkerView(member.device if member else "lost", samples, pace and 1 / pace)
        if self._journal:
            shares = {name: worker.samples for name, worker in workers.items()}
            now = round(ended - self._began, 4)
            self._journal.log_step(step=run.step, epoch=run.epoch, loss=run.loss, time=now, samples=shares)
        last = self._course.last_step
        view = StepView(run.step, last, run.epoch, self._batches.epoch_of(last), run.loss, workers)
        self._progress.step(view, ended)
        self._crew.team._cluster.tell(vars(view) | {"workers": {name: vars(each) for name, each in workers.items()}})

    def _close_epoch(self) -> None:
        run = self._run
        losses = self._result.losses[(run.epoch - 1) * self._batches.steps_per_epoch :]
        entry = {"epoch": run.epoch, "step": run.step, "loss": fmean(losses)}
        if VALIDATION in self._course.job.datasets:
            entry |= self._stepper.surviving(self._validate)
        self._result.history.append(entry)
        self._progress.epoch(entry)
        for callback in self._course.callbacks:
            callback.on_epoch(run)

    def _validate(self) -> dict[str, Any]:
        metrics, batches = self._course.metrics, self._batches
        slices = cut(range(len(self._course.job.datasets[VALIDATION])), batches.slice_size, batches.seed, VALIDATION)
        finished = inference.spread(self._crew, VALIDATION, slices, keep_outputs=bool(metrics))
        results, scored = [], Counter(self._result.validated)
        for name, result in self._progress.track("validating", finished, len(slices)):
            self._pause_if_interrupted()
            results.append(result)
            scored[name] += result.samples
        self._result.validated = dict(scored)

        results.sort(key=lambda result: result.index)
        weight = sum(result.weight for result in results)
        figures = {"val_loss": sum(result.loss_sum for result in results) / weight if weight else 0.0}
        if metrics:
            output, target = inference.joined_outputs(results)
            if output is None:
                raise UserError("metrics need the step function to return a dict with 'loss', 'output' and 'target'.")
            for name, metric in metrics.items():
                value = metric(output, target)
                figures[f"val_{name}"] = value.tolist() if hasattr(value, "tolist") else value
        return figures

    def _pause_if_interrupted(self) -> None:
        if self._interrupted.is_set():
            self._stepper.update_caller()
            self._save()
            if self._journal:
                self._progress.note(f"Interrupted. Step {self._course.step} is saved; resume to carry on.")
            raise KeyboardInterrupt

    def _save(self, even_without_folder: bool = False) -> None:
        if not (self._journal or even_without_folder) or self._saved == self._position():
            return
        started = monotonic()
        self._stepper.update_caller()
        self._result.elapsed = monotonic() - self._began
        if self._journal:
            self._journal.save_checkpoint(self._course.checkpoint())
        self._saved, cost = self._position(), monotonic() - started
        self._next_checkpoint = monotonic() + max(_CHECKPOINT_SECONDS, _CHECKPOINT_COST_RATIO * cost)
