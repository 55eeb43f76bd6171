"""Defines encoders for lists and Rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_bridges.nests import Keys
from rl_bridges.nn.layers import cast, mlp, position_table, widened
from rl_bridges.nn.parts.attention import AttentionBlock, CrossAttention
from rl_bridges.nn.parts.base import Context, Outline, PackedItems, PartEncoder, PassState, within
from rl_bridges.nn.parts.closeness import Closeness
from rl_bridges.nn.parts.indices import marks
from rl_bridges.nn.reading.packing import ORDER_FEATURES, Packing, layer_with_context, pool, pooled_dim
from rl_bridges.nn.reading.values import Values
from rl_bridges.spaces.nodes.rows import RowsNode


class ListSpec(NamedTuple):
    name: str
    max_len: int
    width: int
    rows: RowsNode | None
    """It is set if the items are the rows of arrays."""
    named_by: dict[str, int]
    """It maps the path of each index that names these items to the number of marks that it leaves."""
    route: Keys = ()
    """It leads from the part's node to the list."""
    flags: int = 0
    """The caller gives this many numbers for each slot."""
    sees_order: bool = False


class Reading(NamedTuple):
    packing: Packing
    items: Any
    edges: Any = None


class ListEncoder(PartEncoder):
    """Each item's first layer gets its own fields and its context. The embeddings are pooled."""

    has_lists = True
    item_name = "item"
    embed: Any

    def __init__(self, item: PartEncoder, spec: ListSpec) -> None:
        super().__init__()
        self.add_module(self.item_name, item)
        self.spec, self.dim = spec, pooled_dim(spec.width)
        # A constant gives an item of zeros, or one without features, an embedding of its own.
        self.input_sizes = [item.dim + sum(spec.named_by.values()) + spec.flags + 1]
        self.order: Any = nn.Linear(ORDER_FEATURES, spec.width, bias=False) if spec.sees_order else None

    @property
    def item_part(self) -> Any:
        return self._modules[self.item_name]

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        self.item_part.connect(levels, beside_lists)
        comparisons = {str(i): Closeness(self.item_part.outline(), level) for i, level in enumerate(levels)}
        comparisons = {number: comparison for number, comparison in comparisons.items() if comparison.dim}
        self.comparisons = nn.ModuleDict(comparisons) if comparisons else None
        layer: Any = self.embed[0]
        for sizes in (
            [level.dim for level in levels],
            [comparison.dim for comparison in comparisons.values()],
        ):
            self.input_sizes += sizes
            layer.weight, layer.in_features = widened(layer.weight, sum(sizes)), sum(self.input_sizes)

    def read(self, values: Values, state: PassState) -> Reading:
        packing, items = values.rows(self.spec.rows) if self.spec.rows else values.at(self.spec.route).items()
        reading = Reading(packing, self.item_part.read(items, state))
        state.lists[self.spec.name] = self, reading
        return reading

    def lists(self, reading: Reading, state: PassState) -> list[PackedItems]:
        fields = self.item_part.preview(reading.items, state)
        return [PackedItems(self._first_layer(fields, reading.packing, (), state), reading.packing)]

    def preview(self, reading: Reading, state: PassState) -> Tensor:
        return pool(*self.lists(reading, state)[0])

    def forward(self, reading: Reading, context: Context, state: PassState) -> Tensor:
        packing, item = reading.packing, self.item_part
        context = within(context, packing)
        fields = item(reading.items, context, state) if item.has_lists else item.preview(reading.items, state)
        embeddings = self.embedded(
            self._first_layer(fields, packing, context, state), reading, context, state
        )
        state.items[self.spec.name] = PackedItems(embeddings, packing)
        return pool(embeddings, packing)

    def embedded(self, items: Tensor, reading: Reading, context: Context, state: PassState) -> Tensor:
        """Applies the layers after the first."""
        raise NotImplementedError

    def _first_layer(self, fields: Tensor, packing: Packing, context: Context, state: PassState) -> Tensor:
        """Without a context, its columns are left out."""
        named = [marks(*state.indices[path], packing).to(fields.dtype) for path in self.spec.named_by]
        if self.spec.flags:
            flags = state.item_flags[self.spec.name]
            named.append(
                (flags if flags.ndim == 2 else flags[packing.owners, packing.slots]).to(fields.dtype)
            )
        own = [fields, *named, fields.new_ones(fields.shape[0], 1)]
        comparisons = self.comparisons.items() if context and self.comparisons else ()
        compared = [compare(fields, context[int(level)]) for level, compare in comparisons]
        layer, *_ = self.embed
        first, *others = layer.weight.split_with_sizes(self.input_sizes, 1)
        inputs, weights = own + compared, [first, *others[len(others) - len(compared) :]]
        if self.order:
            inputs, weights = [*inputs, cast(packing.order, fields.dtype)], [*weights, self.order.weight]
        joined = torch.cat(inputs, 1), torch.cat(weights, 1)
        if not context:
            return functional.linear(*joined, layer.bias).relu_()
        # A context is projected once for each list, and not for each item.
        projected = [
            (functional.linear(features, weight, None if number else layer.bias), rows)
            for number, ((features, _, rows), weight) in enumerate(zip(context, others, strict=False))
        ]
        are_even = packing.is_full and all(rows is packing.owners for _, rows in projected)
        return layer_with_context(*joined, projected, are_even)


class SetEncoder(ListEncoder):
    """Applies the same network to every item."""

    def __init__(self, item: PartEncoder, spec: ListSpec) -> None:
        super().__init__(item, spec)
        self.embed = mlp([self.input_sizes[0], spec.width, spec.width])

    def embedded(self, items: Tensor, reading: Reading, context: Context, state: PassState) -> Tensor:
        _, _, second, _ = self.embed
        return second(items).relu_()


class AttentionEncoder(SetEncoder):
    """Lets items know their position, and attend to each other and to those of other lists."""

    def __init__(self, item: PartEncoder, spec: ListSpec, heads: int, depth: int) -> None:
        super().__init__(item, spec)
        self.positions = position_table(spec.max_len, spec.width)
        self.blocks: Any = nn.ModuleList(AttentionBlock(spec.width, heads) for _ in range(depth))

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        super().connect(levels, beside_lists)
        for block in self.blocks if beside_lists else ():
            block.across = CrossAttention(self.spec.width, block.self_attn.num_heads)

    def embedded(self, items: Tensor, reading: Reading, context: Context, state: PassState) -> Tensor:
        positions = self.positions.index_select(0, reading.packing.slots % len(self.positions))
        items = super().embedded(items, reading, context, state) + positions
        for block in self.blocks:
            items = block(items, reading.packing, context)
        return items.relu()
