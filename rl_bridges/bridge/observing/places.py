"""Works out where each part of a space lies in the two layouts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.nests import Keys
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node, Shape
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.ranges import value_range
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.ragged import Packed

SLOT = "[*]"


class Flags(NamedTuple):
    """Describes an array of zeros and ones."""

    path: str
    keys: Keys
    """These lead to it in the padded layout."""
    columns: np.ndarray
    """These are its columns of the flat layout, in the array's shape."""
    is_of_slots: bool = False
    """It tells whether these are the flags of a list's slots."""

    def padded_from(self, packed: Packed) -> Any:
        """Gives a row of floats for each observation of a packed batch."""
        values, levels, _ = packed.find(self.keys[: len(self.keys) - self.is_of_slots])
        for level, slots in reversed(list(zip(levels, self.columns.shape, strict=False))):
            if isinstance(level.lengths, np.ndarray) and level.width > slots:
                raise SpaceError(
                    f"The mask at {self.path!r}: expected at most {slots} entries, found {level.width}."
                )
            values = level.padded(level.slots >= 0 if self.is_of_slots else values, slots)
        return values.reshape(packed.count, self.columns.size) * 1.0


class Place(NamedTuple):
    node: Any
    path: str
    keys: Keys
    starts: np.ndarray
    """It has the first flat column for each slot of the lists above."""
    lists: tuple[str, ...]
    """These are the paths of those lists."""
    steps: tuple[str, ...] = ()
    """This is its path in a raw value, with a SLOT for each list."""
    gates: tuple[tuple[Keys, int], ...] = ()
    """In the padded layout, a slot is used if each of these masks and OneOf indices has the given value."""
    used_columns: np.ndarray | None = None
    """In the flat layout, this column tells whether a slot is used."""
    is_named: bool = True
    """Masks and roles can name it, unless it lies in a OneOf or a Graph's edge."""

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
        """Gives its flags, which for a list are those of its slots."""
        if isinstance(self.node, ListNode):
            columns = np.add.outer(self.starts, np.arange(self.node.max_len))
            return Flags(self.path, (*self.keys, "mask"), columns, True)
        own = self.node.firsts + 1 if isinstance(self.node, CategoricalNode) else np.arange(self.node.size)
        return Flags(self.path, self.keys, np.add.outer(self.starts, own).reshape(self.shape))


def places_in(root: Node) -> dict[str, Place]:
    return {place.path: place for place in all_places(root) if place.is_named}


def all_places(root: Node, with_empty_items: bool = False) -> Iterator[Place]:
    return _walk(Place(innermost(root), "", (), np.zeros((), np.intp), ()), with_empty_items)


def _walk(at: Place, with_empty_items: bool) -> Iterator[Place]:
    yield at
    node = at.node

    def below(part: Node, keys: Keys, step: str, **changes: Any) -> Iterator[Place]:
        place = at._replace(node=innermost(part), keys=at.keys + keys, steps=(*at.steps, step), **changes)
        return _walk(place, with_empty_items)

    if isinstance(node, RecordNode):
        for key, part, span in node.spans:
            path = node.field_path(at.path, key)
            is_named = at.is_named and path != at.path
            yield from below(
                part, (key,), f"[{key!r}]", path=path, starts=at.starts + span.start, is_named=is_named
            )
    elif isinstance(node, ListNode) and (node.item.size or with_empty_items):
        slots = np.arange(node.max_len)
        yield from below(
            node.item,
            ("values",),
            SLOT,
            path=join(at.path, "*"),
            starts=np.add.outer(at.starts, node.max_len + slots * node.item.size),
            lists=(*at.lists, at.path),
            gates=(*at.gates, ((*at.keys, "mask"), 1)),
            used_columns=np.add.outer(at.starts, slots),
        )
    elif isinstance(node, OneOfNode):
        for i, (option, span) in enumerate(zip(node.options, node.spans, strict=True)):
            used = {"gates": (*at.gates, ((*at.keys, "index"), i)), "used_columns": at.starts + i}
            yield from below(
                option, ("options", str(i)), "[1]", starts=at.starts + span.start, is_named=False, **used
            )
