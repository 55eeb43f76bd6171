"""Defines Discrete, MultiDiscrete and MultiBinary."""

from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.errors import SpaceError, brief
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Column, Refused, Shape

_PLAIN_INTEGERS = {int, np.int64}


class CategoricalNode(ArrayNode):
    """Holds choices among `counts` values from `start` on. Flat, it has one one-hot after another."""

    counts: Any
    start: Any

    def traits(self) -> dict[str, Any]:
        return super().traits() | {"bounds": (self.start, self.start + (self.counts - 1))}

    def bind(self, bounds: Bounds, path: str) -> None:
        self.widths: list[int] = np.ravel(self.counts).tolist()
        self.size = sum(self.widths)
        self._last = self.start + (self.counts - 1)
        self.firsts = np.cumsum([0, *self.widths])[:-1]

    @cached_property
    def hot_shifts(self) -> np.ndarray:
        """It leads from each choice's value to its flat column."""
        return self.firsts - np.ravel(self.start).astype(np.int64)

    def owners_and_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Tells for each flat column which choice it belongs to, and which value switches it on."""
        owners = np.repeat(np.arange(len(self.widths)), self.widths)
        starts = np.ravel(self.start).astype(np.int64)
        return owners, np.arange(self.size) + (starts - self.firsts)[owners]

    def out_of_range(self, array: np.ndarray, mode: str) -> tuple[np.ndarray, Any, Any]:
        last = self.start + (self.counts - 1)
        return (array < self.start) | (array > last), self.start, last

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> Discrete | MultiDiscrete:
        shape = lead + self.shape
        counts, start = (np.array(np.broadcast_to(a, shape), self.dtype) for a in (self.counts, self.start))
        return MultiDiscrete(counts, dtype=self.dtype.type, start=start)

    def filler(self, lead: Shape) -> np.ndarray:
        return np.full(lead + self.shape, self.start, self.dtype)

    def pad(self, values: Column) -> np.ndarray:
        array = self.column(values)
        if np.count_nonzero((array < self.start) | (array > self._last)):
            raise Refused
        return array

    def flatten(self, values: Column, out: np.ndarray) -> None:
        choices = np.subtract(self.pad(values), self.start, dtype=np.int64, casting="unsafe")
        out[np.arange(len(out))[:, None], choices.reshape(len(out), len(self.widths)) + self.firsts] = 1

    def unflatten(self, row: np.ndarray) -> Any:
        choices = [
            hot_index(row[first : first + n]) for first, n in zip(self.firsts, self.widths, strict=True)
        ]
        return self.unpad(np.reshape(choices, self.shape).astype(self.dtype) + self.start)


class MultiDiscreteNode(CategoricalNode):
    def __init__(self, space: MultiDiscrete) -> None:
        super().__init__(space)
        self.counts, self.start = space.nvec, space.start


class DiscreteNode(CategoricalNode):
    def __init__(self, space: Discrete) -> None:
        super().__init__(space)
        self.counts, self.start = int(space.n), int(space.start)

    def holds(self, values: Column) -> bool:
        plain = self.dtype == np.int64 and type(self.space).contains is Discrete.contains
        if not plain or not _PLAIN_INTEGERS.issuperset(map(type, values)):
            return super().holds(values)
        return not len(values) or bool(self.start <= min(values) and max(values) < self.start + self.counts)

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> Discrete | MultiDiscrete:
        if lead:
            return super().padded_space(lead, holds_filler)
        # Only recent Gymnasium releases take a dtype.
        options: dict[str, Any] = {} if self.dtype == np.int64 else {"dtype": self.dtype}
        return Discrete(self.counts, start=self.start, **options)

    def _stacked(self, values: Column) -> np.ndarray:
        # `bytes` would also take any tensor with one element.
        if type(values) is list and self.dtype == np.int64 and _PLAIN_INTEGERS.issuperset(map(type, values)):
            try:
                # Several times faster than np.array, and takes nothing but integers from 0 to 255.
                return np.frombuffer(bytes(values), np.uint8).astype(np.int64)
            except ValueError:
                pass
        return super()._stacked(values)

    def flatten(self, values: Column, out: np.ndarray) -> None:
        choices = self.column(values).astype(np.int64, copy=False)
        if self.start:
            choices -= self.start
        # Read as unsigned, a negative choice is huge, so one comparison checks both ends.
        if np.count_nonzero(choices.view(np.uint64) >= self.counts):
            raise Refused
        out[np.arange(len(out)), choices] = 1

    def unpad(self, padded: Any) -> Any:
        return self.dtype.type(padded)


class MultiBinaryNode(ArrayNode):
    def out_of_range(self, array: np.ndarray, mode: str) -> tuple[np.ndarray, Any, Any]:
        return (array != 0) & (array != 1), 0, 1

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> MultiBinary:
        return MultiBinary(lead + self.shape if lead else self.space.n)

    def pad(self, values: Column) -> np.ndarray:
        array = self.column(values)
        if np.count_nonzero(array.view(np.uint8) > 1):
            raise Refused
        return array

    def unflatten(self, row: np.ndarray) -> np.ndarray:
        return self.pad([row.reshape(self.shape)])[0]


def hot_index(one_hot: np.ndarray) -> int:
    (hot,) = one_hot.nonzero()
    if len(hot) != 1 or one_hot[hot[0]] != 1:
        raise SpaceError(f"expected a one-hot vector, found {brief(one_hot)}")
    return int(hot[0])
