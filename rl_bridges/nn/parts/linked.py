"""Passes messages along edges that may join several lists, once each list has embedded its items."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_bridges.nests import Keys
from rl_bridges.nn.layers import initialised, mlp
from rl_bridges.nn.parts.base import Context, Outline, PackedItems, PartEncoder, PassState
from rl_bridges.nn.parts.numbers import Numbers
from rl_bridges.nn.reading.packing import pool, pooled_dim
from rl_bridges.nn.reading.values import Values
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.nodes.views import COLUMNS, ENTRIES


class Links(NamedTuple):
    owners: Tensor
    """It has each edge's row of the batch."""
    ends: Tensor
    """These are the numbers of its source and its target, as the env gave them."""
    reading: Any


class Relation(nn.Module):
    """Is one kind of edge, with its own weights. `lists` has the names for its sources and its targets."""

    def __init__(
        self, features: PartEncoder, lists: Sequence[Sequence[str]], width: int, rounds: int
    ) -> None:
        super().__init__()
        self.features, self.lists = features, lists
        self.of_items = nn.ModuleList(initialised(nn.Linear(width, 2 * width)) for _ in range(rounds))
        self.of_edges = nn.ModuleList(
            initialised(nn.Linear(features.dim, 2 * width, bias=False))
            for _ in range(rounds * bool(features.dim))
        )

    def read(self, values: Values, state: PassState) -> Links:
        raise NotImplementedError

    def heard(self, turn: int, items: Tensor, source: Tensor, target: Tensor, features: Tensor) -> Tensor:
        """Gives each item the sum of the messages along its incoming edges, and against its outgoing ones."""
        said = self.of_items[turn](items)
        # Without features an item says the same to all, so no layer runs for each edge.
        along, against = (said if self.of_edges else said.relu()).chunk(2, 1)
        along, against = along.index_select(0, source), against.index_select(0, target)
        if self.of_edges:
            first, second = self.of_edges[turn](features).chunk(2, 1)
            along, against = (along + first).relu(), (against + second).relu()
        nothing = along.new_zeros(items.shape)
        return torch.cat([nothing.index_add(0, target, along), nothing.index_add(0, source, against)], 1)


class EdgeList(Relation):
    """Its edges are the `rows`, or the items of the list at `route`. `ends` leads to their two integers."""

    def __init__(self, rows: RowsNode | None, route: Keys, ends: Keys, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rows, self.route, self.ends = rows, route, ends

    def read(self, values: Values, state: PassState) -> Links:
        packing, edges = values.rows(self.rows) if self.rows else values.at(self.route).items()
        ends = edges.at(self.ends).integers().to(values.like.device)
        return Links(packing.owners, ends, self.features.read(edges, state))


class Matrix(Relation):
    features: Numbers

    def __init__(self, route: Keys, columns: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.route, self.columns = route, columns

    def read(self, values: Values, state: PassState) -> Links:
        owners, ends, entries = values.edges([(*self.route, ENTRIES)], self.columns, (*self.route, COLUMNS))
        return Links(owners, ends, self.features.features(entries).to(values.like.dtype))


class Linked(PartEncoder):
    """Goes around the whole observation's part. The linked lists get new embeddings, and are pooled again."""

    has_lists = True

    def __init__(self, whole: PartEncoder, relations: list[Relation], width: int, rounds: int) -> None:
        super().__init__()
        self.whole = whole
        self.relations: Any = nn.ModuleList(relations)
        self.names = list(dict.fromkeys(name for one in relations for names in one.lists for name in names))
        self.updates = nn.ModuleList(mlp([3 * width, width]) for _ in range(rounds))
        self.dim = whole.dim + len(self.names) * pooled_dim(width)

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        for part in (self.whole, *(one.features for one in self.relations)):
            part.connect(levels, beside_lists)

    def read(self, values: Values, state: PassState) -> tuple[Any, list[Links]]:
        return self.whole.read(values, state), [one.read(values, state) for one in self.relations]

    def forward(self, reading: tuple[Any, list[Links]], context: Context, state: PassState) -> Tensor:
        features = self.whole(reading[0], context, state)
        lists = [state.items[name] for name in self.names]
        counts = [one.embeddings.shape[0] for one in lists]
        firsts = {name: sum(counts[:number]) for number, name in enumerate(self.names)}
        edges = []
        for relation, (owners, ends, own) in zip(self.relations, reading[1], strict=True):
            source, target = (
                _numbers(names, owners, ends[:, side], firsts, state)
                for side, names in enumerate(relation.lists)
            )
            (real,) = ((source >= 0) & (target >= 0)).nonzero(as_tuple=True)
            edges.append((source[real], target[real], relation.features.preview(own, state)[real]))
        items = torch.cat([one.embeddings for one in lists])
        for turn, update in enumerate(self.updates):
            first, *others = (
                one.heard(turn, items, *own) for one, own in zip(self.relations, edges, strict=True)
            )
            # The logarithm keeps items with hundreds of edges in range.
            items = items + update(torch.cat([items, sum(others, first).log1p()], 1))
            items = functional.layer_norm(items, items.shape[1:])
        for name, (_, packing), embeddings in zip(self.names, lists, items.relu().split(counts), strict=True):
            state.items[name] = PackedItems(embeddings, packing)
        return torch.cat([features, *(pool(*state.items[name]) for name in self.names)], 1)


def _numbers(
    names: Sequence[str], owners: Tensor, ends: Tensor, firsts: dict[str, Any], state: PassState
) -> Tensor:
    """Gives each end's item among those of all linked lists, or -1 if it names none."""
    numbers = torch.full_like(ends, -1)
    for name in names:
        packing = state.items[name].packing
        own, found = packing.find(owners, ends)
        numbers = torch.where(found, own + firsts[name], numbers)
        if name != names[-1]:
            ends = ends - (count[owners] if isinstance(count := packing.numbered, Tensor) else count)
    return numbers
