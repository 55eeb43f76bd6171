"""Where a part that a dotted path names lies in encoded observations."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.nests import Keys
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node, Shape
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.ranges import value_range
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode


class Flags(NamedTuple):
    """An array of zeros and ones."""

    path: str
    keys: Keys
    """To it in the padded layout."""
    columns: np.ndarray
    """Of the flat layout, in the array's shape."""


class Place(NamedTuple):
    node: Any
    path: str
    keys: Keys
    starts: np.ndarray
    """The first flat column, for each slot of the lists above."""
    lists: tuple[str, ...]
    """The paths of those lists."""

    @property
    def shape(self) -> Shape:
        return (*self.starts.shape, *self.node.shape)

    def may_be_flags(self) -> bool:
        if not isinstance(self.node, ArrayNode) or not self.node.size:
            return False
        low, high = value_range(self.node)
        if isinstance(self.node, CategoricalNode):
            return set(self.node.widths) == {2} and (low, high) == (0, 1)
        return low <= 0 and high >= 1

    def flags(self) -> Flags:
        """A list's are those of its slots."""
        if isinstance(self.node, ListNode):
            columns = np.add.outer(self.starts, np.arange(self.node.max_len))
            return Flags(self.path, (*self.keys, "mask"), columns)
        own = self.node.firsts + 1 if isinstance(self.node, CategoricalNode) else np.arange(self.node.size)
        return Flags(self.path, self.keys, np.add.outer(self.starts, own).reshape(self.shape))


def places_in(root: Node) -> dict[str, Place]:
    """By path, all that records and lists lead to."""
    return {place.path: place for place in _walk(Place(innermost(root), "", (), np.zeros((), np.intp), ()))}


def _walk(at: Place) -> Iterator[Place]:
    yield at
    node = at.node
    if isinstance(node, RecordNode):
        for key, part, span in node.spans:
            if (path := node.field_path(at.path, key)) != at.path:
                yield from _walk(
                    Place(innermost(part), path, (*at.keys, key), at.starts + span.start, at.lists)
                )
    elif isinstance(node, ListNode) and node.item.size:
        starts = np.add.outer(at.starts, node.max_len + np.arange(node.max_len) * node.item.size)
        item = innermost(node.item), join(at.path, "*"), (*at.keys, "values"), starts, (*at.lists, at.path)
        yield from _walk(Place(*item))
