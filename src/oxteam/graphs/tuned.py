"""The tuned implementation: the plain one's arithmetic rearranged, with a backward pass written by hand.

- A layer's product with joined inputs is a sum of products with each. So a node is projected once, and its edges gather
  the result, where the plain one joins both ends to every edge and multiplies there.
- The encoders' share of each update is the same in every step. It is computed once, and its gradient is summed first.
- Rows go through a whole MLP a block at a time, so that what one operator writes is in the cache for the next.

A node's row in `state` is its own 64 numbers, the sum of its outgoing edges, and the sum of its incoming edges.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from oxteam.graphs import blocks
from oxteam.graphs.blocks import Block, keep_where_positive
from oxteam.graphs.costs import HIDDEN, LATENT, STEPS

if TYPE_CHECKING:
    from oxteam.graphs.network import InteractionNetwork


class EdgeWeights(NamedTuple):
    ends: Tensor  # (2 hidden, latent): for sources above, for targets below
    bias: Tensor
    second: Tensor
    second_bias: Tensor


class CoreWeights(NamedTuple):
    node_fixed: Tensor  # on the encoders' state
    node_state: Tensor
    node_bias: Tensor
    node_second: Tensor
    node_second_bias: Tensor
    edge_fixed: Tensor
    edge_state: Tensor
    output: Tensor


class Layer(NamedTuple):
    """What the encoders, or one step, leave for the backward pass. What is None is recomputed, or does not exist."""

    state: Tensor
    edges: Tensor
    node_hidden: Tensor | None
    edge_hidden: Tensor | None


def logits(network: "InteractionNetwork", nodes: Tensor, edge_index: Tensor, recompute: bool) -> Tensor:
    """From the encoded `nodes`. Under autocast, all is computed in their type."""
    weights = [weight.to(nodes.dtype) for weight in _rearranged(network)]
    order = edge_index[0].argsort(stable=True)  # so that one end of each gather and sum runs through memory in order
    with torch.autocast(nodes.device.type, enabled=False):
        graph, learning = blocks.cut(edge_index[:, order], nodes), torch.is_grad_enabled()
        ordered: Tensor = _Steps.apply(graph, len(order), learning, recompute, nodes, *weights)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return ordered.index_select(1, places) + network.output.bias.to(nodes.dtype)


def _rearranged(network: "InteractionNetwork") -> list[Tensor]:
    encoder, node, edge = network.edge_encoder, network.node_update, network.edge_update
    own, incoming, outgoing = node.first.weight.split(2 * LATENT, 1)
    fixed, state = torch.stack([own, outgoing, incoming], 1).split(LATENT, 2)
    edge_fixed, edge_state, *ends = edge.first.weight.split(LATENT, 1)
    return [
        *(torch.cat(encoder.first.weight.split(LATENT, 1)), encoder.first.bias, *encoder.second.parameters()),
        *(torch.cat(ends), edge.first.bias, *edge.second.parameters()),
        *(fixed.flatten(1), state.flatten(1), node.first.bias, *node.second.parameters()),
        *(edge_fixed.contiguous(), edge_state.contiguous(), network.output.weight.contiguous()),
    ]


def _named(weights: Sequence[Tensor]) -> tuple[EdgeWeights, EdgeWeights, CoreWeights]:
    return EdgeWeights(*weights[:4]), EdgeWeights(*weights[4:8]), CoreWeights(*weights[8:])


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: list[Block], edges: int, learning: bool, recompute: bool, nodes: Tensor, *weights: Tensor
    ) -> Tensor:
        learning = learning and any(ctx.needs_input_grad)
        forward = _Forward(graph, edges, len(nodes), weights, keep_hidden=learning and not recompute)
        layers = [forward.encode(nodes)]
        forward.hoist(layers[0])
        scores = nodes.new_empty(STEPS, edges)
        for step in range(STEPS):
            layers = [*(layers if learning else []), forward.step(layers[-1], scores[step])]
        ctx.graph, ctx.weights = graph, len(weights)
        ctx.save_for_backward(*weights, *(tensor for layer in layers for tensor in layer))
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor | None, ...]:
        saved, size = ctx.saved_tensors, len(Layer._fields)
        layers = [Layer(*saved[at : at + size]) for at in range(ctx.weights, len(saved), size)]
        with torch.autocast(d_scores.device.type, enabled=False):
            backward = _Backward(ctx.graph, saved[: ctx.weights], layers[0])
            for step in reversed(range(STEPS)):
                backward.step(layers[step], layers[step + 1], d_scores[step].contiguous())
            return None, None, None, None, backward.encoder(layers[0]), *backward.d_weights


class _Forward:
    def __init__(
        self, graph: list[Block], edges: int, nodes: int, weights: Sequence[Tensor], keep_hidden: bool
    ) -> None:
        self.graph, self.edges, self.nodes, self.keep_hidden = graph, edges, nodes, keep_hidden
        self.encoder, self.update, self.core = _named(weights)
        self.new = weights[0].new_empty
        self.node_spans = blocks.spans(nodes, weights[0])
        self.ends = self.new(nodes, 2 * HIDDEN)

    def encode(self, nodes: Tensor) -> Layer:
        state = self.new(self.nodes, 3 * LATENT)
        state[:, :LATENT] = nodes
        return self._edges(None, state, None, None)

    def hoist(self, encoded: Layer) -> None:
        self.node_term = torch.addmm(self.core.node_bias, encoded.state, self.core.node_fixed.T)
        self.edge_term = torch.addmm(self.update.bias, encoded.edges, self.core.edge_fixed.T)

    def step(self, before: Layer, scores: Tensor) -> Layer:
        core, state = self.core, self.new(self.nodes, 3 * LATENT)
        kept = self.new(self.nodes, HIDDEN) if self.keep_hidden else None
        for rows in self.node_spans:
            hidden = self.node_hidden(before, rows, None if kept is None else kept[rows])
            nodes = torch.addmm(core.node_second_bias, hidden, core.node_second.T)
            torch.clamp_min(nodes, 0, out=state[rows, :LATENT])
        return self._edges(before, state, kept, scores)

    def node_hidden(self, before: Layer, rows: slice, out: Tensor | None = None) -> Tensor:
        return torch.addmm(self.node_term[rows], before.state[rows], self.core.node_state.T, out=out).relu_()

    def project(self, state: Tensor, weights: EdgeWeights) -> None:
        torch.mm(state[:, :LATENT], weights.ends.T, out=self.ends)

    def edge_hidden(self, before: Layer | None, block: Block, out: Tensor | None = None) -> Tensor:
        """After `project`. With nothing `before`, it is the encoder's."""
        if before is None:
            out = (self.new(block.rows.stop - block.rows.start, HIDDEN) if out is None else out).zero_()
            block.gather_relu(out, self.encoder.bias.expand_as(out), self.ends)
        else:
            out = torch.mm(before.edges[block.rows], self.core.edge_state.T, out=out)
            block.gather_relu(out, self.edge_term[block.rows], self.ends)
        return out

    def _edges(self, before: Layer | None, state: Tensor, node_hidden: Tensor | None, scores: Tensor | None) -> Layer:
        weights = self.encoder if before is None else self.update
        self.project(state, weights)
        sums, edges = state[:, LATENT:].zero_(), self.new(self.edges, LATENT)
        kept = self.new(self.edges, HIDDEN) if self.keep_hidden else None
        for block in self.graph:
            hidden = self.edge_hidden(before, block, None if kept is None else kept[block.rows])
            made = torch.addmm(weights.second_bias, hidden, weights.second.T, out=edges[block.rows]).relu_()
            if scores is not None:
                torch.mm(made, self.core.output.T, out=scores[block.rows, None])
            block.scatter(made, sums)
        return Layer(state, edges, node_hidden, kept)


