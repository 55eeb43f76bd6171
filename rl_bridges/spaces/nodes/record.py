"""Defines Dict (with RLlib's FlexDict) and Tuple: a fixed set of named fields."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from operator import countOf
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_bridges.spaces.bounds import Bounds, join
from rl_bridges.spaces.errors import Mismatch, brief_list, wrong_type
from rl_bridges.spaces.nodes.base import Column, Compile, Node, Refused, Shape


class RecordNode(Node):
    _usual_type: type
    fields: dict[Any, Node]
    """They are in layout order."""

    @abstractmethod
    def build(self, parts: Iterable[Any]) -> Any:
        """Builds a dict or a tuple of one part per field."""

    @abstractmethod
    def is_container(self, value: Any, mode: str) -> bool:
        """Tells whether `value` has a type that `mode` accepts."""

    def children(self) -> list[tuple[str, Node]]:
        return [(f"[{key!r}]", node) for key, node in self.fields.items()]

    def offsets(self) -> list[int]:
        return [0, *accumulate(node.size for node in self.fields.values())][:-1]

    def summary(self) -> str:
        return type(self.space).__name__

    def field_path(self, path: str, key: Any) -> str:
        return join(path, key)

    def bind(self, bounds: Bounds, path: str) -> None:
        for key, node in self.fields.items():
            node.bind(bounds, self.field_path(path, key))
        self.size = sum(node.size for node in self.fields.values())
        self.spans = [
            (key, node, slice(start, start + node.size))
            for (key, node), start in zip(self.fields.items(), self.offsets(), strict=True)
        ]
        self._by_key = {key: (node, span) for key, node, span in self.spans}

    def field_and_span(self, key: Any) -> tuple[Node, slice]:
        return self._by_key[key]

    def _require_records(self, values: Column, mode: str) -> None:
        """With the right number of fields, a key too many shows as a missing one when it is looked up."""
        if countOf(map(len, values), len(self.fields)) != len(values):
            raise Refused
        if list(map(type, values)).count(self._usual_type) != len(values):
            for value in values:
                # A defaultdict would invent a missing key.
                if not self.is_container(value, mode) or self._own_fault(value, ""):
                    raise Refused

    @abstractmethod
    def _own_fault(self, value: Any, path: str) -> Mismatch | None:
        """Tells what is wrong with the keys or the length of a container of the right type."""

    def _columns(self, values: Column, mode: str) -> list[Column]:
        """Gives one column for each field."""
        if type(values) is StackedRecords:
            return values.columns
        self._require_records(values, mode)
        return [[value[key] for value in values] for key in self.fields]

    def holds(self, values: Column) -> bool:
        columns = self._columns(values, "holds")
        return all(node.holds(column) for node, column in zip(self.fields.values(), columns, strict=True))

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        if not self.is_container(value, mode):
            yield wrong_type(path, self._usual_type.__name__, value)
            return
        if fault := self._own_fault(value, path):
            yield fault
        present = value if isinstance(value, Mapping) else range(len(value))
        for key, node in self.fields.items():
            if key in present:
                yield from node.faults(value[key], f"{path}[{key!r}]", mode)

    def filler(self, lead: Shape) -> Any:
        return self.build(node.filler(lead) for node in self.fields.values())

    def pad(self, values: Column) -> Any:
        columns = self._columns(values, "pad")
        return self.build(
            node.pad(column) for node, column in zip(self.fields.values(), columns, strict=True)
        )

    def pack(self, values: Column, most: int) -> dict[Any, Any]:
        columns = zip(self.fields.items(), self._columns(values, "pad"), strict=True)
        return {key: node.pack(column, most) for (key, node), column in columns}

    def flatten(self, values: Column, out: np.ndarray) -> None:
        for (_, node, span), column in zip(self.spans, self._columns(values, "flatten"), strict=True):
            node.flatten(column, out[:, span])

    def unpad(self, padded: Any) -> Any:
        return self.build(node.unpad(padded[key]) for key, node in self.fields.items())

    def unflatten(self, row: np.ndarray) -> Any:
        return self.build(node.unflatten(row[span]) for _, node, span in self.spans)

    def stack(self, items: list[Any]) -> Any:
        return self.build(node.stack([item[key] for item in items]) for key, node in self.fields.items())

    def _unstack_fields(self, stacked: Any) -> list[Any]:
        self._require_records([stacked], "pad")
        columns = [node.unstack(stacked[key]) for key, node in self.fields.items()]
        return [self.build(parts) for parts in zip(*columns, strict=True)]


class StackedRecords:
    """Keeps a column of dicts as one column per field. Only the slow walks look at single dicts."""

    def __init__(self, node: RecordNode, columns: list[Column]) -> None:
        self.node, self.columns = node, columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.node.build, zip(*self.columns, strict=True))


class DictNode(RecordNode):
    _usual_type = dict

    def __init__(self, space: spaces.Dict, compile_part: Compile) -> None:
        self.space = space
        self.fields = {key: compile_part(space.spaces[key]) for key in sorted_keys(space.spaces)}

    def build(self, parts: Iterable[Any]) -> dict[Any, Any]:
        return dict(zip(self.fields, parts, strict=True))

    def is_container(self, value: Any, mode: str) -> bool:
        return isinstance(value, dict if mode == "holds" else Mapping)

    def _own_fault(self, value: Any, path: str) -> Mismatch | None:
        return key_mismatch(self.fields, value, path)

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> spaces.Dict:
        return spaces.Dict(
            [(key, node.padded_space(lead, holds_filler)) for key, node in self.fields.items()]
        )

    def unstack(self, stacked: Any) -> Column:
        return self._unstack_fields(stacked) if isinstance(stacked, Mapping) else super().unstack(stacked)

    def column_of(self, stacked: Any) -> Column:
        if type(stacked) is dict and stacked.keys() == self.fields.keys():
            columns = [node.column_of(stacked[key]) for key, node in self.fields.items()]
            if len(set(map(len, columns))) == 1:
                return StackedRecords(self, columns)
        return self.unstack(stacked)


class FieldsNode(DictNode):
    """Is a Dict of nodes that exist already."""

    def __init__(self, fields: dict[Any, Node]) -> None:
        self.space, self.fields = spaces.Dict(), fields


class TupleNode(RecordNode):
    _usual_type = tuple

    def __init__(self, space: spaces.Tuple, compile_part: Compile) -> None:
        self.space = space
        self.fields = dict(enumerate(map(compile_part, space.spaces)))

    def traits(self) -> dict[str, Any]:
        return {"length": len(self.fields)}

    def build(self, parts: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(parts)

    def is_container(self, value: Any, mode: str) -> bool:
        return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)

    def _own_fault(self, value: Any, path: str) -> Mismatch | None:
        if len(value) == len(self.fields):
            return None
        return Mismatch(path, str(len(self.fields)), str(len(value)), "length")

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> spaces.Tuple:
        return spaces.Tuple([node.padded_space(lead, holds_filler) for node in self.fields.values()])

    def unstack(self, stacked: Any) -> Column:
        # Gymnasium stacks tuples as one tuple of columns, so only a list of tuples can mean items.
        is_items = isinstance(stacked, list) and all(isinstance(item, tuple) for item in stacked)
        return stacked if is_items or not len(super().unstack(stacked)) else self._unstack_fields(stacked)


def sorted_keys(keys: Iterable[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=lambda key: (type(key).__name__, repr(key)))


def key_mismatch(expected: Mapping[Any, Any], found: Mapping[Any, Any], path: str) -> Mismatch | None:
    missing = [key for key in expected if key not in found]
    extra = [key for key in found if key not in expected]
    if not missing and not extra:
        return None
    sides = ("missing", missing), ("extra", extra)
    details = ", ".join(f"{word} {brief_list(keys)}" for word, keys in sides if keys)
    wanted, seen = brief_list(expected), brief_list(found)
    return Mismatch(path, wanted, seen, "keys", f"expected keys {wanted}, found {seen} ({details})")
