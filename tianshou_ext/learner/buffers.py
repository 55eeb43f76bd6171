"""Defines Tianshou's vector buffers without loops over sub-buffers, and with a cheap `hasnull()`."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from tianshou import data as stock

from tianshou_ext._upstream.batches import unchecked_batch
from tianshou_ext._upstream.buffers import (
    buffers_are_known,
    link_sub_buffers,
    random_state,
    stored_columns,
    stored_lengths,
)
from tianshou_ext.learner.null_watch import NullWatch


class WatchedBuffer(stock.ReplayBufferManager):
    # A slot keeps the watch out of __dict__, which is what gets saved, so the files are Tianshou's own.
    __slots__ = ("_watch",)
    _watch: NullWatch

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        buffer = super().__new__(cls)
        object.__setattr__(buffer, "_watch", NullWatch())
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(dict(state))
        if buffers_are_known():
            link_sub_buffers(self)

    def __getattr__(self, key: str) -> Any:
        column = super().__getattr__(key)
        # `buffer.rew[3] = x` writes without telling us.
        self._watch.note_handed_out(key)
        return column

    def __getitem__(self, index: Any) -> Any:
        with self.only_reading():
            return super().__getitem__(index)

    def only_reading(self) -> AbstractContextManager[None]:
        """Within it, taking a column such as `buffer.rew` is known not to change it."""
        return self._watch.only_reading()

    def reads_as_stock(self) -> bool:
        """Is False for a subclass that changes how rows are read."""
        own = (WatchedBuffer.__getitem__, WatchedBuffer.next)
        return (type(self).__getitem__, type(self).next) == own and buffers_are_known()

    def next_observations(self, indices: np.ndarray) -> Any:
        """Gives `self[indices].obs_next`, without the other fields."""
        if self.options["ignore_obs_next"]:
            return self.get(self.next(indices), "obs", stock.Batch())
        return self.get(indices, "obs_next", stock.Batch())

    def get(self, index: Any, key: str, default_value: Any = None, stack_num: int | None = None) -> Any:
        column = stored_columns(self).get(key)
        if column is None or type(index) is not np.ndarray or index.dtype.kind != "i" or not index.ndim:
            return super().get(index, key, default_value, stack_num)
        if (stack_num or self.stack_num) > 1:
            return super().get(index, key, default_value, stack_num)
        return _taken(column, index)

    def add(
        self, batch: Any, buffer_ids: Any = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        try:
            result = super().add(batch, buffer_ids)
        except BaseException:
            self._watch.distrust()
            raise
        self._watch.note_rows(result[0].copy(), self.maxsize)
        return result

    def reset(self, keep_statistics: bool = False) -> None:
        self._watch.distrust()
        super().reset(keep_statistics)

    def set_batch(self, batch: Any) -> None:
        self._watch.distrust()
        super().set_batch(batch)

    def set_array_at_key(
        self, seq: np.ndarray, key: str, index: Any = None, default_value: Any = None
    ) -> None:
        self._watch.note_column(key)
        super().set_array_at_key(seq, key, index, default_value)

    def hasnull(self) -> bool:
        """Tells whether a stored value is NaN or None, or an observation, action or reward infinite.

        It reads only what may have changed since the last call.
        """
        if not buffers_are_known():
            return super().hasnull()
        columns, lengths = stored_columns(self), stored_lengths(self)
        return self._watch.has_null(columns, self.subbuffer_edges[:-1], lengths)

    def unfinished_index(self) -> np.ndarray:
        """Equals Tianshou's, which every update calls, without its loop over the sub-buffers."""
        if not buffers_are_known():
            return super().unfinished_index()
        last = self.last_index[stored_lengths(self) > 0]
        return last[~self.done[last]]

    def next(self, index: Any) -> np.ndarray:
        if not buffers_are_known():
            return super().next(index)
        rows, starts, lengths, newest = self._places(index)
        return (rows - starts + 1 - (self.done[rows] | (rows == newest))) % lengths + starts

    def prev(self, index: Any) -> np.ndarray:
        if not buffers_are_known():
            return super().prev(index)
        rows, starts, lengths, newest = self._places(index)
        before = (rows - starts - 1) % lengths + starts
        return (before - starts + (self.done[before] | (before == newest))) % lengths + starts

    def _places(self, index: Any) -> tuple[Any, Any, Any, Any]:
        """Gives the rows, and for each the first row, the length and the newest row of its sub-buffer."""
        edges = self.subbuffer_edges
        rows = np.asarray(index) % edges[-1]
        owners = edges.searchsorted(rows, side="right") - 1
        return (
            rows,
            edges[owners],
            np.maximum(stored_lengths(self)[owners], 1),
            self.last_index[owners],
        )


def _taken(column: Any, rows: np.ndarray) -> Any:
    """Gives `column[rows]`. NumPy's `take` is several times quicker for short rows."""
    if type(column) is stock.Batch:
        return unchecked_batch({key: _taken(part, rows) for key, part in column.items()})
    return column.take(rows, axis=0) if type(column) is np.ndarray else column[rows]


class VectorReplayBuffer(WatchedBuffer, stock.VectorReplayBuffer):
    """Is Tianshou's buffer of this name, whose `hasnull()` reads only the rows that are new."""

    def sample_indices(self, batch_size: int | None) -> np.ndarray:
        """Draws from all sub-buffers at once. The distribution is Tianshou's, but not the random stream."""
        skips_rows = self.options["sample_avail"] and self.stack_num > 1
        if not batch_size or batch_size < 0 or skips_rows or not len(self) or not buffers_are_known():
            return super().sample_indices(batch_size)
        ends = stored_lengths(self).cumsum()
        counted = np.sort(random_state(self).randint(ends[-1], size=batch_size))
        shifts = self.subbuffer_edges[:-1] + stored_lengths(self) - ends
        return counted + shifts[ends.searchsorted(counted, side="right")]


class PrioritizedVectorReplayBuffer(WatchedBuffer, stock.PrioritizedVectorReplayBuffer):
    """Is Tianshou's buffer of this name, whose `hasnull()` reads only the rows that are new."""

    def hasnull(self) -> bool:
        # A NaN priority reaches the root of the sum tree.
        return super().hasnull() or bool(np.isnan(self.weight.reduce()))
