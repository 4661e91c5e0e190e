"""Schedulers and callbacks act on the driver's optimizer. This keeps track of what the trainers have yet to hear."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from oxteam.errors import UserError
from oxteam.train.core import optimizers

_SCALARS = type(None), int, float, str

Groups = list[dict[str, Any]]


class Hyperparameters:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._sent = self.current()

    def current(self) -> Groups:
        groups = optimizers.param_groups(self._optimizer)
        return [{key: _copied(value) for key, value in group.items() if key != "params"} for group in groups]

    def take_changes(self, everything: bool) -> Groups:
        """Only what changed, unless asked: some optimizers keep running estimates of their own in their groups."""
        now = self.current()
        news, self._sent = self._changes_in(now), now
        return now if everything else news

    @property
    def sent(self) -> Groups:
        return self._sent

    @contextmanager
    def keeping_unsent(self) -> Iterator[None]:
        """While a trainer's state is loaded into the optimizer, which the scheduler has moved a step further."""
        unsent = self._changes_in(self.current())
        yield
        self._sent = self.current()
        for group, changes in zip(optimizers.param_groups(self._optimizer), unsent, strict=True):
            group.update(changes)

    def _changes_in(self, groups: Groups) -> Groups:
        if len(groups) != len(self._sent):
            raise UserError("The optimizer's groups were changed outside a callback. Call fit again to train them.")
        return [
            {key: value for key, value in now.items() if key not in sent or _differ(value, sent[key])}
            for now, sent in zip(groups, self._sent, strict=True)
        ]


def _copied(value: Any) -> Any:
    is_constant = isinstance(value, _SCALARS) or (type(value) is tuple and all(isinstance(v, _SCALARS) for v in value))
    return value if is_constant else copy.deepcopy(value)


def _differ(one: Any, other: Any) -> bool:
    return one is not other and bool(_plain(one) != _plain(other))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
