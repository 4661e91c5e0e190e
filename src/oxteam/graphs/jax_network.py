"""The same network in JAX, which is the route to TPUs. It has the tuned algebra, and leaves fusion to XLA."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oxteam.graphs.costs import LATENT, STEPS, TRUE_EDGE_WEIGHT

Weights = Mapping[str, Array]  # named and shaped as in the torch network's state_dict


def logits(weights: Weights, x: Array, edge_index: Array) -> Array:
    """(steps, edges). JAX does not check indices: every edge must name nodes that exist."""
    sources, targets = edge_index

    def first(mlp: str) -> tuple[list[Array], Array]:
        """The first layer's weights, for each 64 of its inputs, and its bias."""
        weight = weights[f"{mlp}.first.weight"].T
        return jnp.split(weight, max(1, len(weight) // LATENT)), weights[f"{mlp}.first.bias"]

    def finish(mlp: str, hidden: Array) -> Array:
        return jax.nn.relu(jax.nn.relu(hidden) @ weights[f"{mlp}.second.weight"].T + weights[f"{mlp}.second.bias"])

    def from_ends(nodes: Array, blocks: list[Array]) -> Array:
        return (nodes @ blocks[0])[sources] + (nodes @ blocks[1])[targets]

    def to_nodes(nodes: Array, edges: Array, blocks: list[Array]) -> Array:
        sums = (jax.ops.segment_sum(edges, ends, len(nodes)) for ends in (targets, sources))
        return jnp.concatenate([nodes, *sums], 1) @ jnp.concatenate(blocks)

    blocks, bias = first("node_encoder")
    nodes = finish("node_encoder", x @ blocks[0] + bias)
    blocks, bias = first("edge_encoder")
    edges = finish("edge_encoder", from_ends(nodes, blocks) + bias)
    (node_blocks, node_bias), (edge_blocks, edge_bias) = first("node_update"), first("edge_update")
    node_term, edge_term = to_nodes(nodes, edges, node_blocks[::2]) + node_bias, edges @ edge_blocks[0] + edge_bias

    scores = []
    for _ in range(STEPS):
        nodes = finish("node_update", node_term + to_nodes(nodes, edges, node_blocks[1::2]))
        edges = finish("edge_update", edge_term + edges @ edge_blocks[1] + from_ends(nodes, edge_blocks[2:]))
        scores.append(edges @ weights["output.weight"][0] + weights["output.bias"])
    return jnp.stack(scores)


def loss(weights: Weights, x: Array, edge_index: Array, truth: Array, dtype: Any = jnp.float32) -> Array:
    """As `edge_loss`, with the network computed in `dtype`."""
    narrow = {name: weight.astype(dtype) for name, weight in weights.items()}
    scores = logits(narrow, x.astype(dtype), edge_index).astype(truth.dtype)
    losses = TRUE_EDGE_WEIGHT * truth * jax.nn.softplus(-scores) + (1 - truth) * jax.nn.softplus(scores)
    return losses.sum() / max(1, losses.size)
