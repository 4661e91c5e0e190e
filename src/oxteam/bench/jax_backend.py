"""Measuring with JAX."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers

from oxteam.bench import workloads
from oxteam.bench.backend import Step
from oxteam.bench.config import Size, Subject
from oxteam.bench.timing import Call
from oxteam.graphs import costs, jax_network

adam_state, _adam_update, _weights_of = optimizers.adam(workloads.LR)  # its defaults are torch's

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch uses the same card


def devices(platform: str) -> list[Any]:
    with suppress(RuntimeError):
        return list(jax.devices(platform))
    return []


def adam_step(state: tuple[Any, Any], sample: tuple[Any, ...], dtype: Any) -> tuple[Any, Any]:
    """`state` is the steps taken, and the weights with Adam's two moments."""
    taken, before = state
    gradients = jax.grad(jax_network.loss)(_weights_of(before), *sample, dtype=dtype)
    return taken + 1, _adam_update(taken, gradients, before)


class JaxBackend:
    framework, half = "jax", "bfloat16"

    def __init__(self, device: Any) -> None:
        self._put = partial(jax.device_put, device=device)

    def product(self, side: int, half: bool) -> Call:
        a = self._put(np.random.default_rng(0).standard_normal((side, side), np.float32))
        a = a.astype(self.half) if half else a
        return _repeated(_compiled(lambda _, a: a @ a, half, a + 0, a), a + 0, a)

    def addition(self, length: int) -> Call:
        a, b = (self._put(np.ones(length, np.float32)) + 0 for _ in range(2))
        return _repeated(_compiled(jnp.add, False, a, b), a, b)

    def runs(self, workload: Subject) -> bool:
        return workload == "graph"

    def step(self, workload: Subject, size: Size, half: bool) -> Step:
        work = workloads.make(workload, size)
        weights = {name: weight.numpy() for name, weight in work.model.state_dict().items()}
        state = self._put((np.float32(0), adam_state(weights)))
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
