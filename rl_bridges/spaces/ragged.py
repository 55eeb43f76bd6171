"""Holds a batch in the packed layout: the real values one after another, and the lists' lengths.

The arrays are NumPy's, or torch's while a model is exported. Records are dicts, also those of a Tuple.
"""

import copy
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.nests import Keys


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def constant_like(values: Any, array: Any) -> Any:
    return np.asarray(values) if isinstance(array, np.ndarray) else library_of(array).tensor(np.array(values))


def zeros_like_rows(array: Any, *lead: Any) -> Any:
    shape = (*lead, *array.shape[1:])
    return np.zeros(shape, array.dtype) if isinstance(array, np.ndarray) else array.new_zeros(shape)


class Ragged:
    """Holds the items of many lists. `known` spares working out what is at hand, which torch could not."""

    def __init__(self, values: Any, lengths: Any, **known: Any) -> None:
        self.values, self.lengths = values, lengths
        self.packings: dict[Any, Any] = {}
        """Networks keep here, by device, what they have worked out about these lists."""
        vars(self).update(known)

    @classmethod
    def of_rows(cls, array: Any, axes: int = 1) -> "Ragged":
        """Reads the `axes` behind the batch's as one list."""
        count, side = array.shape[:2]
        width = side * side if axes == 2 else side
        values = array.reshape(count * width, *array.shape[1 + axes :])
        if isinstance(array, np.ndarray):
            return cls(values, np.full(count, width), width=width)
        torch = library_of(array)
        owners = torch.arange(count)[:, None].expand(count, width).flatten()
        slots, sides = torch.arange(width).repeat(count), torch.full((count,), side)
        return cls(values, torch.full((count,), width), width=width, owners=owners, slots=slots, sides=sides)

    @cached_property
    def width(self) -> Any:
        """Gives the slots that the longest list needs, and at least 1."""
        return max(int(self.lengths.max(initial=0)), 1)

    @cached_property
    def starts(self) -> Any:
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def owners(self) -> Any:
        """Gives each item's list."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @cached_property
    def slots(self) -> Any:
        """Gives each item's place in its list."""
        return np.arange(len(self.owners)) - self.starts.repeat(self.lengths)

    @cached_property
    def sides(self) -> Any:
        """Gives the size of each square, if the lists are square matrices."""
        return np.sqrt(self.lengths).round().astype(np.intp)

    @cached_property
    def flagged(self) -> "Ragged":
        """Reads the values as flags. It keeps the items that are set, with their numbers as values."""
        arrays = library_of(self.values)
        (numbers,) = arrays.where(self.values != 0)
        owners = self.owners[numbers]
        if arrays is np:
            lengths = np.bincount(owners, minlength=len(self.lengths))
        else:
            lengths = arrays.zeros_like(self.lengths).index_add(0, owners, arrays.ones_like(owners))
        return Ragged(numbers, lengths, width=self.width, owners=owners, slots=self.slots[numbers])

    def at(self, values: Any, lists: Any, slots: Any) -> Any:
        """Gives the rows of `values` in these slots, and zeros where a list is too short."""
        arrays = library_of(values)
        numbers = arrays.where(slots < self.lengths[lists], self.starts[lists] + slots, values.shape[0])
        return arrays.concatenate([values, zeros_like_rows(values, 1)])[numbers]

    def padded(self, values: Any, width: Any) -> Any:
        grid = zeros_like_rows(values, self.lengths.shape[0], width)
        grid[self.owners, self.slots] = values
        return grid


class Chosen(Ragged):
    """Holds one option of a OneOf. Each length is 0 or 1."""


class Found(NamedTuple):
    values: Any
    """It is None if the part is not stored."""
    levels: list[Ragged]
    """These lie above it, the outermost first. An array whose rows are stored as a list counts as one."""
    put: Callable[[Any], None]


class Packed:
    """Holds a whole batch. It is no dict, so frameworks pass it on as it is."""

    rest: list[Any] | None = None
    """It has what followed the values in each stored row, and None for a framework's filler."""
    is_traced = False
    """It tells whether the arrays are torch's."""
    without_state: "Packed | None" = None
    """It is the actor's share, if a critic's state follows the observations."""

    def __init__(self, values: Any, lead: tuple[Any, ...]) -> None:
        self.values, self.lead = values, lead

    @property
    def count(self) -> Any:
        count = 1
        for size in self.lead:
            count = count * size
        return count

    def __getitem__(self, index: tuple[slice, int | None]) -> "Packed":
        """Adds or drops a time axis of one step, for a recurrent module."""
        twin = copy.copy(self)
        twin.lead = (self.lead[0], 1) if index[1] is None else self.lead[:1]
        return twin

    def find(self, keys: Keys, into_rows: bool = True) -> Found:
        """Takes the keys of the padded layout."""
        part, levels, put = self.values, list[Ragged](), partial(setattr, self, "values")
        for key in keys:
            if isinstance(part, Ragged):
                levels.append(part)
                part, put = part.values, partial(setattr, part, "values")
            elif part is not None:
                part, put = part.get(key), partial(part.__setitem__, key)
            if isinstance(part, Chosen):
                levels.append(part)
                part, put = part.values, partial(setattr, part, "values")
        if into_rows and isinstance(part, Ragged):
            return Found(part.values, [*levels, part], partial(setattr, part, "values"))
        return Found(part, levels, put)


def is_packed(values: Any) -> bool:
    """Tells whether this is a packed batch, or an array with the bytes of each of its rows."""
    if not isinstance(values, np.ndarray):
        return isinstance(values, Packed)
    if values.dtype.kind != "O" or not values.ndim:
        return False
    return type(values.item(0)) is bytes if values.size else values.ndim > 1
