"""Defines Sequence, BoundedSequence and RLlib's Repeated: a list of like items."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.nests import map_arrays
from rl_bridges.spaces.bounds import MOST_ITEMS, Bounds, Open, join, too_many_items
from rl_bridges.spaces.errors import Mismatch, SpaceError, brief, brief_space, wrong_type
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import (
    Column,
    Node,
    Refused,
    Shape,
    flatten_into_slots,
    pad_into_slots,
    widened,
)
from rl_bridges.spaces.ragged import Ragged

_PLAIN_LISTS = {list, tuple}


class ListNode(Node):
    """Pads to `Dict(mask, values)`, and flattens to the mask and then slot after slot."""

    min_len = 0
    forced_len = 0
    """`unpad` returns at least so many items. A policy may switch off all slots of an action."""
    max_len: int
    """It is the number of slots, known after `bind`."""
    limit: int
    """A longer list is refused, or truncated."""
    is_open = False
    """It tells whether the list has no bound, so that only the packed layout can hold it."""

    def __init__(self, space: Any, item: Node, own_bound: int | None, form: str) -> None:
        """`form` is how values are given back: "list", "tuple" or "stacked"."""
        self.space, self.item, self.own_bound, self.form = space, item, own_bound, form

    def children(self) -> list[tuple[str, Node]]:
        return [("[*]", self.item)]

    def offsets(self) -> list[int]:
        return [self.max_len]

    def traits(self) -> dict[str, Any]:
        bound = "unbounded" if self.own_bound is None else f"{self.min_len} to {self.own_bound}"
        return {"length": bound, "stack": self.form == "stacked"}

    def summary(self) -> str:
        length = "any number of" if self.is_open else f"up to {self.max_len}"
        return f"{type(self.space).__name__}, {length} items"

    def bind(self, bounds: Bounds, path: str) -> None:
        bound = bounds.bound_for(path, self.own_bound)
        self.max_len, self.limit, self.truncate = int(bound), int(bound), bounds.truncate
        if isinstance(bound, Open):
            self.open()
        self.item.bind(bounds, join(path, "*"))
        self.size = self.max_len * (1 + self.item.size)

    def open(self) -> None:
        self.is_open, self.limit, self.truncate = True, MOST_ITEMS, False

    def items_of(self, value: Any) -> Column:
        return self.item.unstack(value) if self.form == "stacked" else Node.unstack(self, value)

    def _as_lists(self, values: Column) -> Column:
        if self.form != "stacked" and _PLAIN_LISTS.issuperset(map(type, values)):
            return values
        return [self.items_of(value) for value in values]

    def _split(self, values: Column, most: int | None = None) -> tuple[list[int], Column]:
        """Gives each value's length, and the column of all their items."""
        lists = self._as_lists(values)
        lengths = list(map(len, lists))
        if lengths and max(lengths) > self.limit:
            if not self.truncate:
                raise Refused
            lists = [items[: self.limit] for items in lists]
            lengths = list(map(len, lists))
        if most is not None and sum(lengths) > most:
            raise SpaceError(f"obs: its lists hold {too_many_items(sum(lengths) * MOST_ITEMS // most)}")
        if len(lists) == 1:
            return lengths, lists[0]
        if isinstance(self.item, ArrayNode) and _are_like_arrays(lists):
            return lengths, np.concatenate(lists)
        return lengths, list(chain.from_iterable(lists))

    def _used_slots(self, lengths: list[int]) -> np.ndarray:
        return np.arange(self.max_len) < np.array(lengths, np.intp)[:, None]

    def holds(self, values: Column) -> bool:
        lists = self._as_lists(values)
        if self.own_bound is not None and max(map(len, lists), default=0) > self.own_bound:
            return False
        return self.item.holds(list(chain.from_iterable(lists)))

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        try:
            items = self.items_of(value)
        except Exception:
            if self.form == "stacked":
                yield Mismatch(path, f"{brief_space(self.item.space)} stacked to one length", brief(value))
            else:
                yield wrong_type(path, "list, tuple or array", value)
            return
        yield from self.length_faults(len(items), path, mode)
        if len(items) > MOST_ITEMS:  # a look at each would take minutes
            return
        for index, item in enumerate(self.kept(items, mode)):
            yield from self.item.faults(item, f"{path}[{index}]", mode)

    def kept(self, items: Column, mode: str) -> Column:
        return items[: self.limit] if mode != "holds" and self.truncate else items

    def length_faults(self, length: int, path: str, mode: str) -> Iterator[Mismatch]:
        if mode == "holds":
            if length < self.min_len or (self.own_bound is not None and length > self.own_bound):
                yield Mismatch(path, f"{self.min_len} to {self.own_bound}", str(length), "length")
        elif length > self.limit and self.is_open:
            yield Mismatch(path, f"at most {self.limit}", str(length), "length", too_many_items(length))
        elif length > self.limit and not self.truncate:
            advice = (
                f'{length} items, but max_len is {self.max_len}. Raise max_len or pass overflow="truncate".'
            )
            yield Mismatch(path, f"at most {self.max_len}", str(length), "length", advice)

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> Space:
        slots = (*lead, self.max_len)
        mask = spaces.MultiBinary(slots if lead else self.max_len)
        return spaces.Dict([("mask", mask), ("values", self.item.padded_space(slots, widened(holds_filler)))])

    def filler(self, lead: Shape) -> dict[str, Any]:
        slots = (*lead, self.max_len)
        return {"mask": np.zeros(slots, np.int8), "values": self.item.filler(slots)}

    def pad(self, values: Column) -> dict[str, Any]:
        lengths, items = self._split(values)
        used = self._used_slots(lengths)
        return {"mask": used.astype(np.int8), "values": pad_into_slots(self.item, items, used)}

    def pack(self, values: Column, most: int) -> Ragged:
        lengths, items = self._split(values, most)
        return Ragged(self.item.pack(items, most), np.array(lengths, np.intp))

    def flatten(self, values: Column, out: np.ndarray) -> None:
        lengths, items = self._split(values)
        # Splitting the last axis never copies, so writing to `slots` writes to `out`.
        slots = out[:, self.max_len :].reshape(len(out), self.max_len, self.item.size)
        if len(out) == 1:
            out[0, : len(items)] = 1
            self.item.flatten(items, slots[0, : len(items)])
        else:
            out[:, : self.max_len] = used = self._used_slots(lengths)
            flatten_into_slots(self.item, items, used, slots)

    def unpad(self, padded: Any) -> Any:
        used = padded["mask"] != 0
        if (missing := self.forced_len - np.count_nonzero(used)) > 0:
            used[np.flatnonzero(~used)[:missing]] = True
        slots = (map_arrays(lambda a, i=i: a[i], padded["values"]) for i in np.flatnonzero(used))
        return self.build([self.item.unpad(slot) for slot in slots])

    def unflatten(self, row: np.ndarray) -> Any:
        mask, slots = row[: self.max_len], row[self.max_len :].reshape(self.max_len, self.item.size)
        if ((mask != 0) & (mask != 1)).any():
            raise SpaceError(f"expected a mask of zeros and ones, found {brief(mask)}")
        return self.build([self.item.unflatten(slot) for slot in slots[mask == 1]])

    def build(self, items: list[Any]) -> Any:
        if self.form == "stacked":
            return self.item.stack(items)
        return items if self.form == "list" else tuple(items)


def _are_like_arrays(lists: Column) -> bool:
    return set(map(type, lists)) == {np.ndarray} and len({(a.dtype, a.shape[1:]) for a in lists}) == 1
