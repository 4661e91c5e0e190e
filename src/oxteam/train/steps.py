"""The leader's side of a step: share out, wait, commit."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from oxteam.errors import UserError
from oxteam.train import messages as m
from oxteam.train.batches import Slice
from oxteam.train.buffers import BufferCombiner
from oxteam.train.crew import Crew, Lost
from oxteam.train.shares import Shares, share_out


@dataclass(frozen=True)
class Committed:
    loss: float
    slices: dict[str, list[m.SliceResult]]  # by worker


class Stepper:
    def __init__(self, crew: Crew) -> None:
        assert crew.job.optimizer is not None
        self._crew = crew
        self._optimizer = crew.job.optimizer
        self._combiner = BufferCombiner(crew.job.model)
        self._rounds = itertools.count(1)
        self._sent = self._hyperparameters()
        self._caller_is_current = True

    def take(self, step: int, slices: Sequence[Slice], next_slices: Sequence[Slice]) -> Committed:
        """Compute and commit a step, whoever is lost on the way. No trainer changes its state before the commit."""
        self._crew.admit_newcomers()
        batch_size = sum(len(piece.rows) for piece in slices)
        shares: Shares = {}
        reports = None
        while reports is None:
            paces = {name: member.pace for name, member in self._crew.members.items()}
            shares = share_out(slices, paces, held=shares)
            reports = self._round(shares, share_out(next_slices, paces), batch_size)

        results = sorted((result for report in reports.values() for result in report.slices), key=lambda r: r.index)
        assert [result.index for result in results] == [piece.index for piece in slices]
        weight = sum(result.weight for result in results)
        loss = sum(result.loss_sum for result in results) / weight if weight else 0.0
        if not math.isfinite(loss):
            raise UserError(
                f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}, so that step was not "
                "applied and no checkpoint was touched. Lower the learning rate, or look for NaN in the data."
            )
        self._commit(results, batch_size / weight if weight else 1.0, reports)
        return Committed(loss, {name: report.slices for name, report in reports.items()})

    def update_caller(self) -> None:
        """Bring the caller's own model and optimizer up to the last commit."""
        if self._caller_is_current:
            return
        state = m.unpack(self._crew.fetch_state())
        job = self._crew.job
        weights = [state["model"].get(name) for name, _ in job.model.named_parameters()]
        if not all(weight.isfinite().all() for weight in weights if weight is not None):
            raise UserError(
                "The weights became NaN or infinite, so they were not saved and no checkpoint was touched. "
                "Lower the learning rate, or clip the gradients."
            )
        unsent = self._unsent()  # the scheduler is a step ahead of the trainers
        job.load_state(state)
        self._sent = self._hyperparameters()
        for group, changes in zip(self._optimizer.param_groups, unsent, strict=True):
            group.update(changes)
        self._caller_is_current = True

    def _round(self, shares: Shares, next_shares: Shares, batch_size: int) -> dict[str, m.Computed] | None:
        """One attempt to sum the step's gradient on every member. None means that it must be tried again."""
        number, members = next(self._rounds), dict(self._crew.members)
        roster = {name: member.address for name, member in members.items()}
        for name, member in members.items():
            likely_next = tuple(row for piece in next_shares[name] for row in piece.rows)
            member.send(m.Compute(number, shares[name], batch_size, roster, likely_next))
        reports: dict[str, m.Computed] = {}
        while len(reports) < len(members):
            sender, message = self._crew.receive()
            if isinstance(message, Lost) and sender.name in members:
                return None
            if isinstance(message, m.Computed) and message.round == number:
                reports[sender.name] = message
        if any(report.sent_too_soon for report in reports.values()):
            return None
        return {name: reports[name] for name in members}

    def _commit(self, results: Sequence[m.SliceResult], scale: float, reports: dict[str, m.Computed]) -> None:
        changes = [m.unpack(result.buffers) for result in results if result.buffers is not None]
        buffers = m.pack(self._combiner.combine(changes)) if changes else None
        used = np.any([report.used for report in reports.values()], axis=0)
        if not used.any() and any(result.weight for result in results):
            raise UserError("The loss gave no parameter a gradient. Look for detach() or no_grad() on its way.")
        unsent = self._unsent()
        self._crew.broadcast(m.Commit(scale, used, buffers, m.pack(unsent) if any(unsent) else None))
        self._sent, self._caller_is_current = self._hyperparameters(), False
        for name, report in reports.items():
            samples, seconds = sum(r.samples for r in report.slices), sum(r.seconds for r in report.slices)
            self._crew.members[name].pace.record(samples, seconds, report.overhead)

    def _hyperparameters(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{key: copy.deepcopy(value) for key, value in group.items() if key != "params"} for group in groups]

    def _unsent(self) -> list[dict[str, Any]]:
        """What schedulers and callbacks have changed in the caller's optimizer since the trainers last heard."""
        if len(self._optimizer.param_groups) != len(self._sent):
            raise UserError("A parameter group was added during training. Call fit again to train new parameters.")
        return [
            {key: value for key, value in now.items() if key not in sent or _plain(value) != _plain(sent[key])}
            for now, sent in zip(self._hyperparameters(), self._sent, strict=True)
        ]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
