"""Defines OneOf: an index and a value of the option that it names."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_bridges.spaces.bounds import Bounds, join
from rl_bridges.spaces.errors import Mismatch, brief
from rl_bridges.spaces.nodes.base import (
    Column,
    Compile,
    Node,
    Refused,
    Shape,
    flatten_into_slots,
    pad_into_slots,
    widened,
)
from rl_bridges.spaces.nodes.discrete import DiscreteNode, hot_index
from rl_bridges.spaces.ragged import Chosen


class OneOfNode(Node):
    """Pads to `Dict(index, options)`, and flattens to the one-hot index and then every option."""

    def __init__(self, space: Any, compile_part: Compile) -> None:
        self.space = space
        self.options = [compile_part(option) for option in space.spaces]
        self.index = DiscreteNode(spaces.Discrete(len(self.options)))

    def children(self) -> list[tuple[str, Node]]:
        return [(f".spaces[{i}]", option) for i, option in enumerate(self.options)]

    def offsets(self) -> list[int]:
        return list(accumulate((option.size for option in self.options[:-1]), initial=len(self.options)))

    def traits(self) -> dict[str, Any]:
        return {"length": len(self.options)}

    def summary(self) -> str:
        return "OneOf"

    def bind(self, bounds: Bounds, path: str) -> None:
        self.index.bind(bounds, path)
        for i, option in enumerate(self.options):
            option.bind(bounds, join(path, i))
        self.size = len(self.options) + sum(option.size for option in self.options)
        starts = self.offsets()
        self.spans = [slice(start, start + o.size) for start, o in zip(starts, self.options, strict=True)]

    def _split(self, values: Column) -> tuple[np.ndarray, list[Column]]:
        if not all(_is_pair(value, "pad") for value in values):
            raise Refused
        indices = self.index.pad([value[0] for value in values])
        columns: list[Column] = [[] for _ in self.options]
        for index, value in zip(indices.tolist(), values, strict=True):
            columns[index].append(value[1])
        return indices, columns

    def holds(self, values: Column) -> bool:
        return all(
            _is_pair(value, "holds")
            and self.index.holds_one(value[0])
            and self.options[value[0]].holds([value[1]])
            for value in values
        )

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        if not _is_pair(value, mode):
            yield Mismatch(path, "a tuple (index, value)", brief(value))
        elif index_faults := list(self.index.faults(value[0], f"{path}[0]", mode)):
            yield from index_faults
        else:
            yield from self.options[int(value[0])].faults(value[1], f"{path}[1]", mode)

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> spaces.Dict:
        # A Dict of options rather than a Tuple, because Tianshou cannot store tuples.
        options = [(str(i), o.padded_space(lead, widened(holds_filler))) for i, o in enumerate(self.options)]
        index = self.index.padded_space(lead, holds_filler)
        return spaces.Dict([("index", index), ("options", spaces.Dict(options))])

    def filler(self, lead: Shape) -> dict[str, Any]:
        options = {str(i): option.filler(lead) for i, option in enumerate(self.options)}
        return {"index": self.index.filler(lead), "options": options}

    def pad(self, values: Column) -> dict[str, Any]:
        indices, columns = self._split(values)
        options = {str(i): pad_into_slots(o, columns[i], indices == i) for i, o in enumerate(self.options)}
        return {"index": indices, "options": options}

    def pack(self, values: Column, most: int) -> dict[str, Any]:
        indices, columns = self._split(values)
        options = {
            str(i): Chosen(option.pack(columns[i], most), (indices == i).astype(np.intp))
            for i, option in enumerate(self.options)
        }
        return {"index": indices, "options": options}

    def flatten(self, values: Column, out: np.ndarray) -> None:
        indices, columns = self._split(values)
        out[np.arange(len(out)), indices] = 1
        for i, option in enumerate(self.options):
            flatten_into_slots(option, columns[i], indices == i, out[:, self.spans[i]])

    def unpad(self, padded: Any) -> tuple[Any, Any]:
        index = np.int64(padded["index"])
        return index, self.options[index].unpad(padded["options"][str(index)])

    def unflatten(self, row: np.ndarray) -> tuple[Any, Any]:
        index = hot_index(row[: len(self.options)])
        return np.int64(index), self.options[index].unflatten(row[self.spans[index]])


def _is_pair(value: Any, mode: str) -> bool:
    return isinstance(value, tuple if mode == "holds" else (tuple, list)) and len(value) == 2