class _Backward:
    """`d_x` is the loss's gradient with respect to `x`. Those of the state and the edges are overwritten each step."""

    def __init__(self, graph: list[Block], weights: Sequence[Tensor], encoded: Layer) -> None:
        state, edges = encoded.state, encoded.edges
        self.again = _Forward(graph, len(edges), len(state), weights, keep_hidden=False)
        if encoded.edge_hidden is None:
            self.again.hoist(encoded)
        self.core, wide = self.again.core, torch.promote_types(state.dtype, torch.float32)
        self.d_weights = [torch.zeros_like(weight, dtype=wide) for weight in weights]
        self.d_encoder, self.d_update, self.d_core = _named(self.d_weights)
        self.d_state, self.d_edges = torch.zeros_like(state), torch.zeros_like(edges)
        self.d_node_term, self.d_edge_term = state.new_zeros(len(state), HIDDEN), edges.new_zeros(len(edges), HIDDEN)
        self.d_ends = state.new_empty(len(state), 2 * HIDDEN)

    def step(self, before: Layer, after: Layer, d_scores: Tensor) -> None:
        core, d_core = self.core, self.d_core
        self._edges(before, after, d_scores)
        for rows in self.again.node_spans:
            d_nodes = self._through_ends(after, rows, self.again.update, self.d_update)
            keep_where_positive(d_nodes, after.state[rows, :LATENT])
            hidden = self.again.node_hidden(before, rows) if after.node_hidden is None else after.node_hidden[rows]
            _learn(d_nodes, hidden, d_core.node_second, d_core.node_second_bias)
            d_hidden = d_nodes @ core.node_second
            keep_where_positive(d_hidden, hidden, self.d_node_term[rows])
            _learn(d_hidden, before.state[rows], d_core.node_state)
            torch.mm(d_hidden, core.node_state, out=self.d_state[rows])

    def encoder(self, encoded: Layer) -> Tensor:
        """Back through the hoisted terms and the edge encoder, to the encoded nodes."""
        core, d_core = self.core, self.d_core
        _learn(self.d_node_term, encoded.state, d_core.node_fixed, d_core.node_bias)
        _learn(self.d_edge_term, encoded.edges, d_core.edge_fixed, self.d_update.bias)
        torch.addmm(self.d_state, self.d_node_term, core.node_fixed, out=self.d_state)
        torch.addmm(self.d_edges, self.d_edge_term, core.edge_fixed, out=self.d_edges)
        self._edges(None, encoded, self.d_edges.new_zeros(len(self.d_edges)))
        self.d_encoder.bias.add_(self.d_ends[:, :HIDDEN].sum(0))  # each edge went to one source
        return self._through_ends(encoded, slice(None), self.again.encoder, self.d_encoder)

    def _edges(self, before: Layer | None, after: Layer, d_scores: Tensor) -> None:
        again, core = self.again, self.core
        weights, d_weights = (again.encoder, self.d_encoder) if before is None else (again.update, self.d_update)
        if after.edge_hidden is None:
            again.project(after.state, weights)
        self.d_ends.zero_()
        for block in again.graph:
            rows = block.rows
            edges, d_edges = after.edges[rows], self.d_edges[rows]
            block.gather_gated(d_edges, d_scores[rows], core.output, self.d_state[:, LATENT:], edges)
            hidden = again.edge_hidden(before, block) if after.edge_hidden is None else after.edge_hidden[rows]
            _learn(d_edges, hidden, d_weights.second, d_weights.second_bias)
            d_hidden = d_edges @ weights.second
            keep_where_positive(d_hidden, hidden, None if before is None else self.d_edge_term[rows])
            block.scatter(d_hidden, self.d_ends)
            if before is not None:
                _learn(d_scores[rows, None], edges, self.d_core.output)
                _learn(d_hidden, before.edges[rows], self.d_core.edge_state)
                torch.mm(d_hidden, core.edge_state, out=d_edges)

    def _through_ends(self, after: Layer, rows: slice, weights: EdgeWeights, d_weights: EdgeWeights) -> Tensor:
        _learn(self.d_ends[rows], after.state[rows, :LATENT], d_weights.ends)
        return torch.addmm(self.d_state[rows, :LATENT], self.d_ends[rows], weights.ends)


def _learn(d_outputs: Tensor, inputs: Tensor, d_weight: Tensor, d_bias: Tensor | None = None) -> None:
    """Add some rows' share to a linear layer's gradients."""
    d_weight += d_outputs.T @ inputs
    if d_bias is not None:
        d_bias += d_outputs.sum(0, dtype=d_bias.dtype)
