"""Defines Graph: a list of nodes, and a list of edges that each name two of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import GraphInstance

from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.errors import Mismatch, brief, wrong_type
from rl_bridges.spaces.nodes.array import hides_numbers, masked_numbers
from rl_bridges.spaces.nodes.base import Compile, Node, Refused
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import ConvertedNode
from rl_bridges.spaces.nodes.record import FieldsNode
from rl_bridges.spaces.nodes.sequence import ListNode

_MOST_NODES = 2**24  # the flat layout holds node numbers as float32


class LinkNode(BoxNode):
    """Holds the two node numbers of an edge. They are addresses, so nothing may scale them."""

    def __init__(self, node_count: int = _MOST_NODES) -> None:
        super().__init__(spaces.Box(0, node_count - 1, (2,), np.int32))


class _Edge(FieldsNode):
    def field_path(self, path: str, key: Any) -> str:
        return path  # users know nothing of the "features" level


class GraphNode(ConvertedNode):
    """Has the layout of `Dict(edges=list of Dict(features, link), nodes=list)`."""

    def __init__(self, space: spaces.Graph, compile_part: Compile) -> None:
        self.space = space
        self.nodes = ListNode(
            spaces.Sequence(space.node_space), compile_part(space.node_space), None, "stacked"
        )
        self.features: ListNode | None = None
        self.edges: ListNode | None = None
        self.inner = FieldsNode({"nodes": self.nodes})
        if space.edge_space is not None:
            listed = spaces.Sequence(space.edge_space)
            self.features = ListNode(listed, compile_part(space.edge_space), None, "stacked")
            self.edge = _Edge({"features": self.features.item, "link": LinkNode()})
            self.edges = ListNode(listed, self.edge, None, "list")
            self.inner = FieldsNode({"edges": self.edges, "nodes": self.nodes})

    def children(self) -> list[tuple[str, Node]]:
        return [*([(".edges", self.edges)] if self.edges else []), (".nodes", self.nodes)]

    def offsets(self) -> list[int]:
        return self.inner.offsets()

    def traits(self) -> dict[str, Any]:
        return {"edges": "none" if self.edges is None else "some"}

    def bind(self, bounds: Bounds, path: str) -> None:
        super().bind(bounds, path)
        if self.edges:
            self.edge.fields["link"] = LinkNode(min(self.nodes.limit, _MOST_NODES))
            super().bind(bounds, path)

    def encode(self, value: Any) -> dict[str, Any]:
        if any(self._own_faults(value, "", "pad")):
            raise Refused
        if self.features is None:
            return {"nodes": value.nodes}
        return {"edges": [edge for _, edge in self._kept_edges(value, "pad")], "nodes": value.nodes}

    def _kept_edges(self, value: Any, mode: str) -> list[tuple[int, dict[str, Any]]]:
        """Gives the numbered edges, without those that lead to a node lost to truncation."""
        if self.features is None or value.edges is None:
            return []
        links = np.asarray(value.edge_links).reshape(-1, 2)
        kept = (links < len(self.nodes.kept(self.nodes.items_of(value.nodes), mode))).all(axis=1)
        features = self.features.items_of(value.edges)
        return [(i, {"features": features[i], "link": links[i]}) for i in np.flatnonzero(kept).tolist()]

    def decode(self, encoded: Any) -> GraphInstance:
        edges = encoded.get("edges")
        if self.features is None or not edges:
            return GraphInstance(encoded["nodes"], None, None)
        features = self.features.build([edge["features"] for edge in edges])
        return GraphInstance(encoded["nodes"], features, np.array([edge["link"] for edge in edges]))

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        own_faults = list(self._own_faults(value, path, mode))
        yield from own_faults
        if isinstance(value, GraphInstance):
            yield from self.nodes.faults(value.nodes, f"{path}.nodes", mode)
        if self.edges and not own_faults and _count(self.nodes, value.nodes) is not None:
            edges = self._kept_edges(value, mode)
            yield from self.edges.length_faults(len(edges), f"{path}.edges", mode)
            for i, edge in self.edges.kept(edges, mode):
                yield from self.edge.fields["features"].faults(edge["features"], f"{path}.edges[{i}]", mode)

    def _own_faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        """Gives faults in how nodes, edges and links fit together."""
        if not isinstance(value, GraphInstance):
            yield wrong_type(path, "GraphInstance", value)
        elif value.edges is None and value.edge_links is None:
            return
        elif self.features is None:
            expected = "no edges, as edge_space is None (for plain links use edge_space=Discrete(1))"
            yield Mismatch(f"{path}.edge_links", expected, brief(value.edge_links))
        elif (edge_count := _count(self.features, value.edges)) is None:
            yield Mismatch(
                f"{path}.edges", f"{brief(self.space.edge_space)} stacked, one per link", brief(value.edges)
            )
        elif (node_count := _count(self.nodes, value.nodes)) is not None:
            yield from _link_faults(value.edge_links, edge_count, node_count, f"{path}.edge_links", mode)


def _count(items: ListNode, value: Any) -> int | None:
    try:
        return len(items.items_of(value))
    except Exception:
        return None


def _link_faults(value: Any, edge_count: int, node_count: int, path: str, mode: str) -> Iterator[Mismatch]:
    try:
        links = np.asarray(value)
    except ValueError:
        links = np.empty((), object)
    if hides_numbers(value):
        yield masked_numbers(path)
    elif links.dtype.kind not in ("iu" if mode == "holds" else "iuf"):
        yield Mismatch(path, "an integer array", brief(value))
    elif links.shape != (edge_count, 2) and (edge_count or links.size or mode == "holds"):
        yield Mismatch(path, str((edge_count, 2)), str(links.shape), "shape")
    elif (wrong := (links < 0) | (links >= node_count) | (links != np.floor(links))).any():
        index = np.argwhere(wrong)[0][0]
        yield Mismatch(f"{path}[{index}]", f"numbers of the {node_count} nodes", brief(links[index]))
