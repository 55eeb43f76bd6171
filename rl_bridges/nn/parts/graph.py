"""Passes messages over a Graph, or over items that an adjacency matrix joins."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_bridges.nests import Keys
from rl_bridges.nn.layers import mlp
from rl_bridges.nn.parts.base import Context, Outline, PartEncoder, PassState, within
from rl_bridges.nn.parts.lists import ListEncoder, ListSpec, Reading
from rl_bridges.nn.parts.numbers import Numbers
from rl_bridges.nn.reading.packing import Packing
from rl_bridges.nn.reading.values import Values


class Edges(NamedTuple):
    packing: Packing
    links: Tensor
    """These are the slots of each edge's source and target."""
    reading: Any


class GraphEncoder(ListEncoder):
    """In each round a node hears the summed messages of its incoming and of its outgoing edges."""

    item_name = "node"

    def __init__(self, node: PartEncoder, edge: PartEncoder, spec: ListSpec, rounds: int) -> None:
        super().__init__(node, spec)
        self.edge, width = edge, spec.width
        self.embed = mlp([self.input_sizes[0], width])
        self.messages: Any = nn.ModuleList(mlp([2 * width + edge.dim, 2 * width]) for _ in range(rounds))
        self.updates = nn.ModuleList(mlp([3 * width, width]) for _ in range(rounds))

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        super().connect(levels, beside_lists)
        self.edge.connect(levels, beside_lists)

    def read(self, values: Values, state: PassState) -> Reading:
        packing, edges = values.field("edges").items()
        links = edges.field("link").integers().to(values.like.device)
        features = self.edge.read(edges.field("features"), state)
        return super().read(values.field("nodes"), state)._replace(edges=Edges(packing, links, features))

    def forward(self, reading: Reading, context: Context, state: PassState) -> Tensor:
        packing, links, own = reading.edges
        ends, found = reading.packing.find(packing.owners[:, None], links)
        features, real = self.edge(own, within(context, packing), state), found.all(1)
        return super().forward(
            reading._replace(edges=(*ends[real].unbind(1), features[real])), context, state
        )

    def embedded(self, items: Tensor, reading: Reading, context: Context, state: PassState) -> Tensor:
        source, target, features = reading.edges
        for message, update in zip(self.messages, self.updates, strict=True):
            ends = items.index_select(0, source), items.index_select(0, target)
            along, against = message(torch.cat([*ends, features], 1)).chunk(2, 1)
            nothing = along.new_zeros(items.shape)
            heard = [nothing.index_add(0, target, along), nothing.index_add(0, source, against)]
            # The logarithm keeps nodes with hundreds of edges in range.
            items = items + update(torch.cat([items, *map(torch.log1p, heard)], 1))
            items = nn.functional.layer_norm(items, items.shape[1:])
        return items.relu()


class AdjacencyEncoder(GraphEncoder):
    """Has an edge wherever one of the matrices is not zero. Their entries are its features."""

    edge: Numbers

    def __init__(
        self, node: PartEncoder, edge: Numbers, spec: ListSpec, rounds: int, matrices: list[Keys]
    ) -> None:
        super().__init__(node, edge, spec, rounds)
        self.matrices = matrices

    def read(self, values: Values, state: PassState) -> Reading:
        owners, links, entries = state.whole.edges(self.matrices, self.spec.max_len)
        features = self.edge.features(entries).to(values.like.dtype)
        edges = Edges(Packing(owners, values.count), links, features)
        return ListEncoder.read(self, values, state)._replace(edges=edges)
