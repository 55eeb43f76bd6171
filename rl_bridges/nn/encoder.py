"""Builds a network from a space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.nn.graph import GraphEncoder
from rl_bridges.nn.image import ImageEncoder
from rl_bridges.nn.inputs import as_flat
from rl_bridges.nn.layers import Part, as_mask, into_slots, mlp
from rl_bridges.nn.lists import AttentionEncoder, SetEncoder, TextEncoder
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import ConvertedNode
from rl_bridges.spaces.nodes.graph import GraphNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.text import TextNode

KINDS = ("set", "attention")


class SpaceEncoder(nn.Module):
    """Maps a batch of flat or padded observations (arrays or tensors) to `(..., output_dim)` features.

    Lists are pooled (`kind="set"`), or first attend to each other by position (`"attention"`). Text gets
    embeddings, graphs message passing, and images a CNN. An MLP of `hidden_sizes` joins all with the rest.

    >>> from gymnasium.spaces import Box, Sequence
    >>> codec = Codec(Sequence(Box(0, 1, (2,))), max_len=8)
    >>> SpaceEncoder(codec, hidden_sizes=[32])(codec.flatten_batch([[], [[0.5, 1]]])).shape
    torch.Size([2, 32])
    """

    def __init__(
        self,
        codec: Codec,
        kind: str = "set",
        *,
        hidden_sizes: Sequence[int] = (128, 128),
        activation: Callable[[], nn.Module] = nn.ReLU,
        width: int = 64,
        attention_heads: int = 4,
        attention_layers: int = 1,
        graph_rounds: int = 3,
        image_channels: int = 16,
        image_features: int = 256,
    ) -> None:
        super().__init__()
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, found {kind!r}")
        self.codec = codec
        root = root_of(codec)
        if not root.size:
            raise SpaceError(f"{codec.space} holds no numbers, so there is nothing to encode")
        builder = _Builder(
            kind, width, attention_heads, attention_layers, graph_rounds, image_channels, image_features
        )
        self.parts = builder.build(root)
        sizes = [self.parts.dim, *(checked_length(size, "hidden_sizes") for size in hidden_sizes)]
        self.mlp = mlp(sizes, activation)
        self.output_dim = sizes[-1]
        # Follows `.to(...)`, so that inputs can be brought to the model's device and dtype.
        self._like: Tensor
        self.register_buffer("_like", torch.zeros(()), persistent=False)

    def forward(self, observations: Any) -> Tensor:
        flat = as_flat(root_of(self.codec), observations, self._like)
        features = self.mlp(self.parts(flat.reshape(-1, flat.shape[-1])))
        return features.reshape(*flat.shape[:-1], self.output_dim)


def needs_more_than_an_mlp(codec: Codec) -> bool:
    return any(
        isinstance(node, ListNode | OneOfNode) or (isinstance(node, BoxNode) and node.is_image)
        for node in root_of(codec).descendants()
    )


class _Plain(Part):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, rows: Tensor) -> Tensor:
        return rows


class _Fields(Part):
    def __init__(self, parts: list[Part], spans: list[slice]) -> None:
        super().__init__()
        self.parts, self.spans, self.dim = nn.ModuleList(parts), spans, sum(part.dim for part in parts)

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([part(rows[:, span]) for part, span in zip(self.parts, self.spans, strict=True)], 1)


class _Choice(_Fields):
    """The one-hot index, and the features of the chosen option beside zeros for the others."""

    def __init__(self, parts: list[Part], spans: list[slice]) -> None:
        super().__init__(parts, spans)
        self.dim += len(parts)

    def forward(self, rows: Tensor) -> Tensor:
        features = [rows[:, : len(self.spans)]]
        for index, (part, span) in enumerate(zip(self.parts, self.spans, strict=True)):
            chosen = as_mask(rows[:, index])
            features.append(into_slots(part(rows[chosen, span]), chosen))
        return torch.cat(features, 1)


@dataclass
class _Builder:
    kind: str
    width: int
    attention_heads: int
    attention_layers: int
    graph_rounds: int
    image_channels: int
    image_features: int

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if name != "kind":
                checked_length(size, name)
        if self.kind == "attention" and self.width % self.attention_heads:
            raise ValueError(
                f"width ({self.width}) must be a multiple of attention_heads ({self.attention_heads})"
            )

    def build(self, node: Node) -> Part:
        if isinstance(node, GraphNode):
            return self._graph(node)
        if isinstance(node, ConvertedNode):
            return self.build(node.inner)
        if isinstance(node, TextNode):
            return TextEncoder(node.item.size, node.max_len, self.width)
        if isinstance(node, ListNode):
            item = self.build(node.item)
            if self.kind == "set":
                return SetEncoder(item, node.max_len, self.width)
            return AttentionEncoder(
                item, node.max_len, self.width, self.attention_heads, self.attention_layers
            )
        if isinstance(node, OneOfNode):
            return _Choice([self.build(option) for option in node.options], node.spans)
        if isinstance(node, RecordNode):
            parts = [self.build(field) for field in node.fields.values()]
            if not all(isinstance(part, _Plain) for part in parts):
                return _Fields(parts, [span for _, _, span in node.spans])
        if isinstance(node, BoxNode) and (axis := node.image_channel_axis()) is not None:
            is_bytes = node.dtype == np.uint8
            return ImageEncoder(node.shape, axis, is_bytes, self.image_channels, self.image_features)
        return _Plain(node.size)

    def _graph(self, graph: GraphNode) -> Part:
        node = self.build(graph.nodes.item)
        if graph.edges is None or graph.features is None:
            return SetEncoder(node, graph.nodes.max_len, self.width)
        edge, edges = self.build(graph.features.item), graph.edges
        return GraphEncoder(
            node, edge, graph.nodes.max_len, edges.max_len, edges.size, self.width, self.graph_rounds
        )
