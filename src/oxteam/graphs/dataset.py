"""Graphs as a dataset for `fit`: each micro-batch is one graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from oxteam.graphs import costs
from oxteam.graphs.events import Graph
from oxteam.graphs.network import InteractionNetwork, edge_loss

# The operators' own overhead on any graph takes about as long as this much arithmetic.
_FLOPS_OF_OVERHEAD = 4e8
_MOST_TURN = 0.3  # standard deviations

Sample = tuple[torch.Tensor, ...]


@dataclass
class GraphDataset:
    graphs: Sequence[Graph]

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, row: int) -> Sample:
        graph = self.graphs[row]
        return tuple(torch.as_tensor(part) for part in (graph.x, graph.edge_index, graph.truth) if part is not None)

    def row_costs(self) -> list[float]:
        return [_FLOPS_OF_OVERHEAD + costs.training_flops(len(graph.x), graph.edges) for graph in self.graphs]


def collate_one(samples: list[Sample]) -> Sample:
    (sample,) = samples
    return sample


def step(network: nn.Module, sample: Sample) -> dict[str, Any]:
    x, edge_index, truth = sample
    logits = network(x, edge_index)
    loss, edges = edge_loss(logits, truth)
    # Copied, as a view would take every step's logits with it to the driver.
    return {"loss": loss, "weight": edges, "output": logits[-1].detach().clone(), "target": truth}


def augmented_step(network: nn.Module, sample: Sample) -> dict[str, Any]:
    """A detector is round, so a graph may be mirrored and turned a little in phi, which must be standardised."""
    x, *rest = sample
    if network.training:
        mirror, turn = (2 * torch.rand(2) - 1).tolist()
        x = x * x.new_tensor([1, math.copysign(1, mirror), 1]) + x.new_tensor([0, _MOST_TURN * turn, 0])
    return step(network, (x, *rest))


class EdgeScorer(nn.Module):
    """The last step's probabilities, for a batch of one graph."""

    def __init__(self, network: InteractionNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Sample) -> torch.Tensor:
        logits: torch.Tensor = self.network(batch[0][0], batch[1][0])[-1]
        return logits.cpu().double().sigmoid()  # an Apple GPU has no float64
