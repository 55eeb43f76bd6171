"""Message passing over a graph."""

import torch
from torch import Tensor, nn

from rl_bridges.nn.layers import Part, mlp, pool, pooled_dim, split_slots


class GraphEncoder(Part):
    """In each round a node hears the summed messages of its incoming and of its outgoing edges."""

    def __init__(
        self, node: Part, edge: Part, max_nodes: int, max_edges: int, nodes_from: int, width: int, rounds: int
    ) -> None:
        super().__init__()
        self.node, self.edge, self.dim = node, edge, pooled_dim(width)
        self.max_nodes, self.max_edges, self.nodes_from = max_nodes, max_edges, nodes_from
        self.embed = mlp([node.dim + 1, width])
        self.messages = nn.ModuleList(mlp([2 * width + edge.dim, 2 * width]) for _ in range(rounds))
        self.updates = nn.ModuleList(mlp([3 * width, width]) for _ in range(rounds))

    def forward(self, rows: Tensor) -> Tensor:
        edge_used, edges = split_slots(rows[:, : self.nodes_from], self.max_edges)
        node_used, nodes = split_slots(rows[:, self.nodes_from :], self.max_nodes)
        # The real nodes of all graphs stand in one list, so links need each node's place in it.
        places = node_used.flatten().cumsum(0).view(node_used.shape) - 1
        source, target = places[edge_used.nonzero()[:, :1], edges[:, -2:].long()].unbind(1)
        features = self.edge(edges[:, :-2])
        state = self.embed(nn.functional.pad(self.node(nodes), (0, 1), value=1.0))
        for message, update in zip(self.messages, self.updates, strict=True):
            along, against = message(torch.cat([state[source], state[target], features], 1)).chunk(2, 1)
            nothing = along.new_zeros(state.shape)
            heard = [nothing.index_add(0, target, along), nothing.index_add(0, source, against)]
            # The logarithm keeps nodes with hundreds of edges in range.
            state = state + update(torch.cat([state, *map(torch.log1p, heard)], 1))
            state = nn.functional.layer_norm(state, state.shape[1:])
        return pool(state.relu(), node_used)
