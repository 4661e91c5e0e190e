"""Graphs of any size that are shaped like a detector's, for benchmarks that need no data."""

import numpy as np
import torch

_LAYERS = 10
_REACH = 12  # an edge ends within this many hits, in phi, of the point above its start


def generate(nodes: int, edges: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Coordinates, edges and truth. Nodes and edges come in random order, which is the worst for the cache."""
    random, per_layer = np.random.default_rng(seed), max(1, nodes // _LAYERS)
    layer, place = np.divmod(np.arange(nodes), per_layer)
    x = np.stack([layer / _LAYERS, place / per_layer, random.random(nodes)], 1) * 2 - 1
    sources, sideways = random.integers(0, nodes - per_layer, edges), random.integers(-_REACH, _REACH + 1, edges)
    targets = np.minimum((layer[sources] + 1) * per_layer + (place[sources] + sideways) % per_layer, nodes - 1)
    names = random.permutation(nodes)
    return (
        torch.tensor(x[names.argsort()], dtype=torch.float32),
        torch.tensor(names[np.stack([sources, targets])]),
        torch.tensor(abs(sideways) <= _REACH // 4, dtype=torch.float32),
    )
