"""Turns raw values into a packed batch, and such a batch into the padded layout."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_bridges.nests import map_arrays
from rl_bridges.spaces.bounds import MOST_ITEMS, Bounds, Open
from rl_bridges.spaces.check import raise_faults
from rl_bridges.spaces.errors import Mismatch, SpaceError
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Column, Node, Refused
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import ConvertedNode, innermost
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.rows import row_of
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.views import ViewNode
from rl_bridges.spaces.packed.parts import StoredParts
from rl_bridges.spaces.ragged import Packed, Ragged


class Packer:
    """Packs with a copy of the codec's tree, in which some nodes are swapped.

    An ignored part is skipped unless it is among the `kept`. A node among the `free` takes any size: a list
    any length, an array any number of rows, and an index any value.
    """

    def __init__(
        self, root: Node, parts: StoredParts, kept: Collection[Node] = (), free: Collection[Node] = ()
    ) -> None:
        self._parts, self._kept, self._free = parts, set(kept), set(free)
        self.root = self._swapped(root)

    def __call__(self, values: Column) -> Packed:
        try:
            return Packed(self.root.pack(values, MOST_ITEMS * len(values)), (len(values),))
        except Exception as error:
            if type(error) is not SpaceError:
                raise_faults(self.root, values, "pad")
            raise

    def _swapped(self, node: Any) -> Any:
        parts = self._parts
        if node.size and parts.is_dropped(node) and self._kept.isdisjoint(node.descendants()):
            return _Skipped(node)
        if isinstance(node, ArrayNode):
            axes = parts.axes.get(node, 0)
            if node not in self._free:
                return _FixedRows(node, axes) if axes else node
            if node in parts.indices:
                return _any_index(node)
            row = parts.row_nodes[node].node if node in parts.row_nodes else None
            row = _any_index(row) if row in parts.indices else row or row_of(node)
            return _AnySquare(node) if axes == 2 else _AnyRows(node, row)
        twin = copy.copy(node)
        if isinstance(node, RecordNode):
            twin.fields = {key: self._swapped(field) for key, field in node.fields.items()}
        elif isinstance(node, ListNode):
            twin.item = self._swapped(node.item)
            if node in self._free:
                twin.own_bound = None
                twin.open()
        elif isinstance(node, OneOfNode):
            twin.options = list(map(self._swapped, node.options))
        elif isinstance(node, ConvertedNode):
            twin.inner = self._swapped(node.inner)
            if isinstance(twin, ViewNode):
                twin.is_any_size = not self._free.isdisjoint(node.descendants())
        return twin


class _Skipped:
    def __init__(self, node: Node) -> None:
        self.space, self.unstack, self.column_of = node.space, node.unstack, node.column_of

    def pack(self, values: Column, most: int) -> None:
        return None

    def holds(self, values: Column) -> bool:
        return True

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        return iter(())


class _FixedRows:
    def __init__(self, node: ArrayNode, axes: int) -> None:
        self._node, self._axes = node, axes
        self.holds, self.faults = node.holds, node.faults

    def pack(self, values: Column, most: int) -> Ragged:
        return Ragged.of_rows(self._node.pad(values), self._axes)


class _AnyRows(ListNode):
    def __init__(self, array: ArrayNode, row: Node) -> None:
        super().__init__(array.space, row, None, "stacked")
        self.bind(Bounds({"": Open(1)}), "")


class _AnySquare:
    def __init__(self, node: ArrayNode) -> None:
        self._entries = BoxNode(spaces.Box(0, 1, (), node.dtype.type))
        self._entries.bind(Bounds(None), "")

    def pack(self, values: Column, most: int) -> Ragged:
        if not all(map(_is_square, values)):
            raise Refused
        entries = self._entries.pad(np.concatenate([np.ravel(value) for value in values]))
        return Ragged(entries, np.array([len(value) ** 2 for value in values], np.intp))

    def holds(self, values: Column) -> bool:
        return all(map(_is_square, values))

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        if not _is_square(value):
            yield Mismatch(path, "(n, n)", str(np.shape(value)), "shape")
        else:
            rows = BoxNode(spaces.Box(0, 1, np.shape(value), self._entries.dtype.type))
            yield from rows.faults(value, path, "pad")


def _is_square(value: Any) -> bool:
    return len(shape := np.shape(value)) == 2 and shape[0] == shape[1]


def _any_index(node: Any) -> BoxNode:
    limits = np.iinfo(np.int64)
    (index := BoxNode(spaces.Box(limits.min, limits.max, node.shape, np.int64))).bind(Bounds(None), "")
    return index


def as_padded(node: Any, values: Any, count: int, free: Collection[Node] = ()) -> Any:
    """Fills up the `free` lists only to the longest one. Free arrays must all have one size.

    A part that is not stored gets the filler.
    """
    node = innermost(node)
    if values is None:
        return node.filler((count,))
    if isinstance(node, RecordNode):
        return node.build(as_padded(part, values.get(key), count, free) for key, part in node.fields.items())
    if isinstance(node, ListNode):
        width, total = values.width if node in free else node.max_len, len(values.owners)
        items = {"mask": np.ones(total, np.int8), "values": as_padded(node.item, values.values, total, free)}
        return map_arrays(lambda array: values.padded(array, width), items)
    if isinstance(node, OneOfNode):
        options = {}
        for option, (key, chosen) in zip(node.options, values["options"].items(), strict=True):
            padded = as_padded(option, chosen.values, len(chosen.owners), free)
            options[key] = map_arrays(lambda array, chosen=chosen: chosen.padded(array, 1)[:, 0], padded)
        return {"index": values["index"], "options": options}
    if not isinstance(values, Ragged):
        return values
    is_square = values.values.ndim < len(node.shape)
    sizes = [int(values.sides[0])] * 2 if is_square else [int(values.lengths[0])]
    return values.values.reshape(count, *sizes, *values.values.shape[1:])
