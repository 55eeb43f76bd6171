"""Defines arrays that a role takes apart. Everything behind the codec sees only the pieces."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.errors import Mismatch
from rl_bridges.spaces.nodes.array import ArrayNode, hides_numbers
from rl_bridges.spaces.nodes.base import Column, Node, Refused
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import ConvertedNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode, MultiBinaryNode, MultiDiscreteNode
from rl_bridges.spaces.nodes.ranges import ends, value_range
from rl_bridges.spaces.nodes.record import FieldsNode

ENDS, USED, ENTRIES, COLUMNS = "ends", "used", "entries", "columns"
WHOLE, REST = "whole", "rest"


class ViewNode(ConvertedNode):
    """Has the layout of a Dict of arrays that are taken from `raw`."""

    inner: FieldsNode
    is_any_size = False

    def __init__(self, raw: ArrayNode, fields: Mapping[str, Node]) -> None:
        self.raw, self.space, self.inner = raw, raw.space, FieldsNode(dict(fields))

    @abstractmethod
    def pieces(self, array: np.ndarray) -> dict[str, Any]:
        """Takes an array of the raw one's rank, and of any size."""

    def encode(self, value: Any) -> dict[str, Any]:
        array = np.asarray(value)
        fits = array.ndim == len(self.raw.shape) if self.is_any_size else array.shape == self.raw.shape
        if not fits or hides_numbers(value):
            raise Refused
        return self.pieces(array)

    def bind(self, bounds: Bounds, path: str) -> None:
        self.raw.bind(bounds, path)
        super().bind(bounds, path)

    def children(self) -> list[tuple[str, Node]]:
        return [("", self.inner)]

    def offsets(self) -> list[int]:
        return [0]

    def summary(self) -> str:
        return self.raw.summary()

    def holds(self, values: Column) -> bool:
        return super().holds(values) if self.is_any_size else self.raw.holds(values)

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        if mode == "holds" and not self.is_any_size:
            return self.raw.faults(value, path, mode)
        try:
            pieces = self.encode(value)
        except Exception:
            return self.raw.faults(value, path, "pad")
        return self.inner.faults(pieces, path, "pad" if mode == "holds" else mode)

    def stack(self, items: list[Any]) -> Any:
        return self.raw.stack(items)


class Cut(NamedTuple):
    place: tuple[Any, ...]
    columns: int | None = None
    is_flags: bool = False
    is_inverted: bool = False

    def of(self, array: np.ndarray) -> np.ndarray:
        piece = array[self.place]
        return piece.reshape(-1, self.columns) if self.columns else piece


class CutNode(ViewNode):
    """Beside the `cuts` it keeps the whole array if that is read too, and otherwise what they leave."""

    def __init__(self, raw: ArrayNode, cuts: Mapping[str, Cut], keeps_whole: bool) -> None:
        self._cuts = dict(cuts) | ({WHOLE: Cut(())} if keeps_whole else {})
        low, high = (np.broadcast_to(end, raw.shape) for end in ends(raw))
        fields = {
            key: MultiBinaryNode(spaces.MultiBinary(len(cut.of(low))))
            if cut.is_flags
            else _like(raw, cut.of(low), cut.of(high))
            for key, cut in self._cuts.items()
        }
        self._left = self._left_of(raw.shape)
        if self._left.any():
            fields[REST] = _like(raw, low[self._left], high[self._left])
        super().__init__(raw, fields)

    def pieces(self, array: np.ndarray) -> dict[str, Any]:
        pieces = {
            key: 1 - cut.of(array) if cut.is_inverted else cut.of(array) for key, cut in self._cuts.items()
        }
        left = self._left if array.shape == self.raw.shape else self._left_of(array.shape)
        return pieces | {REST: array[left]} if left.any() or self._left.any() else pieces

    def decode(self, encoded: Any) -> np.ndarray:
        array = np.zeros(self.raw.shape, self.raw.dtype)
        array[self._left] = encoded.get(REST, ())
        for key, cut in self._cuts.items():
            piece = 1 - encoded[key] if cut.is_inverted else encoded[key]
            array[cut.place] = piece.reshape(array[cut.place].shape)
        return array

    def _left_of(self, shape: tuple[int, ...]) -> np.ndarray:
        left = np.ones(shape, bool)
        for cut in self._cuts.values():
            left[cut.place] = False
        return left


class EdgesNode(ViewNode):
    """Has a row for each edge, which stays a pair of integers however many values its space has."""

    def __init__(self, raw: ArrayNode, has_flags: bool) -> None:
        self._is_transposed, self._has_flags = raw.shape[0] == 2, has_flags
        count, (low, high) = raw.shape[self._is_transposed], value_range(raw)
        limits = np.iinfo(np.int32)
        box = spaces.Box(max(low, limits.min), min(high, limits.max), (count, 2), np.int32)
        flags = {USED: MultiBinaryNode(spaces.MultiBinary(count))} if has_flags else {}
        super().__init__(raw, {ENDS: BoxNode(box), **flags})

    def pieces(self, array: np.ndarray) -> dict[str, Any]:
        pairs = array.T if self._is_transposed else array
        return {ENDS: pairs, USED: (pairs >= 0).all(1)} if self._has_flags else {ENDS: pairs}

    def decode(self, encoded: Any) -> np.ndarray:
        return (encoded[ENDS].T if self._is_transposed else encoded[ENDS]).astype(self.raw.dtype)


class MatrixNode(ViewNode):
    """Keeps a rectangular matrix as a vector and its number of columns, so that both sides may change."""

    def __init__(self, raw: ArrayNode) -> None:
        entries = _like(raw, *(np.broadcast_to(end, raw.shape).ravel() for end in ends(raw)))
        columns = BoxNode(spaces.Box(raw.shape[1], raw.shape[1], (), np.int32))
        super().__init__(raw, {COLUMNS: columns, ENTRIES: entries})

    def pieces(self, array: np.ndarray) -> dict[str, Any]:
        return {COLUMNS: array.shape[1], ENTRIES: array.ravel()}

    def decode(self, encoded: Any) -> np.ndarray:
        return encoded[ENTRIES].reshape(self.raw.shape)


def _like(raw: ArrayNode, low: np.ndarray, high: np.ndarray) -> ArrayNode:
    if isinstance(raw, CategoricalNode):
        return MultiDiscreteNode(
            spaces.MultiDiscrete(high.astype(np.int64) - low + 1, start=low.astype(np.int64))
        )
    if isinstance(raw, MultiBinaryNode):
        return MultiBinaryNode(spaces.MultiBinary(list(low.shape)))
    return BoxNode(spaces.Box(np.array(low), np.array(high), dtype=raw.dtype.type))
