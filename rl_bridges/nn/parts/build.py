"""Builds the parts of an encoder from a space's plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from rl_bridges.keywords import ENCODERS
from rl_bridges.nests import Keys
from rl_bridges.nn.parts.base import PartEncoder
from rl_bridges.nn.parts.containers import Choice, Fields, Nothing
from rl_bridges.nn.parts.graph import AdjacencyEncoder, GraphEncoder
from rl_bridges.nn.parts.image import Filters, GridEncoder, ImageEncoder
from rl_bridges.nn.parts.indices import IndexEncoder, mark_count
from rl_bridges.nn.parts.linked import EdgeList, Linked, Matrix, Relation
from rl_bridges.nn.parts.lists import AttentionEncoder, ListEncoder, ListSpec, SetEncoder
from rl_bridges.nn.parts.numbers import Numbers, Ranges
from rl_bridges.nn.parts.tokens import Embeddings, TextEncoder
from rl_bridges.roles import ends_of
from rl_bridges.spaces.codec import Codec, is_shifted, plan_of, standardised_paths
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.ranges import value_range
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.views import COLUMNS, ENTRIES
from rl_bridges.spaces.plan import PLAIN_NUMBERS, Network, Plan, link_of, relations_in

_POSITIONS_WITHOUT_A_BOUND = 512
"""Attention and text learn an embedding for so many positions. Those behind them begin again."""


@dataclass(frozen=True)
class Options:
    kind: str
    width: int
    attention_heads: int
    attention_layers: int
    graph_rounds: int
    image_channels: int
    image_features: int
    conv_filters: Filters | None = None
    conv_activation: Callable[[], nn.Module] = nn.ReLU
    grids: bool = True
    embeddings: bool = True
    direct_lists: int = 8
    item_flags: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kind not in ENCODERS:
            raise ValueError(f"kind must be one of {ENCODERS}, found {self.kind!r}")
        if self.kind == "attention" and self.width % self.attention_heads:
            raise ValueError(
                f"width ({self.width}) must be a multiple of attention_heads ({self.attention_heads})"
            )
        for layer in self.conv_filters or ():
            if (
                not isinstance(layer, list | tuple)
                or len(layer) < 3
                or list(layer[3:]) not in ([], ["same"], ["valid"])
            ):
                raise ValueError(
                    'conv_filters: expected [channels, kernel, stride] and perhaps "same" or "valid", '
                    f"found {layer!r}"
                )


class Builder:
    def __init__(self, codec: Codec, options: Options) -> None:
        self.options, self._root, self._standardised = options, plan_of(codec), standardised_paths(codec)
        self._is_shifted = is_shifted(codec)

    def whole(self) -> PartEncoder:
        root = self._part(self._root)
        if relations := [self._relation(*found) for found in relations_in(self._root)]:
            root = Linked(root, relations, self.options.width, self.options.graph_rounds)
        lists = {part.spec.name: part for part in root.modules() if isinstance(part, ListEncoder)}
        for index in [part for part in root.modules() if isinstance(part, IndexEncoder)]:
            index.link(lists[index.target].item_part.dim)
        root.connect([], False)
        return root

    def _part(self, plan: Plan) -> PartEncoder:
        if plan.network not in _MAKERS:
            raise SpaceError(
                f"No encoder is known for {plan.network}, which the part at {plan.path!r} needs."
            )
        part = _MAKERS[plan.network](self, plan)
        if not plan.rows:
            return part
        return self._record([(part, ()), *((self._part(rows), ()) for rows in plan.rows)])

    def _record(self, parts: list[tuple[PartEncoder, Any]]) -> PartEncoder:
        parts = [(part, route) for part, route in parts if not isinstance(part, Nothing)]
        if not parts:
            return Nothing()
        options, (encoders, routes) = self.options, map(list, zip(*parts, strict=True))
        has_many_lists = sum(part.has_lists for part in encoders) > options.direct_lists
        return Fields(encoders, routes, options.kind == "attention", 2 * options.width * has_many_lists)

    def _fields(self, plan: Plan) -> PartEncoder:
        if not plan.has_structure():
            arrays = [part for _, part in plan.fields() if part.network is not Network.FIELDS]
            return Numbers([self._ranges(array) for array in arrays], self._is_shifted)
        return self._record([(self._part(part), (key,)) for key, part in plan.parts.items()])

    def _choice(self, plan: Plan) -> PartEncoder:
        return Choice([self._part(option) for option in plan.parts.values()])

    def _numbers(self, plan: Plan) -> Numbers:
        return Numbers([self._ranges(plan)], self._is_shifted)

    def _ranges(self, plan: Plan) -> Ranges:
        return Ranges.of(plan.node, plan.path in self._standardised, plan.network is Network.SCALED)

    def _large_discrete(self, plan: Plan) -> PartEncoder:
        return self._tokens(plan) if self.options.embeddings else self._numbers(plan)

    def _tokens(self, plan: Plan) -> PartEncoder:
        return Embeddings(plan.node, self.options.width)

    def _text(self, plan: Plan) -> PartEncoder:
        node: Any = plan.node
        characters, max_len = (
            (innermost(node.item), _positions_of(node))
            if isinstance(node, ListNode)
            else (node, node.shape[0])
        )
        return TextEncoder(characters, max_len, self.options.width)  # type: ignore[arg-type]

    def _image(self, plan: Plan) -> ImageEncoder:
        options, highest, ranges = self.options, value_range(plan.node)[1], self._ranges(plan)
        is_bytes = plan.node.dtype == np.uint8 and (plan.role is None or highest == 255)
        divisor = float(max(highest, 1) if is_bytes else 2 ** ranges.exponents.max())
        sizes = options.image_channels, options.image_features, options.conv_filters, options.conv_activation
        return ImageEncoder(plan.node.shape, is_bytes, divisor, bool(ranges.open.any()), *sizes)

    def _grid(self, plan: Plan) -> PartEncoder:
        return (
            GridEncoder(self._numbers(plan), self._image(plan)) if self.options.grids else self._numbers(plan)
        )

    def _list(self, plan: Plan) -> PartEncoder:
        item, spec, options = self._part(plan.parts["item"]), self._spec(plan), self.options
        matrices = {
            route: p
            for route, p in self._root.fields()
            if p.network is Network.EDGES and self._names(p, plan)
        }
        if matrices:
            ranges = [Ranges.of(matrix.node).as_one_column() for matrix in matrices.values()]
            return AdjacencyEncoder(item, Numbers(ranges), spec, options.graph_rounds, list(matrices))
        if options.kind != "attention":
            return SetEncoder(item, spec)
        return AttentionEncoder(item, spec, options.attention_heads, options.attention_layers)

    def _graph(self, plan: Plan) -> PartEncoder:
        nodes = plan.parts["nodes"]
        node, spec = self._part(nodes.parts["item"]), self._spec(nodes)
        if "edge" not in plan.parts:
            return SetEncoder(node, spec._replace(route=("nodes",)))
        return GraphEncoder(node, self._part(plan.parts["edge"]), spec, self.options.graph_rounds)

    def _relation(self, route: Keys, plan: Plan, marked: Plan) -> Relation:
        lists = [[self._root.target_of(name).path for name in names] for names in ends_of(marked.role)]  # type: ignore[union-attr]
        sizes = lists, self.options.width, self.options.graph_rounds
        if plan.network is Network.MATRIX:
            weights = Numbers([Ranges.of(plan.node.fields[ENTRIES]).as_one_column()])
            return Matrix(route, value_range(plan.node.fields[COLUMNS])[0], weights, *sizes)
        rows = plan.node if isinstance(plan.node, RowsNode) else None
        return EdgeList(rows, route, link_of(plan)[0], self._part(plan.parts["item"]), *sizes)  # type: ignore[index]

    def _spec(self, plan: Plan) -> ListSpec:
        indices = (p for p in self._root.descendants() if p.network is Network.INDEX and self._names(p, plan))
        named_by = {index.path: mark_count(index.node.shape) for index in indices}
        rows = plan.node if isinstance(plan.node, RowsNode) else None
        flags = self.options.item_flags.get(plan.path, 0)
        sees_order = self.options.kind == "ordered"
        return ListSpec(
            plan.path, _positions_of(plan.node), self.options.width, rows, named_by, (), flags, sees_order
        )

    def _names(self, plan: Plan, items: Plan) -> bool:
        return self._root.target_of(plan.role.name) is items

    def _index(self, plan: Plan) -> PartEncoder:
        target: Any = self._root.target_of(plan.role.name)
        return IndexEncoder(plan.path, plan.node.shape, target.path, plan.role.start, self.options.width)

    def _read_elsewhere(self, plan: Plan) -> PartEncoder:
        return Nothing()


def _positions_of(node: ListNode) -> int:
    return _POSITIONS_WITHOUT_A_BOUND if node.is_open else node.max_len


_MAKERS: dict[Network, Callable[[Builder, Plan], PartEncoder]] = {
    **dict.fromkeys((*PLAIN_NUMBERS, Network.MASK, Network.ONE_HOT), Builder._numbers),
    Network.EMBEDDING: Builder._large_discrete,
    Network.TOKENS: Builder._tokens,
    Network.TEXT: Builder._text,
    Network.IMAGE: Builder._image,
    Network.GRID: Builder._grid,
    Network.FIELDS: Builder._fields,
    Network.CHOICE: Builder._choice,
    Network.LIST: Builder._list,
    Network.GRAPH: Builder._graph,
    Network.INDEX: Builder._index,
    **dict.fromkeys((Network.MATRIX, Network.LINKS, Network.LINK), Builder._read_elsewhere),
    **dict.fromkeys((Network.EDGES, Network.IN_ROWS, Network.IGNORED), Builder._read_elsewhere),
}
