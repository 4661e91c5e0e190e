"""Steps that a trainer takes by itself between two exchanges, after which the team's weights are averaged."""

from collections.abc import Sequence
from time import perf_counter

import torch

from oxteam.train.core.batches import MicroBatch
from oxteam.train.protocol import Commit, LocalStep, MicroBatchResult
from oxteam.train.worker.learner import LearningReplica


class LocalSteps:
    """The optimizer's moments stay each trainer's own: averaging them would triple the traffic."""

    def __init__(self, replica: LearningReplica) -> None:
        self._replica = replica
        self._start = [parameter.detach().clone() for parameter in replica.parameters]
        self._weight = 0.0
        self.update_seconds = 0.0

    def take(self, steps: Sequence[LocalStep], micro_batches: Sequence[MicroBatch]) -> dict[int, MicroBatchResult]:
        """Take those of `steps` that hold any of `micro_batches`. The gradients then hold the weighted move so far."""
        replica = self._replica
        done: dict[int, MicroBatchResult] = {}
        replica.gradients.clear()
        for step in steps:
            if not (own := [micro_batch for micro_batch in micro_batches if micro_batch.index in step.micro_batches]):
                continue
            samples = sum(len(micro_batch.rows) for micro_batch in own)
            results = replica.compute(own, samples, keep_buffers=True)()
            weight, started = sum(result.weight for result in results), perf_counter()
            scale, gradients = samples / weight if weight else 1.0, replica.gradients
            update = Commit(scale, gradients.used, None, step.hyperparameters, own[0].seed, gradients.sparse_rows())
            replica.buffers.others.keep_writes()
            replica.commit(update, exchanged=False)
            self._weight += weight
            self.update_seconds += perf_counter() - started
            done |= {result.index: result for result in results}
        # The move, not the weights: it survives compression far better.
        moves = (
            (now.detach() - start) * self._weight for now, start in zip(replica.parameters, self._start, strict=True)
        )
        replica.gradients.hold(moves)
        return done

    @torch.no_grad()
    def commit(self, commit: Commit, exchanged: bool) -> None:
        replica = self._replica
        moves = replica.gradients.summed(commit.scale, exchanged)
        for parameter, start, move in zip(replica.parameters, self._start, moves, strict=True):
            parameter.copy_(start + move)
        replica.gradients.clear()
        replica.set_hyperparameters(commit.hyperparameters)
        replica.buffers.others.note_update()
        assert commit.buffers is not None
        replica.buffers.adopt(commit.buffers)
