"""Chooses between the flat and the padded layout, for spaces that are not packed."""

import warnings

from gymnasium import spaces

from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.sequence import ListNode

LAYOUTS = ("auto", "flat", "padded", "packed")
_MOST_ONE_HOT_COLUMNS = 2**16


def is_flat(codec: Codec, layout: str, needs_one_array: bool = False, takes_integers: bool = True) -> bool:
    """Tells what `layout` means for this space.

    "auto" pads beside an image, so that it stays in bytes. It also pads where one-hots would be huge, if the
    network `takes_integers` in their place.
    """
    if layout != "auto":
        return layout == "flat"
    if isinstance(codec.space, spaces.Box):
        return False  # a Box pads to itself
    has_image = any(isinstance(node, BoxNode) and node.is_image for node in root_of(codec).descendants())
    return needs_one_array or not (has_image or (takes_integers and _is_bloated(codec)))


def warn_if_bloated(codec: Codec) -> None:
    """Warns if one-hots make the flat layout huge."""
    if _is_bloated(codec):
        warnings.warn(
            f"One flat observation takes {4e-6 * root_of(codec).size:.1f} MB, as each discrete value becomes "
            'a one-hot. With layout="padded" or PadObservation they stay integers.',
            stacklevel=3,
        )


def _is_bloated(codec: Codec) -> bool:
    return _one_hot_columns(root_of(codec)) > _MOST_ONE_HOT_COLUMNS


def _one_hot_columns(node: Node) -> int:
    if isinstance(node, ListNode):
        return node.max_len * _one_hot_columns(node.item)
    own = node.size if isinstance(node, CategoricalNode) else 0
    return own + sum(_one_hot_columns(child) for _, child in node.children())
