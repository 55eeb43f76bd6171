"""Preallocates one field of a rollout: a row per step, a column per sub-env."""

from collections.abc import Iterable
from typing import Any

import numpy as np


class ArrayColumn:
    """The dtype may change: random actions are int64 and a module's int32. Rows are read back as written."""

    def __init__(self, path: str, example: Any, capacity: int, num_envs: int) -> None:
        example = np.asarray(example)
        self._path = path
        self._shape = (num_envs, *example.shape[1:])
        self._data = np.zeros((capacity, *self._shape), example.dtype)
        # Each row's own dtype, only while they differ.
        self._dtypes: list[np.dtype] | None = None

    def fits(self, batch: Any) -> bool:
        return np.shape(batch) == self._shape

    def write(self, row: int, batch: Any) -> None:
        if type(batch) is not np.ndarray:
            batch = np.asarray(batch)
        if batch.shape != self._shape:
            raise ValueError(
                f"{self._path}: expected a batch of shape {self._shape}, found {batch.shape}. "
                "If its size varies, describe that in the space and call use_spaces."
            )
        if self._dtypes is not None or batch.dtype != self._data.dtype:
            self._dtypes = [*(self._dtypes or [self._data.dtype] * row)[:row], batch.dtype]
            self._data = self._data.astype(np.result_type(batch.dtype, self._data.dtype), copy=False)
        self._data[row] = batch

    def batch(self, row: int) -> Any:
        return self._data[row].copy() if self._dtypes is None else self._data[row].astype(self._dtypes[row])

    def stacked(self, rows: slice, env: int) -> Any:
        """Gives a copy: a view would keep the whole rollout alive, and the rows are used again."""
        if self._dtypes is None:
            return self._data[rows, env].copy()
        return self._data[rows, env].astype(np.result_type(*set(self._dtypes[rows])))

    def listed(self, rows: slice, env: int) -> list[Any]:
        values = list(self._data[rows, env].copy())
        if self._dtypes is None:
            return values
        return [value.astype(dtype) for value, dtype in zip(values, self._dtypes[rows], strict=True)]

    def keep(self, rows: slice, capacity: int) -> None:
        """Moves `rows` to the top, and makes room for `capacity` rows."""
        kept, dtype = self._data[rows], self._data.dtype
        if self._dtypes is not None:
            self._dtypes = self._dtypes[rows]
            if len(set(self._dtypes)) == 1:
                dtype, self._dtypes = self._dtypes[0], None
        if capacity != len(self._data) or dtype != self._data.dtype:
            self._data = np.zeros((capacity, *self._shape), dtype)
        self._data[: len(kept)] = kept


class NestedColumn:
    """Holds a column for each part of a dict or a tuple."""

    def __init__(self, path: str, example: dict | tuple, capacity: int, num_envs: int) -> None:
        self._path = path
        self._is_dict = isinstance(example, dict)
        self._parts = {
            key: make_column(f"{path}[{key!r}]", example[key], capacity, num_envs) for key in _keys(example)
        }

    def fits(self, batch: Any) -> bool:
        return self._has_parts(batch) and all(part.fits(batch[key]) for key, part in self._parts.items())

    def write(self, row: int, batch: Any) -> None:
        if not self._has_parts(batch):
            found = list(_keys(batch)) if isinstance(batch, dict | tuple) else type(batch).__name__
            raise ValueError(f"{self._path}: expected the parts {list(self._parts)}, found {found}")
        for key, part in self._parts.items():
            part.write(row, batch[key])

    def batch(self, row: int) -> Any:
        return self._join([part.batch(row) for part in self._parts.values()])

    def stacked(self, rows: slice, env: int) -> Any:
        return self._join([part.stacked(rows, env) for part in self._parts.values()])

    def listed(self, rows: slice, env: int) -> list[Any]:
        if not self._parts:
            return [self._join(()) for _ in range(rows.start, rows.stop)]
        by_part = [part.listed(rows, env) for part in self._parts.values()]
        return [self._join(values) for values in zip(*by_part, strict=True)]

    def keep(self, rows: slice, capacity: int) -> None:
        for part in self._parts.values():
            part.keep(rows, capacity)

    def _has_parts(self, batch: Any) -> bool:
        return isinstance(batch, dict | tuple) and self._parts.keys() == set(_keys(batch))

    def _join(self, values: Iterable[Any]) -> Any:
        return dict(zip(self._parts, values, strict=True)) if self._is_dict else tuple(values)


Column = ArrayColumn | NestedColumn


def make_column(path: str, example: Any, capacity: int, num_envs: int) -> Column:
    if isinstance(example, dict | tuple):
        return NestedColumn(path, example, capacity, num_envs)
    return ArrayColumn(path, example, capacity, num_envs)


def _keys(nested: dict | tuple) -> Iterable[Any]:
    return nested.keys() if isinstance(nested, dict) else range(len(nested))
