"""Tells from an array's shape and bounds what the numbers in it are like."""

import numpy as np

from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Shape
from rl_bridges.spaces.nodes.box import BoxNode, channel_axis
from rl_bridges.spaces.nodes.discrete import CategoricalNode

_WIDEST_RAW_FLOAT = 10
AS_GOOD_AS_OPEN = 1e30  # envs often write the largest float for infinity
_FAR = 1024
_SMALLEST_GRID_SIDE = 5
_MOST_GRID_CHANNELS = 32


def ends(node: ArrayNode) -> tuple[np.ndarray, np.ndarray]:
    """Gives the lowest and the highest value of each element."""
    if isinstance(node, CategoricalNode):
        return np.asarray(node.start), np.asarray(node.start + (node.counts - 1))
    if isinstance(node, BoxNode):
        return node.space.low, node.space.high
    return np.zeros(node.shape, node.dtype), np.ones(node.shape, node.dtype)


def value_range(node: ArrayNode) -> tuple[int, int]:
    low, high = ends(node)
    return low.min().item(), high.max().item()


def reach(node: ArrayNode) -> np.ndarray:
    """Gives for each element in flat order the size of its larger bound. An open end counts as 0."""
    sizes = np.abs(np.array([end.ravel() for end in ends(node)], np.float64))
    return np.where(sizes < AS_GOOD_AS_OPEN, sizes, 0).max(0)


def is_wide(node: ArrayNode) -> np.ndarray:
    """Tells for each element in flat order whether it could saturate a network if it entered as it is."""
    return reach(node) > (_WIDEST_RAW_FLOAT if node.dtype.kind == "f" else 1)


def is_open(node: ArrayNode) -> np.ndarray:
    """Tells for each element in flat order whether it lacks a bound."""
    return np.abs(np.array([end.ravel() for end in ends(node)], np.float64)).max(0) >= AS_GOOD_AS_OPEN


def far_origin(node: ArrayNode) -> np.ndarray | None:
    """Gives the low bound of each element whose range is too far from zero for float32, and 0 for the others.

    It is None if there is no such element.
    """
    if not isinstance(node, BoxNode):
        return None
    low, high = (end.astype(np.float64) for end in ends(node))
    with np.errstate(all="ignore"):
        is_far = np.minimum(abs(low), abs(high)) > np.maximum(_FAR * (high - low), _WIDEST_RAW_FLOAT)
    is_far &= node.space.high > node.space.low
    return np.where(is_far, node.space.low, 0).astype(node.dtype) if is_far.any() else None


def is_grid(shape: Shape) -> bool:
    if len(shape) != 3:
        return False
    sides = list(shape)
    channels = sides.pop(channel_axis(shape))
    return min(sides) >= _SMALLEST_GRID_SIDE and 0 < channels <= _MOST_GRID_CHANNELS


def may_be_flags(node: ArrayNode) -> bool:
    low, high = value_range(node)
    if isinstance(node, CategoricalNode):
        return len(node.shape) == 1 and set(node.widths) == {2} and (low, high) == (0, 1)
    return len(node.shape) == 1 and low <= 0 and high >= 1
