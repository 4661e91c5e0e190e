"""A party's own module on its own dataset, with its own loss and optimiser."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from oxteam.errors import UserError
from oxteam.federate.job import FederationJob
from oxteam.federate.layout import MODULE
from oxteam.federate.learn.adam import SharedWeights, cosine_decay
from oxteam.federate.learn.modules import FlatModule
from oxteam.federate.learn.network import AveragingLearner
from oxteam.federate.learn.problem import Loss
from oxteam.federate.net.wire import Array, Arrays
from oxteam.federate.party.options import OwnModel


class OwnLearner(AveragingLearner):
    def __init__(self, own: OwnModel, job: FederationJob, common: Array | None) -> None:
        """`common` are the rows of the parameters in `own.by_id` that every party has, in an agreed order."""
        self._own, self._job = own, job
        self._flat = flat = FlatModule(own.module, [*own.personal, *own.by_id])
        places = flat.split(np.arange(len(flat.weights))) if own.by_id else {}
        if any(name not in places or len(places[name]) != len(own.ids) for name in own.by_id):
            raise UserError(f"Each parameter in by_id must exist, and have a row for each of the {len(own.ids):,} ids.")
        rows = [places[name][common].ravel() for name in own.by_id]
        shared_indices = np.concatenate([np.arange(flat.shared), *rows]) if rows else slice(flat.shared)
        self._shared_weights = SharedWeights(flat, shared_indices)
        super().__init__({MODULE: self._shared_weights})
        self._optimizer = own.optimizer or torch.optim.AdamW(flat.parameters.values(), job.lr or flat.rate)
        self._batches = self._draw()
        self.loss = 0.0

    def local_step(self, losses: Mapping[int, Loss], round_number: int, rounds: int) -> Arrays:
        own, flat, shared_weights = self._own, self._flat, self._shared_weights
        steps, total = own.steps or -(-len(own.dataset) // own.batch_size), 0.0
        rates = [group["lr"] for group in self._optimizer.param_groups]
        try:
            self._set_rates([rate * cosine_decay(round_number, rounds) for rate in rates])
            for _ in range(steps):
                flat.gradient[:] = 0
                (loss := own.step(own.module.train(), next(self._batches))).backward()
                if self._job.compress == "loss-aware":
                    shared_weights.observe(flat.gradient)
                if self._job.proximal:
                    flat.gradient[shared_weights.shared_indices] += self._job.proximal * shared_weights.update()
                self._optimizer.step()
                total += loss.item()
        finally:
            self._set_rates(rates)
        self.loss = total / steps
        return self.updates()

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _draw(self) -> Iterator[Any]:
        own, random = self._own, np.random.default_rng(self._job.seed)
        while True:
            for rows in np.array_split(random.permutation(len(own.dataset)), -(-len(own.dataset) // own.batch_size)):
                if isinstance(own.dataset, TensorDataset) and not own.collate_fn:
                    yield own.dataset[torch.from_numpy(rows)]
                else:
                    yield (own.collate_fn or default_collate)([own.dataset[row] for row in rows.tolist()])
