"""Users' hooks on parameters. They run once a step, on the whole batch's gradient, as in a plain loop."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from oxteam.train.core.serialization import pack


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
    found, left_behind = [], []
    for name, parameter in parameters.items():
        kinds = [
            list((each or {}).values()) for each in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
        ]
        sendable = [list(filter(_can_be_sent, hooks)) for hooks in kinds]
        if sendable != kinds:
            left_behind.append(name)
        if any(sendable):
            found.append(Hooks(parameter, *sendable))
    return found, left_behind


def _can_be_sent(hook: Callable[..., Any]) -> bool:
    try:
        pack(hook)
    except Exception:
        return False
    return True
