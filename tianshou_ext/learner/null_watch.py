"""Finds the nulls in a buffer by looking only at what may have changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from tianshou.data import Batch

from rl_bridges.bridge.observing.finite import is_finite

_BLOCK_BYTES = 1 << 20
_MERGE_EVERY = 1024
_LEARNT_FROM = ("obs", "obs_next", "act", "rew")
"""In these an infinity spoils the weights as a NaN does, so it counts as a null."""


class NullWatch:
    """A row stays a suspect from its write until a look finds it free of nulls."""

    def __init__(self) -> None:
        self._suspects: list[np.ndarray] = []
        self._suspect_count = 0
        self._readers = 0
        # Columns whose other rows are known to be clean. One that is new or replaced is not in here.
        self._trusted: dict[tuple[str, ...], Any] = {}

    @property
    def is_listening(self) -> bool:
        """Is False while the next look reads everything anyway."""
        return bool(self._trusted)

    def note_rows(self, rows: np.ndarray, capacity: int) -> None:
        if not self.is_listening:
            return
        self._suspects.append(rows)
        self._suspect_count += len(rows)
        if self._suspect_count > capacity // 8:
            # By now a look at everything costs little more, and a list of rows would take real memory.
            self.distrust()
        elif len(self._suspects) % _MERGE_EVERY == 0:
            self._suspects[-_MERGE_EVERY + 1 :] = [np.concatenate(self._suspects[-_MERGE_EVERY + 1 :])]

    def note_column(self, key: str) -> None:
        for path in [path for path in self._trusted if path[0] == key]:
            del self._trusted[path]

    def note_handed_out(self, key: str) -> None:
        if not self._readers:
            self.note_column(key)

    @contextmanager
    def only_reading(self) -> Iterator[None]:
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1

    def distrust(self) -> None:
        self._suspects, self._suspect_count, self._trusted = [], 0, {}

    def has_null(self, columns: dict[str, Any], offsets: np.ndarray, lengths: np.ndarray) -> bool:
        """Sub-buffer i holds `lengths[i]` rows from `offsets[i]` on."""
        leaves = dict(_nullable_leaves(columns, ()))
        suspects = np.concatenate(self._suspects) if self._suspects else np.empty(0, int)
        found = []
        for path, column in leaves.items():
            block = max(1, _BLOCK_BYTES * len(column) // max(1, column.nbytes))
            if self._trusted.get(path) is column:
                blocks: Any = (suspects[start : start + block] for start in range(0, len(suspects), block))
            elif _is_clean_vector(column):  # every n-step return takes out the rewards
                continue
            else:
                blocks = _filled_rows(offsets, lengths, block)
            found += [rows for rows in (_null_rows(column, rows, path) for rows in blocks) if len(rows)]
        self._suspects = [np.unique(np.concatenate(found))] if found else []
        self._suspect_count = sum(map(len, self._suspects))
        self._trusted = leaves
        return bool(found)


def _nullable_leaves(columns: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, column in columns.items():
        if type(column) is Batch:
            yield from _nullable_leaves(dict(column.items()), (*path, key))
        elif isinstance(column, torch.Tensor) or column.dtype.kind not in "biu":
            yield (*path, key), column


def _is_clean_vector(column: Any) -> bool:
    is_floats = isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind == "f"
    return is_floats and is_finite(column)


def _filled_rows(offsets: np.ndarray, lengths: np.ndarray, block: int) -> Iterator[np.ndarray]:
    ends = np.cumsum(lengths)
    shifts = offsets - (ends - lengths)
    # The indices themselves take memory too.
    block = min(block, _BLOCK_BYTES // 64)
    for start in range(0, ends[-1], block):
        counted = np.arange(start, min(start + block, ends[-1]))
        yield counted + shifts[np.searchsorted(ends, counted, side="right")]


def _null_rows(column: Any, rows: np.ndarray, path: tuple[str, ...]) -> np.ndarray:
    values = column[rows]
    if isinstance(values, torch.Tensor):
        null = values.isnan().cpu().numpy()
    elif values.dtype.kind == "f" and path[0] in _LEARNT_FROM:
        null = ~np.isfinite(values)
    else:
        null = np.isnan(values) if values.dtype.kind in "fc" else pd.isnull(values)
    return rows[null.reshape(len(rows), -1).any(axis=1)] if null.any() else rows[:0]
