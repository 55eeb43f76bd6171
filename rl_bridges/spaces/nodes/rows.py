"""Sees parallel arrays as a list. Only networks and statistics use this form, and nothing stores it."""

import numpy as np
from gymnasium import spaces

from rl_bridges.nests import Keys
from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode, MultiDiscreteNode
from rl_bridges.spaces.nodes.ranges import ends
from rl_bridges.spaces.nodes.record import FieldsNode
from rl_bridges.spaces.nodes.sequence import ListNode

Located = tuple[Keys, ArrayNode]


class RowsNode(ListNode):
    """Has an item with one field for each array, numbered from 0."""

    item: FieldsNode

    def __init__(self, arrays: list[Located], used: Located | None) -> None:
        self.arrays, self.used = arrays, used
        item = FieldsNode({i: row_of(array) for i, (_, array) in enumerate(arrays)})
        super().__init__(spaces.Sequence(item.space), item, arrays[0][1].shape[0], "tuple")
        self.bind(Bounds(None), "")


def row_of(array: ArrayNode) -> ArrayNode:
    lows, highs = ends(array)
    low, high = np.asarray(lows.min(0)), np.asarray(highs.max(0))
    if isinstance(array, CategoricalNode):
        start = low.astype(np.int64)
        return MultiDiscreteNode(spaces.MultiDiscrete(np.asarray(high - start + 1), start=start))
    return BoxNode(spaces.Box(low, high, low.shape, array.dtype.type))
