"""One job, run by a plain float64 loop and by `fit`, to compare what they leave behind."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from toys import BOUND, mlp, points

import oxteam

EPOCHS, BATCH, SLICE = 3, 48, 16


@dataclass
class Job:
    model: nn.Module = field(default_factory=mlp)
    dataset: Any = field(default_factory=lambda: points(100))
    loss: Any = F.cross_entropy
    step: Callable | None = None
    optimizer: Any = None
    scheduler: Any = None
    after_step: Callable | None = None  # given the step's number
    after_epoch: Callable | None = None
    plain_schedule: Callable | None = None  # the loop's own calls of the scheduler, given "step" or "epoch" and a count
    also: tuple[nn.Module, ...] = ()  # to compare, beside the model
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self):
        self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)

    def loss_of(self, batch):
        return self.step(self.model, batch) if self.step else self.loss(self.model(batch[0]), batch[1])

    def run_plainly(self):
        losses = []
        for epoch in range(1, EPOCHS + 1):
            for batch in DataLoader(self.dataset, BATCH, collate_fn=self.options.get("collate_fn")):
                self.optimizer.zero_grad()
                (loss := self.loss_of(batch)).backward()
                self.optimizer.step()
                losses.append(loss.item())
                for call in filter(
                    None, [self.plain_schedule and partial(self.plain_schedule, "step"), self.after_step]
                ):
                    call(len(losses))
            for call in filter(None, [self.after_epoch, self.plain_schedule and partial(self.plain_schedule, "epoch")]):
                call(epoch)
        return losses

    def fit(self, team, **changes):
        job = self

        class Calls(oxteam.Callback):
            def on_step(self, run):
                job.after_step and job.after_step(run.step)

            def on_epoch(self, run):
                job.after_epoch and job.after_epoch(run.epoch)

        settings = {"epochs": EPOCHS, "batch_size": BATCH, "slice_size": SLICE, "shuffle": False, "progress": False}
        settings |= {"step": self.step} if self.step else {"loss": self.loss}
        settings |= {"callbacks": [Calls()] if self.after_step or self.after_epoch else []} | self.options | changes
        return oxteam.fit(
            self.model, self.dataset, optimizer=self.optimizer, scheduler=self.scheduler, team=team, **settings
        )

    def state(self):
        return [dict(each.named_parameters()) | dict(each.named_buffers()) for each in (self.model, *self.also)]


def made(make):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return make()


def assert_as_in_a_plain_loop(make, team, **changes):
    job, plain = made(make), made(make)
    losses, result = plain.run_plainly(), job.fit(team, **changes)
    torch.testing.assert_close((job.state(), result.losses), (plain.state(), losses), rtol=0, atol=BOUND)
    return job, result


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
