"""The interaction network as it is usually written, in PyTorch and in PyG. Both load oxteam's state_dict."""

import torch
from torch import nn


class MLP(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.first, self.second = nn.Linear(inputs, 128), nn.Linear(128, 64)

    def forward(self, *parts):
        return self.second(self.first(torch.cat(parts, 1)).relu_()).relu_()


class Textbook(nn.Module):
    def __init__(self):
        super().__init__()
        self.node_encoder, self.edge_encoder = MLP(3), MLP(128)
        self.node_update, self.edge_update = MLP(384), MLP(256)
        self.output = nn.Linear(64, 1)

    def forward(self, x, edge_index):
        first_nodes = self.node_encoder(x)
        first_edges = self.edge_encoder(*(first_nodes.index_select(0, end) for end in edge_index))
        nodes, edges, logits = first_nodes, first_edges, []
        for _ in range(8):
            nodes, edges = self.core(torch.cat([first_nodes, nodes], 1), torch.cat([first_edges, edges], 1), edge_index)
            logits.append(self.output(edges).squeeze(1))
        return torch.stack(logits)

    def core(self, nodes, edges, edge_index):
        source, target = edge_index
        incoming, outgoing = (torch.zeros_like(nodes).index_add_(0, end, edges) for end in (target, source))
        nodes = self.node_update(nodes, incoming, outgoing)
        return nodes, self.edge_update(edges, nodes.index_select(0, source), nodes.index_select(0, target))


def in_pyg():
    from torch_geometric.nn import MessagePassing

    class Core(MessagePassing):
        def forward(self, nodes, edges, edge_index, network):
            size = (len(nodes), len(nodes))
            sums = [self.propagate(index, edges=edges, size=size) for index in (edge_index, edge_index.flip(0))]
            nodes = network.node_update(nodes, *sums)
            return nodes, self.edge_updater(edge_index, nodes=nodes, edges=edges, mlp=network.edge_update)

        def message(self, edges):
            return edges

        def edge_update(self, nodes_j, nodes_i, edges, mlp):
            return mlp(edges, nodes_j, nodes_i)

    class Network(Textbook):
        def __init__(self):
            super().__init__()
            self.passing = Core(aggr="sum")

        def core(self, nodes, edges, edge_index):
            return self.passing(nodes, edges, edge_index, self)

    return Network()
