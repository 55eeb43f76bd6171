"""Defines the model's inputs and outputs: one for each array of the padded layout."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.bridge.free_sizes import Axis
from rl_bridges.bridge.observing.places import all_places
from rl_bridges.nests import Keys, part_at
from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.nodes.base import Node, Shape
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.graph import LinkNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.text import TextNode


class Port(NamedTuple):
    name: str
    keys: Keys
    """These lead to its array in the padded layout."""
    node: Any
    """It is the node of its values, or the list or the OneOf that it describes."""
    shape: Shape
    """It leaves out the batch's axis."""
    dtype: np.dtype
    meaning: str
    axes: dict[int, Axis]
    """These may have any size. The batch's axis is number 0."""

    def sizes(self) -> list[tuple[int, Axis | None]]:
        return [(size, self.axes.get(number)) for number, size in enumerate(self.shape, 1)]


def ports_of(codec: Codec, name: str, free: Mapping[Keys, Axis] | None = None) -> list[Port]:
    """`free` has the lists and the arrays of any length, by their keys."""
    ports: dict[str, Port] = {}
    for keys, node, shape, meaning in _arrays(root_of(codec), (), ()):
        own = ".".join([name, *map(str, keys)])
        while own in ports:  # a key may hold a dot
            own += "_"
        if 0 not in shape:
            ports[own] = Port(
                own,
                keys,
                node,
                tuple(map(int, shape)),
                _dtype_for(node),
                meaning,
                _free_axes(codec, keys, free or {}),
            )
    return list(ports.values())


def _free_axes(codec: Codec, keys: Keys, free: Mapping[Keys, Axis]) -> dict[int, Axis]:
    axes, number = dict[int, Axis](), 1
    for place in all_places(root_of(codec)) if free else ():
        if place.keys == keys[: len(place.keys)] and (isinstance(place.node, ListNode) or place.keys == keys):
            if axis := free.get(place.keys):
                axes |= dict.fromkeys(range(number, number + axis.rank), axis)
            number += 1
    return axes


def assembled(codec: Codec, ports: list[Port], arrays: Any, like: Any = None) -> Any:
    """Makes a padded batch of one array for each port. `like(filler)` makes those without numbers."""
    by_keys = {port.keys: array for port, array in zip(ports, arrays, strict=True)}

    def build(filler: Any, keys: Keys) -> Any:
        if isinstance(filler, dict):
            return {key: build(part, (*keys, key)) for key, part in filler.items()}
        if isinstance(filler, tuple):
            return tuple(build(part, (*keys, key)) for key, part in enumerate(filler))
        return by_keys[keys] if keys in by_keys else like(filler)

    return build(root_of(codec).filler((0,)), ())


def arrays_for(ports: list[Port], padded: Any) -> list[Any]:
    return [part_at(padded, port.keys) for port in ports]


def _dtype_for(node: Node) -> np.dtype:
    """Picks among a few dtypes, which every runtime has."""
    dtype = getattr(node, "dtype", np.dtype(np.int8))
    if dtype.kind == "f":
        return np.promote_types(dtype, np.float32)
    if isinstance(node, BoxNode) and dtype == np.uint64:  # as the networks read it, since int64 would wrap
        return np.dtype(np.float64)
    is_bytes = isinstance(node, BoxNode) and dtype == np.uint8
    return dtype if is_bytes else np.dtype(np.int64)


def _arrays(node: Any, keys: Keys, lead: Shape, meaning: str = "") -> Iterator[tuple[Keys, Node, Shape, str]]:
    node = innermost(node)
    if isinstance(node, RecordNode):
        for key, field in node.fields.items():
            yield from _arrays(field, (*keys, key), lead)
    elif isinstance(node, ListNode):
        slots = (*lead, node.max_len)
        yield (*keys, "mask"), node, slots, "1 for each slot that holds an item, and these come first"
        of_text = 'the place of each character in "characters"' if isinstance(node, TextNode) else ""
        yield from _arrays(node.item, (*keys, "values"), slots, of_text)
    elif isinstance(node, OneOfNode):
        yield (*keys, "index"), node, lead, "the number of the option that counts"
        for number, option in enumerate(node.options):
            yield from _arrays(option, (*keys, "options", str(number)), lead)
    else:
        meaning = "the numbers of each edge's two nodes" if isinstance(node, LinkNode) else meaning
        yield keys, node, (*lead, *node.shape), meaning or "the values"
