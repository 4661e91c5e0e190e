"""A party's own torch module, seen as one flat array of weights."""

import importlib
import runpy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse

from oxteam.errors import UserError
from oxteam.federate.learn.problem import Matrix
from oxteam.federate.net.wire import Array, Arrays

_SEEDING = threading.Lock()  # torch has one generator, and parties may be threads


def build(factory: str | Callable[..., Any], inputs: int, outputs: int, seed: int) -> torch.nn.Module:
    """`factory` is a function of the numbers of inputs and outputs, or names one as FILE.py:NAME or MODULE:NAME."""
    if isinstance(factory, torch.nn.Module):
        raise UserError("For a table, model must be a function (inputs, outputs) that makes the module, not a module.")
    if isinstance(factory, str):
        place, _, name = factory.rpartition(":")
        try:
            found = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
            factory = found[name]
        except (OSError, ImportError, KeyError, ValueError) as error:
            raise UserError(f"Cannot find the model {factory} ({error}). Give FILE.py:FUNCTION.") from error
    assert callable(factory)
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = factory(inputs, outputs)
    if not isinstance(module, torch.nn.Module):
        raise UserError(f"The model's function returned a {type(module).__name__}. It must return a torch.nn.Module.")
    return module


class FlatModule:
    """The module's trainable parameters become views of `weights`, the shared ones first."""

    rate = 0.003

    def __init__(self, module: torch.nn.Module, personal: Sequence[str] = ()) -> None:
        self.module = module.float().cpu()
        named = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        own = {prefix: [name for name in named if f"{name}.".startswith(f"{prefix}.")] for prefix in personal}
        if not named or not all(own.values()):
            wanted = next((f" under {prefix!r}" for prefix, names in own.items() if not names), "")
            raise UserError(f"The module has no parameter to train{wanted}. Check its names and requires_grad.")
        kept = {name for names in own.values() for name in names}
        self.parameters = {name: named[name] for name in sorted(named, key=lambda name: name in kept)}
        self.shared = sum(parameter.numel() for name, parameter in named.items() if name not in kept)
        self.weights = torch.cat([one.detach().flatten() for one in self.parameters.values()]).numpy()
        self.gradient = np.zeros_like(self.weights)
        self.decay = np.concatenate([np.full(one.numel(), one.ndim > 1) for one in self.parameters.values()])
        gradients = self.split(self.gradient)
        for name, weights in self.split(self.weights).items():
            self.parameters[name].data = torch.from_numpy(weights)
            self.parameters[name].grad = torch.from_numpy(gradients[name])

    def state(self, weights: Array) -> Arrays:
        """A whole state dict, with `weights` for the trainable part."""
        whole = {name: values.numpy() for name, values in self.module.state_dict().items()}
        return whole | self.split(weights)

    def load(self, state: Arrays) -> None:
        try:
            shapes = {name: values.shape for name, values in self.module.state_dict().items()}
            self.module.load_state_dict({name: torch.tensor(state[name]).reshape(shapes[name]) for name in shapes})
        except (RuntimeError, KeyError) as error:
            raise UserError(f"The module is not the one that was trained ({error}). Give the same model.") from error

    def split(self, flat: Array) -> Arrays:
        parts = np.split(flat, np.cumsum([parameter.numel() for parameter in self.parameters.values()])[:-1])
        return {name: part.reshape(one.shape) for (name, one), part in zip(self.parameters.items(), parts, strict=True)}


class TableModule(FlatModule):
    """A module from prepared columns, (rows, inputs), to (rows, outputs)."""

    def __init__(self, module: torch.nn.Module, outputs: int, personal: Sequence[str]) -> None:
        super().__init__(module, personal)
        self._outputs = outputs

    def forward(self, inputs: Matrix, training: bool) -> Array:
        dense = inputs.toarray() if sparse.issparse(inputs) else inputs
        with torch.set_grad_enabled(training):
            self._result = self.module.train(training)(torch.from_numpy(np.array(dense[:, :-1], np.float32)))
        if self._result.numel() != len(dense) * self._outputs:
            shape = tuple(self._result.shape)
            raise UserError(f"The module returned the shape {shape}, where {(len(dense), self._outputs)} is needed.")
        return np.asarray(self._result.detach().numpy()).reshape(len(dense), self._outputs)

    def backward(self, output_grads: Array) -> Array:
        self.gradient[:] = 0
        self._result.backward(torch.from_numpy(output_grads).reshape(self._result.shape))
        return self.gradient
