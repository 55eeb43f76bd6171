"""Defines what every kind of space can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from rl_bridges.nests import map_arrays
from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.errors import Mismatch, brief_space

Column = Any
"""It is a list or an array with the values that one node gets from a whole batch."""
Shape = tuple[int, ...]
Compile = Callable[[Space], "Node"]


class Refused(Exception):
    """A column holds a value that cannot be encoded. `Node.faults` then finds out which, and why."""


class Node(ABC):
    """Describes one part of a compiled space.

    The fast methods take a column, so Python does work per node and not per value. They only tell that
    something is wrong; `faults` walks one value slowly to say where. Constructors stay cheap, because
    `contains` compiles on every call: spaces are mutable, so a cached tree could be stale.
    """

    space: Any
    size: int
    """It is the width in the flat layout, known after `bind`."""

    def children(self) -> list[tuple[str, "Node"]]:
        """Gives the parts directly below, in layout order, each with its step in a path."""
        return []

    def descendants(self) -> Iterator["Node"]:
        """Gives this node and all below it."""
        yield self
        for _, child in self.children():
            yield from child.descendants()

    def offsets(self) -> list[int]:
        """Tells where each child starts in this node's flat layout (in the first slot, for a list's item)."""
        return []

    def traits(self) -> dict[str, Any]:
        """Gives what `diff` compares, apart from the type and the children."""
        return {}

    def summary(self) -> str:
        return brief_space(self.space)

    @abstractmethod
    def holds(self, values: Column) -> bool:
        """Tells whether the space contains all values. Raising counts as no."""

    @abstractmethod
    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        """Tells why the method named by `mode` ("holds", "pad" or "flatten") does not accept `value`."""

    @abstractmethod
    def bind(self, bounds: Bounds, path: str) -> None:
        """Fixes the bounds and `size`, and allocates nothing large. Everything below needs this first."""

    @abstractmethod
    def padded_space(self, lead: Shape, holds_filler: bool | None) -> Space:
        """Gives the padded space of `lead` stacked values.

        `holds_filler` tells whether unused slots can occur here; None keeps bounds as they are throughout.
        """

    @abstractmethod
    def filler(self, lead: Shape) -> Any:
        """Gives the padded form of `lead` unused slots."""

    @abstractmethod
    def pad(self, values: Column) -> Any:
        """Gives fresh arrays whose first axis runs over the values."""

    def pack(self, values: Column, most: int) -> Any:
        """Gives the packed form, in which a level of lists may hold `most` items. An array is as padded."""
        return self.pad(values)

    @abstractmethod
    def flatten(self, values: Column, out: np.ndarray) -> None:
        """Writes one row per value into `out`, which is all zeros and `size` wide."""

    @abstractmethod
    def unpad(self, padded: Any) -> Any:
        """Decodes one padded value whose shapes and dtypes were checked."""

    @abstractmethod
    def unflatten(self, row: np.ndarray) -> Any:
        """Decodes one flat value."""

    def unstack(self, stacked: Any) -> Column:
        """Gives the items of Gymnasium's stacked form, which is a tuple unless a node knows better."""
        if not isinstance(stacked, list | tuple) and not (isinstance(stacked, np.ndarray) and stacked.ndim):
            raise Refused
        return stacked

    def column_of(self, stacked: Any) -> Column:
        """Does `unstack` for a whole batch. It need not take the arrays apart."""
        return self.unstack(stacked)

    def stack(self, items: list[Any]) -> Any:
        return tuple(items)


def pad_into_slots(node: Node, values: Column, used: np.ndarray) -> Any:
    """Pads `values` into the slots where `used` is true, and fills the others."""

    def place(slots: np.ndarray, items: np.ndarray) -> np.ndarray:
        slots[used] = items
        return slots

    return map_arrays(place, node.filler(used.shape), node.pad(values))


def flatten_into_slots(node: Node, values: Column, used: np.ndarray, slots: np.ndarray) -> None:
    rows = np.zeros((len(values), node.size), np.float32)
    node.flatten(values, rows)
    slots[used] = rows


def widened(holds_filler: bool | None) -> bool | None:
    """Gives `holds_filler` for the parts below a slot that may be unused."""
    return None if holds_filler is None else True
