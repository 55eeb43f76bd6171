"""Defines what the spaces whose value is one array have in common."""

import math
from collections.abc import Iterator
from numbers import Real
from operator import countOf
from typing import Any

import numpy as np

from rl_bridges.spaces.bounds import Bounds
from rl_bridges.spaces.errors import Mismatch, brief, wrong_type
from rl_bridges.spaces.nodes.base import Column, Node, Refused, Shape

EXACT_IN_FLOAT64 = 2.0**53
_FEW = 32
_PLAIN = {np.ndarray, bool, int, float, np.int32, np.int64, np.float32, np.float64}


class ArrayNode(Node):
    def __init__(self, space: Any) -> None:
        self.space = space
        self.shape: Shape = space.shape
        self.dtype: np.dtype = space.dtype

    def traits(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype}

    def bind(self, bounds: Bounds, path: str) -> None:
        self.size = math.prod(self.shape)

    def filler(self, lead: Shape) -> np.ndarray:
        return np.zeros(lead + self.shape, self.dtype)

    def column(self, values: Column) -> np.ndarray:
        """Gives the values as a fresh array of the space's dtype. It never broadcasts, wraps or cuts."""
        if not len(values):
            return np.zeros((0, *self.shape), self.dtype)
        array = self._stacked(values)
        if array.dtype.kind == "O" and isinstance(values, np.ndarray):
            array = np.array(values.tolist())
        if array.shape[1:] != self.shape:
            raise Refused
        return array if array.dtype == self.dtype else _cast(array, self.dtype, values)

    def _stacked(self, values: Column) -> np.ndarray:
        is_many_arrays = type(values) is list and len(values) > _FEW and type(values[0]) is np.ndarray
        if not (is_many_arrays and self.shape):
            if hides_numbers(values):
                raise Refused
            return np.array(values)
        # A quarter faster than np.array. It checks every axis but the first.
        if countOf(map(len, values), self.shape[0]) != len(values):
            raise Refused
        stacked = np.concatenate(values)
        if type(stacked) is not np.ndarray and hides_numbers(values):
            raise Refused
        return np.asarray(stacked).reshape(len(values), self.shape[0], *stacked.shape[1:])

    def pad(self, values: Column) -> np.ndarray:
        return self.column(values)

    def flatten(self, values: Column, out: np.ndarray) -> None:
        array = self.pad(values)
        if array.itemsize > 4 and self.dtype.kind == "f":
            array = _cast(array, out.dtype, array)
        out[...] = array.reshape(out.shape)

    def unpad(self, padded: Any) -> Any:
        return np.array(padded, self.dtype)

    def unflatten(self, row: np.ndarray) -> Any:
        numbers = row.reshape(self.shape)
        if self.dtype.kind in "iu":
            # Rounding to float32 can carry the largest integers just past their dtype's range.
            top = np.iinfo(self.dtype).max
            at_top = numbers == np.float32(top)
            return np.where(at_top, self.dtype.type(top), self.column([np.where(at_top, 0, numbers)])[0])
        return self.column([numbers]).reshape(self.shape)

    def stack(self, items: list[Any]) -> np.ndarray:
        return self.column(items)

    def holds(self, values: Column) -> bool:
        return all(map(self.holds_one, values))

    def holds_one(self, value: Any) -> bool:
        """Gives Gymnasium's verdict, which differs between its versions for unusual dtypes."""
        return not hides_numbers(value) and bool(self.space.contains(value))

    def out_of_range(self, array: np.ndarray, mode: str) -> tuple[np.ndarray, Any, Any] | None:
        """Tells where `array` leaves the range that `mode` enforces, with that range's two ends."""
        return None

    def faults(self, value: Any, path: str, mode: str) -> Iterator[Mismatch]:
        try:
            if mode == "holds":
                if self.holds_one(value):
                    return
            elif mode == "flatten" and self.dtype.kind == "f":
                self.flatten([value], np.zeros((1, self.size), np.float32))
                return
            else:
                self.pad([value])
                return
        except Exception:  # a foreign value can raise anything, and the explanation follows
            pass
        yield self._explain(value, path, mode)

    def _explain(self, value: Any, path: str, mode: str) -> Mismatch:
        if hides_numbers(value):
            return masked_numbers(path)
        try:
            array = np.asarray(value)
        except Exception:
            return Mismatch(path, str(self.shape), f"no regular shape: {brief(value)}", "shape")
        numeric = array.dtype.kind in "biuf" or all(isinstance(number, Real) for number in array.flat)
        if not numeric and not isinstance(value, np.ndarray | list | tuple):
            return wrong_type(path, f"{self.dtype} array" if self.shape else str(self.dtype), value)
        if array.shape != self.shape:
            return Mismatch(path, str(self.shape), str(array.shape), "shape")
        if not numeric:
            return Mismatch(path, str(self.dtype), f"{array.dtype} ({brief(value)})", "dtype")
        with np.errstate(all="ignore"):
            outside, low, high = self.out_of_range(array, mode) or (False, 0, 0)
        if np.any(outside):
            index = tuple(np.argwhere(outside)[0].tolist())
            low, high = (brief(np.broadcast_to(end, self.shape)[index]) for end in (low, high))
            place = f" at index {list(index)}" if index else ""
            return Mismatch(path, f"[{low}, {high}]", f"{brief(array[index])}{place}", "bounds")
        if mode == "holds":
            found = array.dtype if isinstance(value, np.ndarray | np.generic) else type(value).__name__
            return Mismatch(path, str(self.dtype), f"{found} ({brief(value)})", "dtype")
        if self.dtype.kind != "f":
            return Mismatch(path, f"whole numbers that {self.dtype} can hold", brief(value))
        narrowest = "float32" if mode == "flatten" and self.dtype.itemsize > 4 else self.dtype
        return Mismatch(path, f"numbers that {narrowest} can hold", brief(value))


def hides_numbers(value: Any) -> bool:
    """Tells whether `value` is or holds a masked array with masked entries, whose mask NumPy would drop."""
    if isinstance(value, (list, tuple)):
        return not _PLAIN.issuperset(map(type, value)) and any(map(hides_numbers, value))
    if type(value) is np.ndarray:
        return value.dtype.kind == "O" and hides_numbers(list(value.flat))
    return isinstance(value, np.ndarray) and bool(np.ma.is_masked(value))


def masked_numbers(path: str) -> Mismatch:
    advice = "expected a number in every place, found a masked array. Say what its gaps mean with .filled(x)."
    return Mismatch(path, "a number in every place", "a masked array", "value", advice)


def _cast(array: np.ndarray, dtype: np.dtype, originals: Column) -> np.ndarray:
    """Converts `array`, which NumPy made from `originals`. Floats may round; nothing else may change."""
    kind = array.dtype.kind
    if kind == "f" and dtype.kind != "f" and (np.abs(array, dtype=np.float64) >= EXACT_IN_FLOAT64).any():
        # NumPy rounds large integers when it finds them beside floats.
        array, kind = np.array(originals, object), "O"
    if kind == "O":
        numbers = [n.item() if isinstance(n, np.generic | np.ndarray) else n for n in array.flat]
        if not all(isinstance(number, Real) for number in numbers):
            raise Refused
        array = np.array(numbers, np.float64 if dtype.kind == "f" else object).reshape(array.shape)
    elif kind not in "biuf":
        raise Refused
    with np.errstate(over="raise", invalid="raise", under="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and not (converted == array).all():
        raise Refused
    return converted
