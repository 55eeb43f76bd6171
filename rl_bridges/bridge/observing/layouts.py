"""Has the rules by which "auto" chooses a layout from a space."""

import warnings

from gymnasium import spaces

from rl_bridges.spaces.codec import Codec, has_views, plan_of, root_of, stored_parts_of
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.plan import Network

LAYOUTS = ("auto", "flat", "padded", "packed")
_MOST_ONE_HOT_COLUMNS = 2**16
_MOST_IGNORED = 2**12


def ignores_much(codec: Codec) -> bool:
    """Tells whether the parts that only the packed layout leaves out are large."""
    ignored = (part.node for part in plan_of(codec).descendants() if part.network is Network.IGNORED)
    return sum(node.size for node in filter(stored_parts_of(codec).is_dropped, ignored)) > _MOST_IGNORED


def is_flat(codec: Codec, layout: str, needs_one_array: bool = False, takes_integers: bool = True) -> bool:
    """Tells what `layout` means for this space.

    "auto" pads beside an image, so that it stays in bytes. It also pads where one-hots would be huge, if the
    network `takes_integers` in their place.
    """
    if layout != "auto":
        return layout == "flat"
    if isinstance(codec.space, spaces.Box) and not has_views(codec):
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
