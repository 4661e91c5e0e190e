"""For the check at the start: torch's random numbers made constant, so that a sample's do not depend on its place."""

import random
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from oxteam.train.core.batches import seed_generators

_DROPOUT_RATES = ("dropout_p", "dropout")
_CONSTANTS = {"bernoulli": 1, "rand": 0.5, "randn": 0.5, "exponential": 1}


def host_draws() -> Hashable:
    """Differs between two passes from one seed if Python or NumPy drew more numbers in one of them."""
    # Their next numbers, as their states are slow to read. Each also keeps a spare normal number.
    return random.random(), random.gauss(), np.random.random_sample(), np.random.standard_normal()


def watch_draws(seed: int, device: torch.device) -> Callable[[], tuple[bool, bool]]:
    """Seeds the host's generators. Returns a function to call once: has Python or NumPy drawn since, and has torch?"""
    seed_generators(seed)
    untouched = host_draws()
    seed_generators(seed)
    states = _torch_states(device)
    return lambda: (host_draws() != untouched, _torch_states(device) != states)


def _torch_states(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state()]
    if device.type in ("cuda", "mps"):
        states.append(getattr(torch, device.type).get_rng_state(device))
    return [state.numpy().tobytes() for state in states]


def dropout_rate(operator: Any) -> tuple[int, str] | None:
    """The place and the name of that argument, in a fused kernel that draws for itself."""
    names = [argument.name for argument in operator._schema.arguments]
    is_rate = (name in _DROPOUT_RATES or (operator._opname, name) == ("native_dropout", "p") for name in names)
    return next(compress(enumerate(names), is_rate), None)


class ConstantDraws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.is_complete = True  # whether every draw was of a kind that it knows

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator: Any = func
        if not hasattr(operator, "_schema"):
            return func(*args, **(kwargs or {}))
        kind, args, kwargs = operator._opname.removesuffix("_").removesuffix("_like"), list(args), dict(kwargs or {})
        names = [argument.name for argument in operator._schema.arguments]
        # Fused kernels draw for themselves, in the backward pass too.
        if rate := dropout_rate(operator):
            if rate[0] < len(args):
                args[rate[0]] = 0.0
            elif rate[1] in kwargs:
                kwargs[rate[1]] = 0.0
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self._overwrite(kind, result, dict(zip(names, args, strict=False)) | kwargs)
        return result

    def _overwrite(self, kind: str, result: Any, given: dict[str, Any]) -> None:
        if kind == "randperm":
            result.copy_(torch.arange(len(result)))
        elif kind == "randint":
            result.fill_((given.get("low", 0) + given["high"]) // 2)
        elif kind == "uniform":
            result.fill_(0.25 * given.get("from", 0) + 0.75 * given.get("to", 1))
        elif kind == "normal":
            result.fill_(0).add_(given.get("mean", 0)).add_(given.get("std", 1), alpha=0.5)
        elif kind in _CONSTANTS:
            result.fill_(_CONSTANTS[kind])
        else:
            self.is_complete = False
