"""Measuring with JAX."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oxteam.bench import workloads
from oxteam.bench.backend import Step
from oxteam.bench.config import Size
from oxteam.bench.timing import Call
from oxteam.graphs import costs, jax_network

_BETAS, _EPSILON = (0.9, 0.999), 1e-8  # torch's defaults

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch uses the same card


def devices(platform: str) -> list[Any]:
    with suppress(RuntimeError):
        return list(jax.devices(platform))
    return []


def adam_step(state: tuple[Any, Any, Any, Any], sample: tuple[Any, ...], dtype: Any) -> tuple[Any, Any, Any, Any]:
    """`state` is the steps taken, the weights and Adam's two moments."""
    taken, weights, means, squares = state
    gradients, taken = jax.grad(jax_network.loss)(weights, *sample, dtype=dtype), taken + 1
    means = jax.tree.map(lambda old, new: _BETAS[0] * old + (1 - _BETAS[0]) * new, means, gradients)
    squares = jax.tree.map(lambda old, new: _BETAS[1] * old + (1 - _BETAS[1]) * new**2, squares, gradients)

    def moved(weight: Any, mean: Any, square: Any) -> Any:
        scale = jnp.sqrt(square / (1 - _BETAS[1] ** taken)) + _EPSILON
        return weight - workloads.LR * mean / (1 - _BETAS[0] ** taken) / scale

    return taken, jax.tree.map(moved, weights, means, squares), means, squares


class JaxBackend:
    framework, half = "jax", "bfloat16"
    workloads: tuple[str, ...] = ("graph",)

    def __init__(self, device: Any) -> None:
        self._put = partial(jax.device_put, device=device)

    def product(self, side: int, half: bool) -> Call:
        a = self._put(np.random.default_rng(0).standard_normal((side, side), np.float32))
        a = a.astype(self.half) if half else a
        return _repeated(_compiled(lambda _, a: a @ a, half, a + 0, a), a + 0, a)

    def addition(self, length: int) -> Call:
        a, b = (self._put(np.ones(length, np.float32)) + 0 for _ in range(2))
        return _repeated(_compiled(jnp.add, False, a, b), a, b)

    def step(self, workload: str, size: Size, half: bool) -> Step:
        work = workloads.make(workload, size)
        weights = {name: weight.numpy() for name, weight in work.model.state_dict().items()}
        state = self._put((np.float32(0), weights, *(jax.tree.map(np.zeros_like, weights) for _ in range(2))))
        sample = self._put(tuple(part.numpy() for part in work.sample))
        program = _compiled(partial(adam_step, dtype=self.half if half else "float32"), half, state, sample)
        plan = program.memory_analysis()
        memory = plan and plan.temp_size_in_bytes + plan.argument_size_in_bytes
        return Step(_repeated(program, state, sample), None, costs.training_flops(size.nodes, size.edges), memory)


def _compiled(function: Any, half: bool, state: Any, fixed: Any) -> Any:
    """`function(state, fixed)`, whose result takes the place of `state`."""
    with jax.default_matmul_precision(None if half else "highest"):  # by default, accelerators narrow float32
        return jax.jit(function, donate_argnums=0, keep_unused=True).lower(state, fixed).compile()


def _repeated(program: Any, state: Any, fixed: Any) -> Call:
    def call() -> None:
        nonlocal state
        state = jax.block_until_ready(program(state, fixed))

    return call
