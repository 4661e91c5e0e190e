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
from oxteam.graphs.blocks import EdgeBlock, keep_where_positive
from oxteam.graphs.costs import HIDDEN, LATENT, STEPS
from oxteam.graphs.linear import TunedLinear

if TYPE_CHECKING:
    from oxteam.graphs.network import InteractionNetwork


class Layers(NamedTuple):
    """The network's layers, cut by what they read. `ends` give a source's share, and then a target's."""

    encoder_ends: TunedLinear
    encoder_second: TunedLinear
    node_fixed: TunedLinear  # of the encoders' state
    node_state: TunedLinear
    node_second: TunedLinear
    edge_fixed: TunedLinear
    edge_state: TunedLinear
    edge_ends: TunedLinear
    edge_second: TunedLinear

    @classmethod
    def of(cls, weights: Sequence[Tensor]) -> "Layers":
        return cls(*map(TunedLinear, weights[::2], weights[1::2]))

    def for_edges(self, encoding: bool) -> tuple[TunedLinear, TunedLinear]:
        return (self.encoder_ends, self.encoder_second) if encoding else (self.edge_ends, self.edge_second)


class Stage(NamedTuple):
    """What the encoders, or one step, leave for the backward pass. What is None is recomputed, or does not exist."""

    state: Tensor
    edges: Tensor
    node_hidden: Tensor | None
    edge_hidden: Tensor | None


def logits(network: "InteractionNetwork", nodes: Tensor, edge_index: Tensor, recompute: bool) -> Tensor:
    """From the encoded `nodes`. Under autocast, all is computed in their type."""
    weights = [None if weight is None else weight.to(nodes.dtype).contiguous() for weight in _rearranged(network)]
    order = edge_index[0].argsort(stable=True)  # so that one end of each gather and sum runs through memory in order
    with torch.autocast(nodes.device.type, enabled=False):
        graph, learning = blocks.cut(edge_index[:, order], nodes), torch.is_grad_enabled()
        ordered: Tensor = _Steps.apply(graph, len(order), learning, recompute, nodes, *weights)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return ordered.index_select(1, places) + network.output.bias.to(nodes.dtype)


def _rearranged(network: "InteractionNetwork") -> list[Tensor | None]:
    """The output's weights, and then a weight and a bias for each of `Layers`."""
    encoder, node, edge = network.edge_encoder, network.node_update, network.edge_update
    own, incoming, outgoing = node.first.weight.split(2 * LATENT, 1)
    node_fixed, node_state = torch.stack([own, outgoing, incoming], 1).split(LATENT, 2)
    edge_fixed, edge_state, *edge_ends = edge.first.weight.split(LATENT, 1)
    at_source = torch.cat([encoder.first.bias, torch.zeros_like(encoder.first.bias)])  # each edge has one source
    layers = [
        (torch.cat(encoder.first.weight.split(LATENT, 1)), at_source),
        (encoder.second.weight, encoder.second.bias),
        (node_fixed.flatten(1), node.first.bias),
        (node_state.flatten(1), None),
        (node.second.weight, node.second.bias),
        (edge_fixed, edge.first.bias),
        (edge_state, None),
        (torch.cat(edge_ends), None),
        (edge.second.weight, edge.second.bias),
    ]
    return [network.output.weight, *(part for layer in layers for part in layer)]


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: list[EdgeBlock], edges: int, learning: bool, recompute: bool, nodes: Tensor, *weights: Tensor
    ) -> Tensor:
        learning = learning and any(ctx.needs_input_grad)
        forward = _Forward(graph, edges, len(nodes), weights, keep_hidden=learning and not recompute)
        stages = [forward.encode(nodes)]
        forward.hoist(stages[0])
        scores = nodes.new_empty(STEPS, edges)
        for step in range(STEPS):
            stages = [*(stages if learning else []), forward.step(stages[-1], scores[step])]
        ctx.graph, ctx.weights = graph, len(weights)
        ctx.save_for_backward(*weights, *(tensor for stage in stages for tensor in stage))
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor | None, ...]:
        saved, size = ctx.saved_tensors, len(Stage._fields)
        stages = [Stage(*saved[at : at + size]) for at in range(ctx.weights, len(saved), size)]
        with torch.autocast(d_scores.device.type, enabled=False):
            backward = _Backward(ctx.graph, saved[: ctx.weights], stages[0])
            for step in reversed(range(STEPS)):
                backward.step(stages[step], stages[step + 1], d_scores[step].contiguous())
            d_nodes = backward.encoder(stages[0])
        d_weights = (part for layer in backward.layers for part in layer.gradients())
        return None, None, None, None, d_nodes, backward.d_output, *d_weights


