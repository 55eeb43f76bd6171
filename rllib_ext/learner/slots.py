"""Defines one field of a replay buffer, with a row for each slot."""

from typing import Any

import numpy as np
import tree

from rl_bridges.nests import map_arrays


class SlotArray:
    """Reads back what was written. Small integers, and frames of bytes over 255, are kept as bytes."""

    def __init__(self, rows: np.ndarray, dtype: str) -> None:
        self.rows, self.dtype = rows, np.dtype(dtype)

    @classmethod
    def like(cls, values: np.ndarray) -> "SlotArray":
        may_be_bytes = values.dtype.kind in "iu" or (values.dtype == np.float32 and values.ndim == 4)
        return cls(
            np.zeros((0, *values.shape[1:]), np.uint8 if may_be_bytes else values.dtype), values.dtype.str
        )

    def write(self, slots: np.ndarray, values: np.ndarray) -> None:
        if values.ndim == 4 and {self.dtype.name, values.dtype.name} == {"uint8", "float32"}:
            # After a restore, a pool's frames may come in the other of their two forms.
            self.dtype = np.dtype(np.float32)
            values = _unpacked(values, self.dtype)
        dtype = np.result_type(self.dtype, values.dtype)
        is_packed = self.rows.dtype != dtype and self.rows.dtype == np.uint8
        if is_packed and values.dtype.kind == self.dtype.kind and (as_bytes := _packed(values)) is not None:
            values = as_bytes
        elif self.rows.dtype != dtype:
            self.rows = _unpacked(self.rows, self.dtype).astype(dtype, copy=False)
        self.rows[slots], self.dtype = values, dtype

    def read(self, slots: np.ndarray) -> np.ndarray:
        return _unpacked(self.rows.take(slots, axis=0), self.dtype)

    def resize(self, size: int) -> None:
        # In place, since a copy would need twice the memory. No view of `rows` is ever handed out.
        self.rows.resize((size, *self.rows.shape[1:]), refcheck=False)


class Field:
    """Holds a SlotArray for each array of a nest."""

    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays

    @classmethod
    def like(cls, values: Any) -> "Field":
        return cls(map_arrays(SlotArray.like, values))

    def check(self, name: str, values: Any) -> None:
        expected = map_arrays(lambda array: list(array.rows.shape[1:]), self._arrays)
        if (found := map_arrays(lambda array: list(array.shape[1:]), values)) != expected:
            raise ValueError(f"{name}: the replay buffer holds the shape {expected}, found {found}")

    def write(self, slots: np.ndarray, values: Any) -> None:
        map_arrays(lambda array, part: array.write(slots, part), self._arrays, values)

    def read(self, slots: np.ndarray) -> Any:
        return map_arrays(lambda array: array.read(slots), self._arrays)

    def resize(self, size: int) -> None:
        map_arrays(lambda array: array.resize(size), self._arrays)

    def get_state(self) -> tuple[Any, Any]:
        rows = map_arrays(lambda array: array.rows.copy(), self._arrays)
        return rows, map_arrays(lambda array: array.dtype.str, self._arrays)

    @classmethod
    def from_state(cls, state: tuple[Any, Any]) -> "Field":
        return cls(
            tree.map_structure(lambda rows, dtype: SlotArray(rows.copy(), dtype), *map(_with_tuples, state))
        )


def _with_tuples(nest: Any) -> Any:
    """A checkpoint in msgpack gives a tuple back as a list."""
    if isinstance(nest, dict):
        return {key: _with_tuples(part) for key, part in nest.items()}
    return tuple(map(_with_tuples, nest)) if isinstance(nest, list | tuple) else nest


def _unpacked(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if rows.dtype == np.uint8 and dtype == np.float32:
        return np.divide(rows, 255, dtype=np.float32)
    return rows.astype(dtype, copy=False)


def _packed(values: np.ndarray) -> np.ndarray | None:
    """Gives None if bytes would lose anything."""
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = values * np.float32(255) + np.float32(0.5) if values.dtype == np.float32 else values
        candidates = scaled.astype(np.uint8)
    is_exact = values.dtype.kind in "iu" or values.dtype == np.float32
    return candidates if is_exact and np.array_equal(_unpacked(candidates, values.dtype), values) else None
