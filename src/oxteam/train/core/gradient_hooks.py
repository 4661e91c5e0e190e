"""Users' hooks on parameters. They run once a step, on the whole batch's gradient, as in a plain loop."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from oxteam.train.core.serialization import TooLarge, pack


class Hooks(NamedTuple):
    parameter: torch.Tensor
    on_gradient: list[Callable[..., Any]]
    after_accumulation: list[Callable[..., Any]]

    def run(self) -> None:
        for hook in self.on_gradient if self.parameter.grad is not None else []:
            with torch.no_grad():
                if (changed := hook(self.parameter.grad)) is not None:
                    # In the parameter's own layout, as fused optimizers require.
                    is_dense = not changed.is_sparse
                    self.parameter.grad = torch.empty_like(self.parameter).copy_(changed) if is_dense else changed
        for hook in self.after_accumulation if self.parameter.grad is not None else []:
            with torch.no_grad():
                hook(self.parameter)


def of(parameters: Mapping[str, torch.Tensor]) -> tuple[list[Hooks], list[str]]:
    """The hooks that can be sent to workers; and the names of the parameters that have one that cannot."""
    every = {
        name: Hooks(each, _listed(each._backward_hooks), _listed(each._post_accumulate_grad_hooks))
        for name, each in parameters.items()
        if each._backward_hooks or each._post_accumulate_grad_hooks
    }
    if not every or _can_be_sent(every):
        return list(every.values()), []
    kept = {
        name: Hooks(hooks.parameter, *(list(filter(_can_be_sent, kind)) for kind in hooks[1:]))
        for name, hooks in every.items()
    }
    return list(kept.values()), [name for name in every if kept[name][1:] != every[name][1:]]


def _listed(hooks: Mapping[Any, Callable[..., Any]] | None) -> list[Callable[..., Any]]:
    return list(hooks.values()) if hooks else []


def _can_be_sent(value: object) -> bool:
    try:
        pack(value, limit=10**6)  # tensors come last, and need not be tried
    except Exception as error:
        return isinstance(error, TooLarge)
    return True