class _Forward:
    def __init__(
        self, graph: list[EdgeBlock], edges: int, nodes: int, weights: Sequence[Tensor], keep_hidden: bool
    ) -> None:
        self.graph, self.edges, self.nodes, self.keep_hidden = graph, edges, nodes, keep_hidden
        self.output, self.layers = weights[0], Layers.of(weights[1:])
        self.new, self.node_spans = self.output.new_empty, blocks.spans(nodes, self.output)
        self.ends = self.new(nodes, 2 * HIDDEN)

    def encode(self, nodes: Tensor) -> Stage:
        state = self.new(self.nodes, 3 * LATENT)
        state[:, :LATENT] = nodes
        return self._edges(None, state, None, None)

    def hoist(self, encoded: Stage) -> None:
        self.node_term = self.layers.node_fixed.forward(encoded.state)
        self.edge_term = self.layers.edge_fixed.forward(encoded.edges)

    def step(self, before: Stage, scores: Tensor) -> Stage:
        state = self.new(self.nodes, 3 * LATENT)
        kept = self.new(self.nodes, HIDDEN) if self.keep_hidden else None
        for rows in self.node_spans:
            hidden = self.node_hidden(before, rows, None if kept is None else kept[rows])
            self.layers.node_second.forward(hidden, state[rows, :LATENT], relu=True)
        return self._edges(before, state, kept, scores)

    def node_hidden(self, before: Stage, rows: slice, out: Tensor | None = None) -> Tensor:
        return self.layers.node_state.forward(before.state[rows], out, self.node_term[rows], relu=True)

    def edge_hidden(self, before: Stage | None, block: EdgeBlock, out: Tensor | None = None) -> Tensor:
        """From the nodes' shares in `ends`. With nothing `before`, it is the encoder's."""
        if before is None:
            out = (self.new(block.rows.stop - block.rows.start, HIDDEN) if out is None else out).zero_()
        else:
            out = self.layers.edge_state.forward(before.edges[block.rows], out, self.edge_term[block.rows])
        block.gather_relu(out, self.ends)
        return out

    def _edges(self, before: Stage | None, state: Tensor, node_hidden: Tensor | None, scores: Tensor | None) -> Stage:
        ends, second = self.layers.for_edges(encoding=before is None)
        ends.forward(state[:, :LATENT], self.ends)
        sums, edges = state[:, LATENT:].zero_(), self.new(self.edges, LATENT)
        kept = self.new(self.edges, HIDDEN) if self.keep_hidden else None
        for block in self.graph:
            hidden = self.edge_hidden(before, block, None if kept is None else kept[block.rows])
            made = second.forward(hidden, edges[block.rows], relu=True)
            if scores is not None:
                torch.mm(made, self.output.T, out=scores[block.rows, None])
            block.scatter(made, sums)
        return Stage(state, edges, node_hidden, kept)


class _Backward:
    """`d_x` is the loss's gradient with respect to `x`. Those of the state and the edges are overwritten each step."""

    def __init__(self, graph: list[EdgeBlock], weights: Sequence[Tensor], encoded: Stage) -> None:
        state, edges = encoded.state, encoded.edges
        self.recomputed = _Forward(graph, len(edges), len(state), weights, keep_hidden=False)
        if encoded.edge_hidden is None:
            self.recomputed.hoist(encoded)
        self.layers = self.recomputed.layers
        self.d_output = torch.zeros_like(self.recomputed.output, dtype=torch.promote_types(state.dtype, torch.float32))
        self.d_state, self.d_edges = torch.zeros_like(state), torch.zeros_like(edges)
        self.d_node_term, self.d_edge_term = state.new_zeros(len(state), HIDDEN), edges.new_zeros(len(edges), HIDDEN)
        self.d_ends = state.new_empty(len(state), 2 * HIDDEN)

    def step(self, before: Stage, after: Stage, d_scores: Tensor) -> None:
        layers = self.layers
        self._edges(before, after, d_scores)
        for rows in self.recomputed.node_spans:
            nodes, d_state = after.state[rows, :LATENT], self.d_state[rows]
            d_nodes = layers.edge_ends.backward(nodes, self.d_ends[rows], term=d_state[:, :LATENT])
            keep_where_positive(d_nodes, nodes)
            hidden = self.recomputed.node_hidden(before, rows) if after.node_hidden is None else after.node_hidden[rows]
            d_hidden = layers.node_second.backward(hidden, d_nodes)
            keep_where_positive(d_hidden, hidden, self.d_node_term[rows])
            layers.node_state.backward(before.state[rows], d_hidden, d_state)

    def encoder(self, encoded: Stage) -> Tensor:
        """Back through the hoisted terms and the edge encoder, to the encoded nodes."""
        self.layers.node_fixed.backward(encoded.state, self.d_node_term, self.d_state, self.d_state)
        self.layers.edge_fixed.backward(encoded.edges, self.d_edge_term, self.d_edges, self.d_edges)
        self._edges(None, encoded, self.d_edges.new_zeros(len(self.d_edges)))
        return self.layers.encoder_ends.backward(encoded.state[:, :LATENT], self.d_ends, term=self.d_state[:, :LATENT])

    def _edges(self, before: Stage | None, after: Stage, d_scores: Tensor) -> None:
        recomputed, (ends, second) = self.recomputed, self.layers.for_edges(encoding=before is None)
        if after.edge_hidden is None:
            ends.forward(after.state[:, :LATENT], recomputed.ends)
        d_sums = self.d_state[:, LATENT:]
        self.d_ends.zero_()
        for block in recomputed.graph:
            rows = block.rows
            edges, d_edges = after.edges[rows], self.d_edges[rows]
            block.gather_gated(d_edges, d_sums, d_scores[rows], recomputed.output, edges)
            if before is not None:
                self.d_output += d_scores[None, rows] @ edges
            hidden = recomputed.edge_hidden(before, block) if after.edge_hidden is None else after.edge_hidden[rows]
            d_hidden = second.backward(hidden, d_edges)
            keep_where_positive(d_hidden, hidden, None if before is None else self.d_edge_term[rows])
            block.scatter(d_hidden, self.d_ends)
            if before is not None:
                self.layers.edge_state.backward(before.edges[rows], d_hidden, d_edges)
