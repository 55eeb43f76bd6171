"""Builds the parts of an encoder from a space's plan."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from torch import nn

from rl_bridges.nn.parts.base import PartEncoder
from rl_bridges.nn.parts.containers import Choice, Fields, Nothing
from rl_bridges.nn.parts.graph import AdjacencyEncoder, GraphEncoder
from rl_bridges.nn.parts.image import Filters, GridEncoder, ImageEncoder
from rl_bridges.nn.parts.indices import IndexEncoder, mark_count
from rl_bridges.nn.parts.lists import AttentionEncoder, ListEncoder, ListSpec, SetEncoder
from rl_bridges.nn.parts.numbers import Numbers, Ranges
from rl_bridges.nn.parts.tokens import Embeddings, TextEncoder
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.codec import Codec, plan_of, standardised_paths
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.ranges import value_range
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.plan import Network, Plan

KINDS = ("set", "attention")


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
    """Whether grids get a CNN, and large discrete values embeddings, without a role."""
    item_flags: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, found {self.kind!r}")
        for option in fields(self):
            if option.type is int:
                checked_length(getattr(self, option.name), option.name)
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
        self.unasked: list[nn.Module] = []
        """The networks that parts get without a role, and that they did not get in format 1."""

    def whole(self) -> PartEncoder:
        root = self._part(self._root)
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
        return Fields(
            [part for part, _ in parts], [route for _, route in parts], self.options.kind == "attention"
        )

    def _fields(self, plan: Plan) -> PartEncoder:
        if not plan.has_structure():
            arrays = [field for _, field in plan.fields() if field.network is not Network.FIELDS]
            return Numbers([self._ranges(array) for array in arrays])
        return self._record([(self._part(field), (key,)) for key, field in plan.parts.items()])

    def _choice(self, plan: Plan) -> PartEncoder:
        return Choice([self._part(option) for option in plan.parts.values()])

    def _numbers(self, plan: Plan) -> Numbers:
        return Numbers([self._ranges(plan)])

    def _ranges(self, plan: Plan) -> Ranges:
        return Ranges.of(plan.node, plan.path in self._standardised)

    def _large_discrete(self, plan: Plan) -> PartEncoder:
        if not self.options.embeddings:
            return self._numbers(plan)
        self.unasked.append(part := self._tokens(plan))
        return part

    def _tokens(self, plan: Plan) -> PartEncoder:
        return Embeddings(plan.node, self.options.width)

    def _text(self, plan: Plan) -> PartEncoder:
        node: Any = plan.node
        characters, max_len = (
            (innermost(node.item), node.max_len) if isinstance(node, ListNode) else (node, node.shape[0])
        )
        return TextEncoder(characters, max_len, self.options.width)  # type: ignore[arg-type]

    def _image(self, plan: Plan) -> ImageEncoder:
        options = self.options
        is_bytes = plan.node.dtype == np.uint8 and (plan.role is None or value_range(plan.node)[1] == 255)
        ranges = None if is_bytes else self._ranges(plan)
        exponent = float(ranges.exponents.max()) if ranges and ranges.wide.any() else None
        sizes = options.image_channels, options.image_features, options.conv_filters, options.conv_activation
        return ImageEncoder(plan.node.shape, is_bytes, exponent, *sizes)

    def _grid(self, plan: Plan) -> PartEncoder:
        if not self.options.grids:
            return self._numbers(plan)
        self.unasked.append(image := self._image(plan))
        return GridEncoder(self._numbers(plan), image)

    def _list(self, plan: Plan) -> PartEncoder:
        item, spec, options = self._part(plan.parts["item"]), self._spec(plan), self.options
        matrices = {
            route: p
            for route, p in self._root.fields()
            if p.network is Network.EDGES and self._names(p, plan)
        }
        if matrices:
            ranges = [Ranges.of(matrix.node, False).as_one_column() for matrix in matrices.values()]
            return AdjacencyEncoder(item, Numbers(ranges), spec, options.graph_rounds, list(matrices))
        if options.kind == "set":
            return SetEncoder(item, spec)
        return AttentionEncoder(item, spec, options.attention_heads, options.attention_layers)

    def _graph(self, plan: Plan) -> PartEncoder:
        nodes = plan.parts["nodes"]
        node, spec = self._part(nodes.parts["item"]), self._spec(nodes)
        if "edge" not in plan.parts:
            return SetEncoder(node, spec._replace(route=("nodes",)))
        return GraphEncoder(node, self._part(plan.parts["edge"]), spec, self.options.graph_rounds)

    def _spec(self, plan: Plan) -> ListSpec:
        indices = (p for p in self._root.descendants() if p.network is Network.INDEX and self._names(p, plan))
        named_by = {index.path: mark_count(index.node.shape) for index in indices}
        rows = plan.node if isinstance(plan.node, RowsNode) else None
        flags = dict(self.options.item_flags).get(plan.path, 0)
        return ListSpec(plan.path, plan.node.max_len, self.options.width, rows, named_by, flags=flags)

    def _names(self, plan: Plan, items: Plan) -> bool:
        return self._root.target_of(plan.role.name) is items

    def _index(self, plan: Plan) -> PartEncoder:
        target: Any = self._root.target_of(plan.role.name)
        return IndexEncoder(plan.path, plan.node.shape, target.path, plan.role.start, self.options.width)

    def _read_elsewhere(self, plan: Plan) -> PartEncoder:
        return Nothing()


_MAKERS: dict[Network, Callable[[Builder, Plan], PartEncoder]] = {
    **dict.fromkeys((Network.NUMBERS, Network.MASK, Network.SCALED, Network.ONE_HOT), Builder._numbers),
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
    **dict.fromkeys((Network.EDGES, Network.IN_ROWS, Network.IGNORED), Builder._read_elsewhere),
}
