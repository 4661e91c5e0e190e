"""The interaction network of Ju et al. (arXiv:2210.12247): its weights, its plain implementation and its loss."""

import torch
import torch.nn.functional as F
from torch import nn

from oxteam.errors import UserError
from oxteam.graphs import costs, tuned
from oxteam.graphs.costs import FEATURES, HIDDEN, LATENT, STEPS, TRUE_EDGE_WEIGHT
from oxteam.ops.segments import first_outside

_ALWAYS_KEPT_BYTES = 64_000_000
_SHARE_OF_FREE_MEMORY = 0.4  # the backward pass needs room too, and so may other workers


class MLP(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, HIDDEN), nn.Linear(HIDDEN, LATENT)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.second(F.relu(self.first(x), inplace=True)), inplace=True)


class InteractionNetwork(nn.Module):
    """Scores each edge of a graph of detector hits, after each of eight steps of message passing.

    `tuned=False` runs the plain implementation, on the same weights. `recompute` trades time for memory in the tuned
    one; by default it does so when memory is short.
    """

    def __init__(self, *, tuned: bool = True, recompute: bool | None = None) -> None:
        super().__init__()
        self.tuned, self.recompute = tuned, recompute
        self.node_encoder, self.edge_encoder = MLP(FEATURES), MLP(2 * LATENT)
        self.node_update, self.edge_update = MLP(6 * LATENT), MLP(4 * LATENT)
        self.output = nn.Linear(LATENT, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):  # from torch's own initialisation, training stalls
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
                nn.init.zeros_(layer.bias)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        """Logits (steps, edges), from coordinates (nodes, 3) and each edge's source and target (2, edges)."""
        compiling = torch.compiler.is_compiling()  # the compiler gets the plain one, which it can see into
        if not compiling:
            _check(x, edge_index, self.output.weight)
        nodes = self.node_encoder(x.to(self.output.weight.dtype))
        if compiling or not self.tuned:
            return self._plain(nodes, *edge_index.long())
        return tuned.logits(self, nodes, edge_index.long(), self._recomputes(nodes, edge_index.shape[1]))

    def _plain(self, first_nodes: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        def ends(nodes: torch.Tensor) -> list[torch.Tensor]:
            return [nodes.index_select(0, sources), nodes.index_select(0, targets)]

        def sums(edges: torch.Tensor) -> list[torch.Tensor]:
            zeros = (len(first_nodes), edges.shape[1])
            return [edges.new_zeros(zeros).index_add_(0, end, edges) for end in (targets, sources)]

        first_edges = self.edge_encoder(torch.cat(ends(first_nodes), 1))
        nodes, edges, logits = first_nodes, first_edges, []
        for _ in range(STEPS):
            nodes, edges = torch.cat([first_nodes, nodes], 1), torch.cat([first_edges, edges], 1)
            nodes = self.node_update(torch.cat([nodes, *sums(edges)], 1))
            edges = self.edge_update(torch.cat([edges, *ends(nodes)], 1))
            logits.append(self.output(edges)[:, 0])
        return torch.stack(logits)

    def _recomputes(self, nodes: torch.Tensor, edges: int) -> bool:
        if self.recompute is not None:
            return self.recompute
        if (kept := costs.kept_numbers(len(nodes), edges) * nodes.element_size()) < _ALWAYS_KEPT_BYTES:
            return False
        from oxteam.train.worker.devices import free_memory

        free = free_memory(nodes.device)
        if nodes.is_cuda:
            free += torch.cuda.memory_reserved(nodes.device) - torch.cuda.memory_allocated(nodes.device)
        return kept > _SHARE_OF_FREE_MEMORY * free


def edge_loss(logits: torch.Tensor, truth: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The log loss, with true edges counted twice, as a mean over steps and edges; and the edges, for `oxteam.fit`."""
    if truth.shape != logits.shape[-1:]:
        raise UserError(f"truth has shape {tuple(truth.shape)}. Give one 0 or 1 for each of {logits.shape[-1]} edges.")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    truth = truth.to(logits.dtype)
    weights = 1 + (TRUE_EDGE_WEIGHT - 1) * truth
    total = F.binary_cross_entropy_with_logits(logits, truth.expand_as(logits), weights, reduction="sum")
    return total / max(1, logits.numel()), len(truth)


def _check(x: torch.Tensor, edge_index: torch.Tensor, weight: torch.Tensor) -> None:
    if not (isinstance(x, torch.Tensor) and isinstance(edge_index, torch.Tensor)):
        raise UserError(f"x and edge_index must be tensors, not {type(x).__name__} and {type(edge_index).__name__}.")
    if x.ndim != 2 or x.shape[1] != FEATURES:
        raise UserError(f"x must have the shape (nodes, {FEATURES}), not {tuple(x.shape)}.")
    if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.dtype not in (torch.int32, torch.int64):
        given = f"{edge_index.dtype} of {tuple(edge_index.shape)}"
        raise UserError(f"edge_index must be int32 or int64 of shape (2, edges), not {given}.")
    if not x.device == edge_index.device == weight.device:
        raise UserError(
            f"x is on {x.device}, edge_index on {edge_index.device} and the network on {weight.device}. Choose one."
        )
    if not (finite := x.isfinite().all(1)).all():
        raise UserError(f"Node {int((~finite).nonzero()[0])} has a NaN or infinite coordinate. Mend or remove it.")
    if (at := first_outside(edge_index, len(x))) is not None:
        raise UserError(
            f"Edge {at % edge_index.shape[1]} names node {int(edge_index.flatten()[at])}, which does not exist: "
            f"there are {len(x)} nodes, numbered from 0."
        )
